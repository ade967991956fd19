"""Erases what was in the Bin from every copy of the database that Tiller keeps, and its traces from the files."""

import json
import sqlite3
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from modules.data_folder.folder import DATABASE, UPGRADE_COPIES, DataFolder
from modules.data_folder.snapshots import list_snapshots
from modules.errors import StorageError
from modules.store.database import Database, connect
from modules.store.erasure import PARTS, erase_deleted, erase_rows
from modules.store.migrations import FIRST_WITH_UIDS, version_of


class _Erased(NamedTuple):
    source: str  # This is the row's table.
    id: int
    uid: int


def empty_bin(folder: DataFolder, database: Database) -> list[str]:
    """Erases everything in the Bin. Returns a warning for each file that may still hold some of it."""
    with folder.locked():
        erase_deleted(database)
        warnings = purge(folder, database)
        damaged = (each.path for each in list_snapshots(folder) if each.kind == "damaged")
        return warnings + [
            f"The damaged database in {path} is left as it is. Delete it in Backups." for path in damaged
        ]


def purge(folder: DataFolder, database: Database) -> list[str]:
    """Erases the rows listed in the table `erased` from every copy. After a failure, the next start tries again."""
    with folder.locked():
        folder.remove_leftovers()
        if not (erased := [_Erased(*row) for row in database.rows("SELECT source, id, uid FROM erased")]):
            return []
        warnings = _purge_upgrade_copies(folder.path, erased)
        for snapshot in list_snapshots(folder):
            if snapshot.kind != "damaged":
                warnings += _purge_snapshot(snapshot.path, erased)
        try:
            database.compact()
        except StorageError as error:
            warnings.append(f"Traces of it may be left until the next start: {error}")
        if not warnings:
            database.write("DELETE FROM erased")
        return warnings


def _purge_snapshot(path: Path, erased: list[_Erased]) -> list[str]:
    try:
        with closing(connect(path / DATABASE)) as connection:
            found = _find(connection, erased)
            # The upgrade copies are purged first, because their rows can be found only through this database's rows.
            if not (warnings := _purge_upgrade_copies(path, found)):
                _erase(connection, found)
            return warnings
    except sqlite3.Error as error:
        return [f"It could not be erased from {path} ({error}). Delete that snapshot in Backups."]


def _purge_upgrade_copies(parent: Path, erased: list[_Erased]) -> list[str]:
    """Purges the pre-upgrade copies in `parent`. `erased` must have the ids of the database in that folder."""
    warnings = []
    for path in parent.glob(UPGRADE_COPIES):
        try:
            with closing(connect(path)) as connection:
                has_uids = version_of(connection) >= FIRST_WITH_UIDS
                _erase(connection, _find(connection, erased) if has_uids else [each for each in erased if each.uid < 0])
        except sqlite3.Error as error:
            warnings.append(f"It could not be erased from {path} ({error}). You can delete that file.")
    return warnings


def _find(connection: sqlite3.Connection, erased: Iterable[_Erased]) -> list[_Erased]:
    """Finds the erased rows by uid, and returns them with the ids that they have in this copy."""
    found = []
    for source in PARTS:
        if uids := [each.uid for each in erased if each.source == source]:
            statement = f"SELECT id, uid FROM {source} WHERE uid IN (SELECT value FROM json_each(?))"
            found += [_Erased(source, *row) for row in connection.execute(statement, (json.dumps(uids),))]
    return found


def _erase(connection: sqlite3.Connection, rows: list[_Erased]) -> None:
    if rows:
        ids = {source: [each.id for each in rows if each.source == source] for source in PARTS}
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            erase_rows(lambda statement, *values: connection.execute(statement, values).fetchall(), ids)
        connection.execute("VACUUM")
