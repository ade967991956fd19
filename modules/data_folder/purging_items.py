"""Erases the Bin's presets, dials and lists of bans from a copy of the data folder."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from modules.data_folder.snapshots import Snapshot
from modules.file_system import remove_file
from modules.formats import files
from modules.store.bin import FOLDERS, Item, digest_of
from modules.store.erasure import Query

# These are the columns whose JSON may name a dial or a list of bans: the table, its key, the column and a condition.
_MENTIONS = (("settings", "scope", "fields", "true"), ("preferences", "key", "value", "key IN ('dials', 'settings')"))


def purge_files(data_folder: Path, snapshot: Snapshot, items: list[Item]) -> None:
    """Erases the items' files from a snapshot. If the user has a file of that name today, it takes the place."""
    for kind, name in FOLDERS.items():
        own = [each for each in items if each.kind == kind and each.file_name]
        for path in sorted((snapshot.path / name).glob("*")) if own else ():
            if path.is_file() and _is_among(own, path, snapshot):
                today = data_folder / name / path.name
                content = files.read_bytes(today) if today.is_file() else None
                if content is None:
                    remove_file(path)
                elif content != path.read_bytes():
                    files.write_atomically(path, content)


def _is_among(items: list[Item], path: Path, snapshot: Snapshot) -> bool:
    """Whether a snapshot's file is one of the items, under any name, or an earlier version of one."""
    status, name = path.stat(), path.stem.casefold()
    is_earlier = any(each.title.casefold() == name and status.st_mtime <= each.time for each in items)
    # In what a restore replaced, a file of the same name may be another one, so only its content counts there.
    if is_earlier and snapshot.kind != "before-restore":
        return True
    return status.st_size <= files.LARGEST_FILE and digest_of(path.read_bytes()) in {each.digest for each in items}


def unused_today(data_folder: Path, query: Query, items: list[Item]) -> list[Item]:
    """Returns the items that are gone altogether, so that the copies' settings should stop naming them too."""

    def has_file(item: Item) -> bool:
        paths = (data_folder / FOLDERS[item.kind]).glob("*") if item.file_name else ()
        return any(path.stem.casefold() == item.title.casefold() for path in paths)

    removed = (each for each in items if "uses" in each.details and not has_file(each))
    return [each for each in removed if not any(_without_mentions(query, [each]))]


def purge_rows(query: Query, items: list[Item], unused: list[Item]) -> None:
    """Erases the items from a copy's own Bin, and the unused ones from its settings. Call it in a transaction."""
    if query("SELECT 1 FROM sqlite_schema WHERE name = 'bin_items'"):
        statement = "DELETE FROM bin_items WHERE kind = ? AND (digest = ? OR title = ? COLLATE NOCASE AND time <= ?)"
        for each in items:
            query(statement, each.kind, each.digest, each.title, each.time)
    for update in list(_without_mentions(query, unused)):
        query(*update)


def _without_mentions(query: Query, items: list[Item]) -> Iterator[tuple[str, str, object]]:
    """Yields a statement and its values for each row that names one of the items."""
    present = {name for (name,) in query("SELECT name FROM sqlite_schema")} if items else set()
    for table, key, column, condition in _MENTIONS:
        for row, text in query(f"SELECT {key}, {column} FROM {table} WHERE {condition}") if table in present else ():
            value = json.loads(text)
            if (rest := _without(value, str(row), partial(_is_mention, items))) != value:
                yield f"UPDATE {table} SET {column} = ? WHERE {key} = ?", json.dumps(rest), row


def _without(value: Any, name: str, is_gone: Callable[[str, Any], bool]) -> Any:
    """Returns a JSON value without the list members for which `is_gone(the list's name, member)` is true."""
    if isinstance(value, dict):
        return {key: _without(each, key, is_gone) for key, each in value.items()}
    return [each for each in value if not is_gone(name, each)] if isinstance(value, list) else value


def _is_mention(items: list[Item], setting: str, member: Any) -> bool:
    if setting == "ban_lists":
        return any(each.kind == "bans" and each.title.casefold() == str(member).casefold() for each in items)
    dials = [each for each in items if each.kind == "dial"] if setting == "dials" else []
    if isinstance(member, dict) and member.get("name"):
        return any(each.file_name and each.title.casefold() == str(member["name"]).casefold() for each in dials)
    words = [member.get("toward", ""), member.get("away_from", "")] if isinstance(member, dict) else member
    return any(not each.file_name and each.details["words"] == words for each in dials)
