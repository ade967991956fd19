"""Notebooks: a tree of changes to one text. Nothing is overwritten, so every state can be walked back to."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from modules.errors import Stale
from modules.store.database import Database
from modules.store.documents import Document, Documents, Run, title_from
from modules.text.splices import Splice, difference

EMPTY = 0  # the root: no text at all
UNTITLED = "Untitled"
_SENTENCE_END = re.compile(r"([.!?…][\"”’]?\s?|[\n。！？])\Z")
_TEXTS_KEPT, _MOST_STEPS = 8, 200


@dataclass(frozen=True)
class Node:
    """Its parent's text, with `removed` characters at `start` replaced by `text`."""

    id: int
    parent: int
    start: int
    removed: int
    text: str
    stored_run: str | None = None  # none for what the user typed

    @property
    def run(self) -> Run | None:
        return Run.model_validate_json(self.stored_run) if self.stored_run else None

    @property
    def splice(self) -> Splice:
        return Splice(self.start, self.removed, self.text)

    @property
    def version(self) -> "Version":
        return Version(self.id, len(self.text))


_ROOT = Node(EMPTY, EMPTY, 0, 0, "")


class Piece(NamedTuple):
    node: Node
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.node.text[self.start : self.end]


class Tree:
    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = {node.id: node for node in nodes}

    def node(self, number: int) -> Node:
        if number not in self.nodes:
            raise Stale("That part of the notebook is no longer there.")
        return self.nodes[number]

    def pieces(self, number: int) -> list[Piece]:
        """The text at a node, as parts of the nodes that wrote it."""
        path = []
        while number != EMPTY:
            path.append(self.node(number))
            number = path[-1].parent
        pieces: list[Piece] = []
        length = 0
        for node in reversed(path):
            after = _take_end(pieces, length - node.start - node.removed)
            _take_end(pieces, node.removed)
            pieces += [Piece(node, 0, len(node.text)), *after]
            length += len(node.text) - node.removed
        return pieces

    def text(self, number: int) -> str:
        return "".join(piece.text for piece in self.pieces(number))


def _take_end(pieces: list[Piece], count: int) -> list[Piece]:
    """Cuts so many characters off the end, where most writing happens, and returns them."""
    taken = []
    while count > 0:
        piece = pieces.pop()
        if piece.end - piece.start > count:
            pieces.append(piece._replace(end=piece.end - count))
            piece = piece._replace(start=piece.end - count)
        taken.append(piece)
        count -= piece.end - piece.start
    return taken[::-1]


def _title(text: str) -> str:
    return title_from(text[:500].lstrip("# \n").partition("\n")[0]) or UNTITLED


class Version(NamedTuple):
    """One state of the text. A node only ever grows at its end, so its length tells its states apart."""

    node: int
    length: int


