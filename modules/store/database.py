"""The SQLite file that holds chats, notebooks, characters, lorebooks and preferences."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from modules.errors import StorageError

# The file's user_version counts how many of these have run. Add new ones; never change an old one.
MIGRATIONS = (
    """
    CREATE TABLE preferences (key TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE characters (id INTEGER PRIMARY KEY AUTOINCREMENT, card TEXT NOT NULL, picture BLOB);
    CREATE TABLE documents (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        kind TEXT NOT NULL,
        title TEXT NOT NULL,
        details TEXT NOT NULL,
        revision INTEGER NOT NULL DEFAULT 0,
        updated REAL NOT NULL,
        deleted INTEGER NOT NULL DEFAULT 0
    );
    CREATE TABLE messages (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        chat INTEGER NOT NULL REFERENCES documents,
        role TEXT NOT NULL,
        text TEXT NOT NULL,
        details TEXT NOT NULL
    );
    CREATE INDEX messages_by_chat ON messages (chat, id);
    CREATE TABLE nodes (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        notebook INTEGER NOT NULL REFERENCES documents,
        parent INTEGER NOT NULL,
        start INTEGER NOT NULL,
        removed INTEGER NOT NULL,
        text TEXT NOT NULL,
        run TEXT
    );
    CREATE INDEX nodes_by_notebook ON nodes (notebook, id);
    """,
    """
    ALTER TABLE documents ADD COLUMN is_blank INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE documents ADD COLUMN is_indexed INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE messages ADD COLUMN deleted INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE characters ADD COLUMN deleted INTEGER NOT NULL DEFAULT 0;
    CREATE INDEX nodes_by_parent ON nodes (notebook, parent);
    CREATE TABLE drafts (
        chat INTEGER NOT NULL REFERENCES documents,
        name TEXT NOT NULL,
        text TEXT NOT NULL,
        PRIMARY KEY (chat, name)
    );
    CREATE TABLE settings (scope INTEGER PRIMARY KEY, fields TEXT NOT NULL, preset TEXT, revision INTEGER NOT NULL);
    INSERT INTO settings SELECT 0, value, NULL, 1 FROM preferences WHERE key = 'settings';
    DELETE FROM preferences WHERE key = 'settings';
    CREATE VIRTUAL TABLE search USING fts5 (title, body, tokenize = 'unicode61 remove_diacritics 2');
    CREATE TRIGGER renamed AFTER UPDATE OF title, details ON documents
        BEGIN UPDATE documents SET is_indexed = 0 WHERE id = new.id; END;
    CREATE TRIGGER message_added AFTER INSERT ON messages
        BEGIN UPDATE documents SET is_indexed = 0 WHERE id = new.chat; END;
    CREATE TRIGGER message_changed AFTER UPDATE ON messages
        BEGIN UPDATE documents SET is_indexed = 0 WHERE id = new.chat; END;
    CREATE TRIGGER node_changed AFTER UPDATE ON nodes
        BEGIN UPDATE documents SET is_indexed = 0 WHERE id = new.notebook AND is_indexed; END;
    """,
    """
    ALTER TABLE characters ADD COLUMN archive BLOB;
    CREATE TABLE memories (document INTEGER PRIMARY KEY REFERENCES documents, fields TEXT NOT NULL);
    CREATE TABLE lorebooks (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        name TEXT NOT NULL,
        book TEXT NOT NULL,
        deleted INTEGER NOT NULL DEFAULT 0
    );
    """,
    """
    CREATE TABLE images (
        digest TEXT PRIMARY KEY,
        width INTEGER NOT NULL,
        height INTEGER NOT NULL,
        media_type TEXT NOT NULL,
        data BLOB NOT NULL
    );
    """,
)


class Database:
    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.RLock()
        with self._explained():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._connection = sqlite3.connect(path, check_same_thread=False, isolation_level=None)
            version = self._connection.execute("PRAGMA user_version").fetchone()[0]
            if version > len(MIGRATIONS):
                raise StorageError(f"{path} was written by a newer Tiller; upgrade to open it.")
            if 0 < version < len(MIGRATIONS):
                self._back_up(path.with_name(f"{path.stem}-version-{version}{path.suffix}"))
            self._connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
            for number, script in enumerate(MIGRATIONS[version:], version + 1):
                self._connection.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT")

    def _back_up(self, target: Path) -> None:
        """An earlier backup stays, since it may hold what has been deleted since."""
        if not target.exists():
            with closing(sqlite3.connect(unfinished := target.with_suffix(".part"))) as copy:
                self._connection.backup(copy)
            unfinished.replace(target)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """All of it is stored, or none. It may be nested."""
        with self._lock, self._explained():
            if self._connection.in_transaction:
                yield
                return
            self._connection.execute("BEGIN IMMEDIATE")
            with self._connection:
                yield

    def rows(self, statement: str, *values: Any) -> list[Any]:
        with self._lock, self._explained():
            return self._connection.execute(statement, values).fetchall()

    def write(self, statement: str, *values: Any) -> int:
        """Returns the id of an inserted row."""
        with self.transaction():
            return self._connection.execute(statement, values).lastrowid or 0

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, OverflowError, UnicodeError) as error:
            raise StorageError(f"{self._path} could not be used: {error}. What it held before is unchanged.") from None
