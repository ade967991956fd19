"""The entries of all lorebooks, the cards' own too. Each has a row, so saving one does not rewrite its book."""

import json
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from modules.errors import Stale
from modules.formats.lore import LoreEntry, Raw, SplitBook, new_entry, parse_entry, write_field
from modules.settings import validated
from modules.store.database import Database

Owner = Literal["lorebook", "card"]

INSERT_BOOK = "INSERT INTO lore_states VALUES (?, ?, ?, random())"
INSERT_ENTRY = "INSERT INTO lore_entries VALUES (?, ?, ?, ?, ?)"
_OF_BOOK = "owner = ? AND book = ?"


class RemovedEntry(NamedTuple):
    """Everything needed to restore a removed entry."""

    slot: str
    place: int
    entry: Raw


def entry_rows(owner: str, book: int, entries: Mapping[str, Raw]) -> Iterator[tuple[str, int, str, int, str]]:
    return ((owner, book, slot, place, json.dumps(entry)) for place, (slot, entry) in enumerate(entries.items()))


class LoreEntries:
    """The stored entries of one book."""

    def __init__(self, database: Database, owner: Owner, book: int) -> None:
        self._database, self._book = database, (owner, book)

    def create(self, split: SplitBook) -> None:
        """Inserts the entries in batches, which is not atomic, so the book's owner must be hidden meanwhile."""
        self._database.write(INSERT_BOOK, *self._book, split.is_world_info)
        self._database.write_in_batches(INSERT_ENTRY, entry_rows(*self._book, split.entries))

    def state(self) -> tuple[bool, int]:
        """Returns whether the book uses world-info field names, and a number that changes whenever the book does."""
        for row in self._database.rows(f"SELECT is_world_info, stamp FROM lore_states WHERE {_OF_BOOK}", *self._book):
            return row
        raise Stale("This lorebook has been deleted.")

    def mark_changed(self) -> None:
        self._database.write(f"UPDATE lore_states SET stamp = random() WHERE {_OF_BOOK}", *self._book)

    def texts(self) -> list[tuple[str, str]]:
        """Returns each entry's slot and JSON, in order."""
        return self._database.rows(f"SELECT slot, entry FROM lore_entries WHERE {_OF_BOOK} ORDER BY place", *self._book)

    def raw(self) -> dict[str, Raw]:
        return {slot: json.loads(text) for slot, text in self.texts()}

    def are(self, entries: Mapping[str, Raw]) -> bool:
        """Returns whether the book holds exactly these entries, in this order."""
        stored = self.texts()
        return len(stored) == len(entries) and all(
            json.loads(text) == entry for (_, text), entry in zip(stored, entries.values(), strict=True)
        )

    def get(self, slot: str) -> LoreEntry:
        return parse_entry(self._stored(slot).entry, self.state()[0]).fields

    def edit(self, slot: str, changes: Raw) -> None:
        checked = validated(LoreEntry, changes)
        with self._database.transaction():
            entry, (is_world_info, _) = self._stored(slot).entry, self.state()
            for name in changes:
                write_field(entry, name, getattr(checked, name), is_world_info)
            statement = f"UPDATE lore_entries SET entry = ? WHERE {_OF_BOOK} AND slot = ?"
            self._database.write(statement, json.dumps(entry), *self._book, slot)
            self.mark_changed()

    def add(self, removed: RemovedEntry | None = None) -> str:
        """Adds a new entry, or restores a removed one, and returns its slot."""
        with self._database.transaction():
            if removed is None or self._row(removed.slot):
                is_world_info, _ = self.state()
                statement = (
                    "SELECT coalesce(max(CAST(slot AS INTEGER)) FILTER (WHERE length(slot) < 16) + 1, 0),"
                    f" coalesce(max(place) + 1, 0) FROM lore_entries WHERE {_OF_BOOK}"
                )
                [(number, place)] = self._database.rows(statement, *self._book)
                entry = removed.entry if removed else new_entry(is_world_info)
                removed = RemovedEntry(str(number), place, entry | {"uid" if is_world_info else "id": number})
            self._database.write(INSERT_ENTRY, *self._book, removed.slot, removed.place, json.dumps(removed.entry))
            self.mark_changed()
        return removed.slot

    def remove(self, slot: str) -> RemovedEntry:
        with self._database.transaction():
            removed = self._stored(slot)
            self._database.write(f"DELETE FROM lore_entries WHERE {_OF_BOOK} AND slot = ?", *self._book, slot)
            self.mark_changed()
        return removed

    def _row(self, slot: str) -> list[tuple[int, str]]:
        statement = f"SELECT place, entry FROM lore_entries WHERE {_OF_BOOK} AND slot = ?"
        return self._database.rows(statement, *self._book, slot)

    def _stored(self, slot: str) -> RemovedEntry:
        for place, text in self._row(slot):
            return RemovedEntry(slot, place, json.loads(text))
        raise Stale("This entry has been deleted.")
