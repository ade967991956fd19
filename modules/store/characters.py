"""The stored characters. The entries of a card's lorebook have rows of their own."""

import json
from functools import lru_cache
from typing import Any

from modules.errors import Stale
from modules.formats.cards import (
    Card,
    Character,
    join_card,
    read_character,
    split_card,
    with_fields,
    with_legacy_fields,
)
from modules.store.database import NEW_UID, UNFINISHED, Database
from modules.store.erasure import discarded_on_failure
from modules.store.lore_entries import LoreEntries


class Characters:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._read = lru_cache(16)(lambda text: read_character(json.loads(text)))

    def listed(self) -> list[tuple[int, Character]]:
        rows = self._database.rows("SELECT id, card FROM characters WHERE NOT deleted")
        found = ((number, read_character(json.loads(card))) for number, card in rows)
        return sorted(found, key=lambda entry: entry[1].name.casefold())

    def card(self, number: int | None) -> Card | None:
        """Returns the whole card, with its lorebook."""
        with self._database.reading():
            text = self._stored(number)
            return join_card(json.loads(text), self._entries(number).raw()) if number and text else None

    def get(self, number: int | None) -> Character | None:
        """Returns the character. Its `character_book` has no entries, which come from `Lorebooks`."""
        return self._read(text) if (text := self._stored(number)) else None

    def _stored(self, number: int | None) -> str | None:
        rows = self._database.rows("SELECT card FROM characters WHERE id = ?", number)
        return rows[0][0] if rows else None

    def uid(self, number: int | None) -> str:
        """Returns the character's uid as text, since many readers of JSON would round so large a number."""
        rows = self._database.rows("SELECT CAST(uid AS TEXT) FROM characters WHERE id = ?", number)
        return rows[0][0] if rows else ""

    def find(self, uid: str) -> int | None:
        """Returns the id of the character with this uid, unless it has been deleted."""
        rows = self._database.rows("SELECT id FROM characters WHERE CAST(uid AS TEXT) = ? AND NOT deleted", uid)
        return rows[0][0] if rows else None

    def _entries(self, number: int) -> LoreEntries:
        return LoreEntries(self._database, "card", number)

    def archive(self, number: int) -> bytes | None:
        """Returns the CHARX file that the card was imported from, which holds its other assets."""
        rows = self._database.rows("SELECT archive FROM characters WHERE id = ?", number)
        return rows[0][0] if rows else None

    def with_archives(self) -> set[int]:
        return {number for (number,) in self._database.rows("SELECT id FROM characters WHERE archive IS NOT NULL")}

    def picture(self, number: int | None) -> bytes | None:
        rows = self._database.rows("SELECT picture FROM characters WHERE id = ?", number)
        return rows[0][0] if rows else None

    def picture_size(self, number: int | None) -> int:
        rows = self._database.rows("SELECT length(picture) FROM characters WHERE id = ?", number)
        return (rows and rows[0][0]) or 0

    def add(self, card: Card, picture: bytes | None = None, archive: bytes | None = None) -> int:
        """Adds the card and returns its id. If an identical card is stored already, returns that one's id."""
        split = split_card(card)
        statement = (
            "SELECT id FROM characters WHERE card = ?1 AND (?2 IS NULL OR picture = ?2)"
            " AND (?3 IS NULL OR archive = ?3) AND NOT deleted"
        )
        for (number,) in self._database.rows(statement, json.dumps(split.rest), picture, archive):
            if self._entries(number).are(split.entries):
                return number
        return self.add_another(card, picture, archive)

    def add_another(self, card: Card, picture: bytes | None = None, archive: bytes | None = None) -> int:
        read_character((split := split_card(card)).rest)
        statement = f"INSERT INTO characters (card, picture, archive, deleted, uid) VALUES (?, ?, ?, ?, {NEW_UID})"
        number = self._database.write(statement, json.dumps(split.rest), picture, archive, UNFINISHED)
        with discarded_on_failure(self._database, "characters", number):
            self._entries(number).create(split)
            self.set_deleted(number, False)
        return number

    def edit(self, number: int, **changes: Any) -> None:
        """Changes the given fields of the card, and keeps the others."""
        with self._database.transaction():
            if (text := self._stored(number)) is None:
                raise Stale("This character has been deleted.")
            read_character(card := with_fields(json.loads(text), changes))
            self._database.write(
                "UPDATE characters SET card = ? WHERE id = ?", json.dumps(with_legacy_fields(card)), number
            )

    def set_picture(self, number: int, picture: bytes | None) -> None:
        self._database.write("UPDATE characters SET picture = ? WHERE id = ?", picture, number)

    def set_deleted(self, number: int, deleted: bool) -> None:
        self._database.write("UPDATE characters SET deleted = ? WHERE id = ?", deleted, number)
