"""Snapshots are earlier states that Tiller keeps by itself. Each is a folder laid out like the data folder."""

import itertools
import re
import shutil
import sqlite3
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import quote

from modules.data_folder.folder import DATABASE, FILE_FOLDERS, DataFolder, checked_copy, flush
from modules.errors import Stale
from modules.file_system import move

MOST_DAILY, MOST_DAILY_BYTES = 5, 2 * 10**9

# Tiller prunes only daily snapshots. A "damaged" snapshot holds a database that was set aside.
Kind = Literal["daily", "before-restore", "last-good", "damaged"]
_NAME = re.compile(r"(\d{4}-\d\d-\d\d-\d{6})-(daily|before-restore|last-good|damaged)(-\d+)?")
_TIME = "%Y-%m-%d-%H%M%S"


class Snapshot(NamedTuple):
    time: datetime
    kind: str
    path: Path

    @property
    def size(self) -> int:
        return sum(each.lstat().st_size for each in self.path.rglob("*") if not each.is_dir())

    @property
    def contents(self) -> dict[str, int] | None:
        """The number of non-blank documents of each kind, or None if the snapshot cannot be read."""
        if self.kind == "damaged":
            return None
        # `Path.as_uri` would name the host of a Windows network folder, and SQLite refuses a URI with a host.
        uri = f"file:{quote(bytes(self.path / DATABASE), safe='')}?mode=rw"
        try:
            with closing(sqlite3.connect(uri, uri=True)) as copy:
                return dict(
                    copy.execute("SELECT kind, count(*) FROM documents WHERE NOT (deleted OR is_blank) GROUP BY 1")
                )
        except sqlite3.Error:
            return None


def list_snapshots(folder: DataFolder) -> list[Snapshot]:
    """Returns the snapshots, newest first."""
    matches = ((_NAME.fullmatch(path.name), path) for path in folder.snapshots.glob("*"))
    found = (Snapshot(datetime.strptime(name[1], _TIME), name[2], path) for name, path in matches if name)
    return sorted(found, reverse=True)


def find_snapshot(folder: DataFolder, name: str) -> Snapshot:
    for snapshot in list_snapshots(folder):
        if snapshot.path.name == name:
            return snapshot
    raise Stale("That snapshot is no longer there.")


def keep_as_snapshot(folder: DataFolder, source: Path, kind: Kind, time: datetime | None = None) -> Path:
    """Makes a folder a snapshot with one atomic rename."""
    folder.snapshots.mkdir(0o700, exist_ok=True)
    name = f"{(time or datetime.now()):{_TIME}}-{kind}"
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return move(source, next(path for each in names if not (path := folder.snapshots / each).exists()))


def delete_snapshot(folder: DataFolder, snapshot: Snapshot) -> None:
    """Moves the snapshot away before deleting it, so that a crash leaves no partial one in the list."""
    with folder.scratch("deleting") as scratch:
        move(snapshot.path, scratch / snapshot.path.name)


def update_daily_snapshot(folder: DataFolder, now: datetime) -> None:
    """Replaces today's snapshot, so that each day's snapshot ends as that day's last state."""
    with folder.scratch("snapshot") as new:
        checked_copy(folder.database, new / DATABASE)
        for name in FILE_FOLDERS:
            if (folder.path / name).is_dir():
                unfinished = shutil.ignore_patterns("*.part")
                shutil.copytree(folder.path / name, new / name, ignore=unfinished, ignore_dangling_symlinks=True)
        flush(new)
        _prune(folder, Snapshot(now, "daily", keep_as_snapshot(folder, new, "daily", now)))


def _prune(folder: DataFolder, newest: Snapshot) -> None:
    days, size = {newest.time.date()}, newest.size
    for snapshot in list_snapshots(folder):
        if snapshot.kind != "daily" or snapshot.path == newest.path:
            continue
        if (day := snapshot.time.date()) in days or len(days) >= MOST_DAILY or size + snapshot.size > MOST_DAILY_BYTES:
            delete_snapshot(folder, snapshot)
        else:
            days, size = days | {day}, size + snapshot.size
