"""Transactions on the SQLite file that holds chats, notebooks, characters, lorebooks and preferences.

There is one writer at a time. Readers have connections of their own, so they neither wait for it nor hold it up.
"""

import contextlib
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from modules.errors import StorageError

NEW_UID = "random() & 0x7fffffffffffffff"  # This SQL expression gives a new row its uid.
UNFINISHED = -1  # The column `deleted` has this value while a long import is still adding the row's parts.

_BATCH_ROWS, _BATCH_CHARACTERS = 200, 1 << 18
_CHECKPOINT_SECONDS = 1.0


def connect(path: Path | str) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=60, check_same_thread=False, isolation_level=None)
    connection.execute("PRAGMA secure_delete = ON")
    connection.execute("PRAGMA fullfsync = ON")  # Without it, macOS leaves a commit in the drive's own cache.
    return connection


def is_damage(error: BaseException) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turns SQLite and OS errors into a `StorageError` with a message for the user."""
    try:
        yield
    except (sqlite3.Error, OSError, OverflowError, UnicodeError) as error:
        advice = "Start Tiller again: its page offers the last good snapshot."
        advice = advice if is_damage(error) else "What it held before is unchanged."
        raise StorageError(f"{path} could not be used: {error}. {advice}") from None


class _ThreadState(threading.local):
    connection: sqlite3.Connection | None = None  # This thread's current transaction uses this connection.
    after_commit: list[Callable[[], object]] | None = None  # This is None outside a write transaction.


class Database:
    def __init__(self, path: Path) -> None:
        """The file must already be migrated, which `opening.open_database` does."""
        self.path, self._thread = path, _ThreadState()
        self._turnstile, self._write_lock = threading.Lock(), threading.Lock()
        self._idle_readers: list[sqlite3.Connection] = []
        self._next_checkpoint: threading.Timer | None = None
        self._checkpoint_lock = threading.Lock()  # SQLite gives up a checkpoint at once while another one runs.
        with explained(path):
            self._writer = connect(path)
            self._writer.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                "PRAGMA wal_autocheckpoint = 0; PRAGMA journal_size_limit = 16000000"
            )

    @contextmanager
    def without_writers(self) -> Iterator[None]:
        """Keeps this process's other threads from writing."""
        # The thread that waits holds the turnstile, so one that writes in a loop cannot take the lock twice in a row.
        with self._turnstile:
            self._write_lock.acquire()
        try:
            yield
        finally:
            self._write_lock.release()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Opens a write transaction, which may be nested. Keep it short, because every other save waits for it."""
        thread, outer = self._thread, self._thread.connection
        if outer is self._writer:
            yield
            return
        with self.without_writers(), explained(self.path):
            self._writer.execute("BEGIN IMMEDIATE")
            callbacks: list[Callable[[], object]] = []
            thread.connection, thread.after_commit = self._writer, callbacks
            try:
                with self._writer:
                    yield
            finally:
                thread.connection, thread.after_commit = outer, None
            self._schedule_checkpoint()
            for callback in callbacks:
                callback()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Opens a read transaction, so that all reads in it see one state of the database."""
        if self._thread.connection is not None:
            yield
            return
        with self._reader() as reader:
            reader.execute("BEGIN")
            self._thread.connection = reader
            try:
                yield
            finally:
                self._thread.connection = None
                reader.rollback()

    def after_commit(self, callback: Callable[[], object]) -> None:
        """Calls `callback` once this thread's writes are committed, and never if they are rolled back."""
        if self._thread.after_commit is None:
            callback()
        else:
            self._thread.after_commit.append(callback)

    def rows(self, statement: str, *values: Any) -> list[Any]:
        if (connection := self._thread.connection) is not None:
            return connection.execute(statement, values).fetchall()
        with self._reader() as reader:
            return reader.execute(statement, values).fetchall()

    def write(self, statement: str, *values: Any) -> int:
        """Returns the id of an inserted row."""
        with self.transaction():
            return self._writer.execute(statement, values).lastrowid or 0

    def write_in_batches(self, statement: str, rows: Iterable[Sequence[Any]]) -> None:
        """Writes the rows in several transactions, so that other saves can run in between. It is not atomic."""
        for batch in _batches(rows):
            with self.transaction():
                self._writer.executemany(statement, batch)

    def compact(self) -> None:
        """Rewrites the file and empties its write-ahead log, so that neither holds a trace of deleted rows."""
        with self.without_writers(), self._checkpoint_lock, explained(self.path):
            try:
                self._writer.execute("VACUUM")
            finally:
                [(is_busy, _, _)] = self._writer.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        if is_busy:
            raise StorageError(f"{self.path} is in use, so its log could not be emptied.")

    def close(self) -> None:
        """Closes the database and moves everything into the main file, even if another process has it open."""
        with self.without_writers(), explained(self.path):
            if self._next_checkpoint:
                self._next_checkpoint.cancel()
                self._next_checkpoint.join()
            while self._idle_readers:
                self._idle_readers.pop().close()
            with contextlib.closing(self._writer):
                self._writer.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    @contextmanager
    def _reader(self) -> Iterator[sqlite3.Connection]:
        with explained(self.path):
            try:
                reader = self._idle_readers.pop()
            except IndexError:
                reader = connect(self.path)
                reader.execute("PRAGMA query_only = ON")
            try:
                yield reader
            finally:
                self._idle_readers.append(reader)

    def _schedule_checkpoint(self) -> None:
        """Schedules a WAL checkpoint, which flushes to disk, in its own thread so that it delays no save."""
        if self._next_checkpoint is None:
            self._next_checkpoint = threading.Timer(_CHECKPOINT_SECONDS, self._checkpoint)
            self._next_checkpoint.daemon = True
            self._next_checkpoint.start()

    def _checkpoint(self) -> None:
        self._next_checkpoint = None
        # After a failure the log keeps the data, and the next save reports a full disk.
        with self._checkpoint_lock, contextlib.suppress(StorageError):
            self.rows("PRAGMA wal_checkpoint(PASSIVE)")


def _batches(rows: Iterable[Sequence[Any]]) -> Iterator[list[Sequence[Any]]]:
    batch: list[Sequence[Any]] = []
    size = 0
    for row in rows:
        batch.append(row)
        size += sum(len(value) for value in row if isinstance(value, str | bytes))
        if len(batch) >= _BATCH_ROWS or size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
