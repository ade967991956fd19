"""Opens the data folder's database, after recovering from a crash or a failing disk."""

import logging
from contextlib import closing

from modules.data_folder.folder import DATABASE, DATABASE_FILES, UPGRADE_COPIES, DataFolder, find_damage
from modules.data_folder.restoring import finish_restore
from modules.data_folder.snapshots import keep_as_snapshot, list_snapshots
from modules.data_folder.upgrading import upgrade
from modules.file_system import move
from modules.store.database import Database
from modules.store.preferences import Preferences

logger = logging.getLogger(__name__)

DAMAGE_REPORT = "damage"  # The page reads this preference to offer the last good snapshot.


def open_database(folder: DataFolder) -> Database:
    with folder.locked():
        finish_restore(folder)
        folder.make_private()
        upgrade(folder.database)
        return Database(folder.database)


def set_aside_if_damaged(folder: DataFolder) -> None:
    """Replaces a damaged database with a new one that offers the last good snapshot. No page may be using it."""
    with folder.locked():
        finish_restore(folder)
        snapshots = [each for each in list_snapshots(folder) if each.kind != "damaged"]
        is_there = folder.database.exists() and folder.database.stat().st_size > 0
        if not (is_there or snapshots) or (damage := find_damage(folder.database)) is None:
            return
        good = next((each for each in snapshots if not find_damage(each.path / DATABASE)), None)
        offered = good and good.path
        if good and good.kind == "daily":  # As a daily snapshot, it would soon be pruned.
            offered = keep_as_snapshot(folder, good.path, "last-good", good.time)
            for copy in folder.path.glob(UPGRADE_COPIES):
                move(copy, offered / copy.name)
        aside = _set_aside(folder)
        report = {"problem": damage, "set_aside": aside, "snapshot": offered and offered.name}
        with closing(open_database(folder)) as database:
            Preferences(database).set(DAMAGE_REPORT, report)
    kept = f" It is kept in {aside}." if aside else ""
    offer = f"The page offers the last good snapshot, {offered}." if offered else "There is no snapshot of it."
    logger.warning("%s cannot be used: %s.%s %s", folder.database, damage, kept, offer)


def _set_aside(folder: DataFolder) -> str | None:
    """Moves the damaged files into a snapshot, and returns its path.

    The main file goes last, so that a crash cannot leave its log beside a new database.
    """
    found = [path for name in reversed(DATABASE_FILES) if (path := folder.path / name).exists()]
    if not found:
        return None
    with folder.scratch("damaged") as empty:
        aside = keep_as_snapshot(folder, empty, "damaged")
    for path in found:
        move(path, aside / path.name)
    return str(aside)
