"""Reads a notebook's text without replaying its whole history.

Each long notebook has one checkpoint, which stores its text and pieces at one node. That node is some steps behind the
current one, so that Undo does not pass it at once. A checkpoint can always be rebuilt from the nodes.
"""

import json
from typing import NamedTuple

from modules.store.database import Database
from modules.text.pieces import BEFORE, Piece, compose, replay
from modules.text.splices import Splice

_STEPS_BEHIND = 50
_PATH = """
    WITH RECURSIVE path (id, parent) AS (
        SELECT id, parent FROM nodes WHERE id = ?1 AND id != ?2
        UNION ALL SELECT nodes.id, nodes.parent FROM nodes JOIN path ON nodes.id = path.parent WHERE nodes.id != ?2
    )
    SELECT id, path.parent, start, removed, text FROM path JOIN nodes USING (id) ORDER BY id
"""


class _Path(NamedTuple):
    """The changes that lead to a node, from the checkpoint if that is an ancestor, or else from the empty text."""

    is_from_checkpoint: bool
    changes: list[tuple[int, Splice]]


class Checkpoints:
    def __init__(self, database: Database) -> None:
        self._database = database

    def text(self, notebook: int, node: int) -> str:
        with self._database.reading():
            return self._text(notebook, self._path(notebook, node))

    def pieces(self, notebook: int, node: int) -> list[Piece]:
        """Returns the text at a node as ranges of the nodes that wrote it."""
        with self._database.reading():
            return self._pieces(notebook, self._path(notebook, node))

    def follow(self, notebook: int, node: int) -> None:
        """Moves the checkpoint if the path to this node has grown long."""
        with self._database.reading():
            path = self._path(notebook, node)
            if len(path.changes) <= 2 * _STEPS_BEHIND:
                return
            path = path._replace(changes=path.changes[:-_STEPS_BEHIND])
            text, pieces = self._text(notebook, path), json.dumps(self._pieces(notebook, path))
            [(uid,)] = self._database.rows("SELECT uid FROM documents WHERE id = ?", notebook)
        # The notebook may have been erased meanwhile.
        statement = "INSERT OR REPLACE INTO checkpoints SELECT id, ?, ?, ? FROM documents WHERE id = ? AND uid = ?"
        self._database.write(statement, path.changes[-1][0], text, pieces, notebook, uid)

    def _path(self, notebook: int, node: int) -> _Path:
        [(checkpoint,)] = self._database.rows("SELECT max(node) FROM checkpoints WHERE notebook = ?", notebook)
        rows = self._database.rows(_PATH, node, checkpoint or 0)
        begins_at = rows[0][1] if rows else node
        return _Path(begins_at == checkpoint, [(number, Splice(*splice)) for number, _, *splice in rows])

    def _text(self, notebook: int, path: _Path) -> str:
        texts = {number: splice.text for number, splice in path.changes}
        texts[BEFORE] = self._stored("text", notebook) if path.is_from_checkpoint else ""
        return "".join(texts[source][start:end] for source, start, end in replay(path.changes))

    def _pieces(self, notebook: int, path: _Path) -> list[Piece]:
        stored = json.loads(self._stored("pieces", notebook)) if path.is_from_checkpoint else []
        return compose([Piece(*each) for each in stored], replay(path.changes))

    def _stored(self, column: str, notebook: int) -> str:
        return self._database.rows(f"SELECT {column} FROM checkpoints WHERE notebook = ?", notebook)[0][0]