class Notebooks(Documents):
    kind = "notebook"

    def __init__(self, database: Database) -> None:
        super().__init__(database)
        self._texts: dict[Node, str] = {}  # the last few that were read, so that typing need not replay the tree

    def new(self) -> int:
        return self.create(UNTITLED, {"current": EMPTY})

    def tree(self, notebook: int) -> Tree:
        return Tree(self._nodes("ORDER BY id", notebook))

    def node(self, notebook: int, number: int) -> Node:
        return Tree(self._nodes("AND id = ?", notebook, number)).node(number) if number != EMPTY else _ROOT

    def current(self, notebook: int) -> Node:
        return self.node(notebook, self.get(notebook).details["current"])

    def children(self, notebook: int, parent: int) -> list[Node]:
        return self._nodes("AND parent = ? ORDER BY id", notebook, parent)

    def newest_nodes(self, notebook: int, limit: int) -> list[Node]:
        return self._nodes("ORDER BY id DESC LIMIT ?", notebook, limit)

    def last_run(self, notebook: int, node: Node) -> Run | None:
        """Of the nearest generated node on the way to this one, if it is not far."""
        for _ in range(_MOST_STEPS):
            if node.stored_run or node.id == EMPTY:
                break
            node = self.node(notebook, node.parent)
        return node.run

    def _nodes(self, condition: str, *values: int) -> list[Node]:
        statement = f"SELECT id, parent, start, removed, text, run FROM nodes WHERE notebook = ? {condition}"
        return [Node(*row) for row in self.database.rows(statement, *values)]

    def text(self, notebook: int, node: Node) -> str:
        if node.id == EMPTY:
            return ""
        with self.database.transaction():
            if (text := self._texts.get(node)) is None:
                parent = self.node(notebook, node.parent)
                before = self._texts.pop(parent, None)
                self._texts[parent] = self.tree(notebook).text(parent.id) if before is None else before
                text = self._texts[node] = node.splice.applied_to(self._texts[parent])
                self._texts = dict(list(self._texts.items())[-_TEXTS_KEPT:])
            return text

    def add(self, notebook: int, parent: int, splice: Splice, run: Run | None = None) -> int:
        statement = "INSERT INTO nodes (notebook, parent, start, removed, text, run) VALUES (?, ?, ?, ?, ?, ?)"
        return self.database.write(statement, notebook, parent, *splice, run and run.model_dump_json())

    def save_span(self, node: int, text: str, run: Run | None = None) -> None:
        statement = "UPDATE nodes SET text = ?, run = coalesce(?, run) WHERE id = ?"
        self.database.write(statement, text, run and run.model_dump_json(), node)

    def edit(self, notebook: int, splice: Splice) -> Node:
        """Typing joins the current node until a sentence ends. A deletion never does, so it can be undone."""
        with self.database.transaction():
            document, node = self.get(notebook), self.current(notebook)
            before, number = self.text(notebook, node), node.id
            goes_on = node.text and not splice.removed and splice.start == node.start + len(node.text)
            is_open = not node.stored_run and not _SENTENCE_END.search(node.text[-3:])
            if goes_on and is_open and not self.children(notebook, number):
                self.save_span(number, node.text + splice.text)
            else:
                number = self.add(notebook, number, splice)
            self.touch(notebook, current=number, undone=None)
            title = _title(splice.applied_to(before))
            if title != document.title and document.title in (UNTITLED, _title(before)):
                self.rename(notebook, title)
            return self.node(notebook, number)

    def text_at(self, notebook: int, version: Version) -> str:
        node = self.node(notebook, version.node)
        return self.text(notebook, replace(node, text=node.text[: version.length]))

    def changes_since(self, notebook: int, version: Version) -> list[Splice]:
        """What turns that state into the current one: step by step if it led here, so that cursors stay in place."""
        current = node = self.current(notebook)
        steps: list[Splice] = []
        while node.id > version.node > EMPTY and len(steps) < _MOST_STEPS:
            steps.insert(0, node.splice)
            node = self.node(notebook, node.parent)
        if node.id == version.node:
            steps.insert(0, Splice(node.start + version.length, 0, node.text[version.length :]))
        else:
            steps = [difference(self.text_at(notebook, version), self.text(notebook, current))]
        return [step for step in steps if step.removed or step.text]

    def go_to(self, notebook: int, to: int, undone: list[int] | None = None) -> None:
        """A jump is noted, so that undo can go back over it."""
        details = self.get(notebook).details
        jump = [[details["current"], to]] * (self.node(notebook, to).parent != details["current"])
        self.touch(notebook, current=to, undone=undone, jumps=(details.get("jumps", []) + jump)[-_MOST_STEPS:])

    def places_now(self, notebook: int, version: Version, places: list[int]) -> list[int]:
        """Where some places in that state are in the current one."""
        for step in self.changes_since(notebook, version):
            places = [at if at < step.start else max(at, step.end) - step.removed + len(step.text) for at in places]
        return places

    def searchable_text(self, document: Document) -> str:
        tree = self.tree(document.id)
        current = document.details["current"]
        whole = {piece.node.id for piece in tree.pieces(current) if piece.text == piece.node.text}
        return " · ".join([tree.text(current), *(node.text for node in tree.nodes.values() if node.id not in whole)])

    def all_texts(self) -> list[str]:
        return [self.text(number, self.current(number)) for number, _ in self.newest()]
