"""Permanently removes rows and their dependent rows, from the database or from a copy of any version."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any

from modules.errors import StorageError
from modules.store.database import UNFINISHED, Database

Query = Callable[..., list[Any]]  # A `Query` runs a statement with its values and returns the rows.

# This maps each erasable table to its dependent tables, each with the SQL expression for the owner's id.
PARTS: Mapping[str, Mapping[str, str]] = MappingProxyType(
    {
        "documents": {
            "messages": "chat",
            "drafts": "chat",
            "nodes": "notebook",
            "checkpoints": "notebook",
            "settings": "scope",
            "memories": "document",
        },
        "messages": {"drafts": "name LIKE 'edit-%' AND CAST(substr(name, 6) AS INTEGER)"},
        "characters": dict.fromkeys(("lore_states", "lore_entries"), "owner = 'card' AND book"),
        "lorebooks": dict.fromkeys(("lore_states", "lore_entries"), "owner = 'lorebook' AND book"),
    }
)
_USED_CHARACTERS = "SELECT json_extract(details, '$.character') FROM documents WHERE kind = 'chat' AND deleted <= 0"
_UNUSED_IMAGES = """
    WITH lists (list) AS (
        SELECT json_extract(details, '$.attachments') FROM messages
        UNION SELECT text FROM drafts WHERE name = 'attachments'
    )
    DELETE FROM images WHERE (digest IN (SELECT json_extract(value, '$.image') FROM lists, json_each(list))) IS NOT TRUE
"""


def erase_rows(query: Query, ids: Mapping[str, Sequence[int]]) -> None:
    """Erases the rows in `ids`, which maps a table to its ids. Call it in a transaction."""
    present = {name for (name,) in query("SELECT name FROM sqlite_schema")}
    for source, numbers in ids.items():
        for table, column in {**PARTS[source], source: "id"}.items():
            if table in present and numbers:
                query(f"DELETE FROM {table} WHERE {column} IN (SELECT value FROM json_each(?))", json.dumps(numbers))
    if "images" in present:
        query(_UNUSED_IMAGES)
    if (
        "search" in present
    ):  # Versions 2 to 4 have a search index, which keeps a deleted row's words until it is rebuilt.
        query("DELETE FROM search")
        query("INSERT INTO search (search) VALUES ('rebuild')")
        query("UPDATE documents SET is_indexed = 0")


def erase_deleted(database: Database) -> None:
    """Erases what is in the Bin, and lists it in the table `erased`, so that it can be erased from the copies too.

    A character that a chat still uses stays for that chat alone.
    """
    with database.transaction():
        ids = {}
        for source in PARTS:
            spared = f" AND (id IN ({_USED_CHARACTERS})) IS NOT TRUE" if source == "characters" else ""
            statement = f"INSERT INTO erased SELECT ?, id, uid FROM {source} WHERE deleted > 0{spared} RETURNING id"
            ids[source] = [number for (number,) in database.rows(statement, source)]
        erase_rows(database.rows, ids)
        database.write("UPDATE characters SET deleted = 2 WHERE deleted = 1")


def erase_unfinished(database: Database) -> None:
    """Removes what an import left behind when its server was killed. No import may be running."""
    ids = {
        source: [number for (number,) in database.rows(f"SELECT id FROM {source} WHERE deleted = ?", UNFINISHED)]
        for source in ("documents", "characters", "lorebooks")
    }
    if any(ids.values()):
        with database.transaction():
            erase_rows(database.rows, ids)


@contextmanager
def discarded_on_failure(database: Database, source: str, number: int) -> Iterator[None]:
    """Erases a row if the block fails. It is for a row that is hidden while its parts are being added."""
    try:
        yield
    except Exception:
        with contextlib.suppress(StorageError), database.transaction():  # If this fails, the next start erases it.
            erase_rows(database.rows, {source: [number]})
        raise
