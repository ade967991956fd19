"""Notebooks: a tree of changes to one text. Nothing is overwritten, so every state can be walked back to."""

from dataclasses import dataclass
from typing import NamedTuple

from modules.errors import Stale
from modules.store.documents import Documents, Run, title_from
from modules.text.matcher import common_length

EMPTY = 0  # the root: no text at all
UNTITLED = "Untitled"


@dataclass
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

    def children(self, number: int) -> list[Node]:
        return [node for node in self.nodes.values() if node.parent == number]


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


def _difference(old: str, new: str) -> tuple[int, int, str]:
    start = common_length(old, new)
    end = common_length(old[start:][::-1], new[start:][::-1])
    return start, len(old) - start - end, new[start : len(new) - end]


class Notebooks(Documents):
    kind = "notebook"
    _holds_text = "SELECT 1 FROM nodes WHERE notebook = documents.id AND holds(text, ?2)"

    def new(self) -> int:
        return self.create(UNTITLED, {"current": EMPTY})

    def tree(self, notebook: int) -> Tree:
        rows = self.database.rows(
            "SELECT id, parent, start, removed, text, run FROM nodes WHERE notebook = ? ORDER BY id", notebook
        )
        return Tree([Node(*row) for row in rows])

    def add(self, notebook: int, parent: int, start: int, removed: int, text: str, run: Run | None = None) -> int:
        statement = "INSERT INTO nodes (notebook, parent, start, removed, text, run) VALUES (?, ?, ?, ?, ?, ?)"
        return self.database.write(statement, notebook, parent, start, removed, text, run and run.model_dump_json())

    def save_span(self, node: int, text: str, run: Run) -> None:
        self.database.write("UPDATE nodes SET text = ?, run = ? WHERE id = ?", text, run.model_dump_json(), node)

    def save_typing(self, notebook: int, base: int, revision: int, text: str, base_is_growing: bool = False) -> bool:
        """False if the tab was stale: its text is then kept as a branch, and the newer work stays current."""
        with self.database.transaction():
            document, tree = self.get(notebook), self.tree(notebook)
            is_fresh = revision == document.revision and not base_is_growing
            node = tree.nodes.get(base)
            if base_is_growing and node:
                base = node.parent
            start, removed, added = _difference(tree.text(base), text)
            if not removed and not added:
                return is_fresh
            goes_on_typing = (
                node and not node.stored_run and node.start <= start + removed and start <= node.start + len(node.text)
            )
            if is_fresh and node and goes_on_typing and removed <= 200 and not tree.children(base):
                change = _difference(tree.text(node.parent), text)
                self.database.write("UPDATE nodes SET start = ?, removed = ?, text = ? WHERE id = ?", *change, base)
            else:
                base = self.add(notebook, base, start, removed, added)
            if is_fresh:
                self.touch(notebook, current=base)
                if document.title in (UNTITLED, title_from(tree.text(document.details["current"]))):
                    self.rename(notebook, title_from(text) or UNTITLED)
            return is_fresh

    def all_texts(self) -> list[str]:
        return [self.tree(number).text(self.get(number).details["current"]) for number, _ in self.search(limit=-1)]
