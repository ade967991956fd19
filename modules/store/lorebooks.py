"""The lorebooks that stand alone, and those of the cards."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Literal

from modules.errors import Stale
from modules.store.characters import Characters
from modules.store.database import Database
from modules.store.lore import Lorebook, Raw

Owner = Literal["lorebook", "card"]


class Lorebooks:
    def __init__(self, database: Database, characters: Characters) -> None:
        self._database, self._characters = database, characters
        self._read = lru_cache(16)(lambda text: Lorebook(json.loads(text)))

    def listed(self, deleted: bool = False) -> list[tuple[int, str]]:
        """Ids and names."""
        statement = "SELECT id, name FROM lorebooks WHERE deleted = ? ORDER BY name COLLATE NOCASE, id"
        return self._database.rows(statement, deleted)

    def get(self, owner: Owner, number: int) -> tuple[str, Lorebook]:
        """With its name. It is shared, so it must not be changed."""
        if owner == "card" and (character := self._characters.get(number)):
            return character.name, character.book
        rows = self._database.rows("SELECT name, book FROM lorebooks WHERE id = ? AND NOT deleted", number)
        if owner == "card" or not rows:
            raise Stale("This lorebook has been deleted.")
        return rows[0][0], self._read(rows[0][1])

    def add(self, name: str, book: Raw) -> int:
        return self._database.write("INSERT INTO lorebooks (name, book) VALUES (?, ?)", name, json.dumps(book))

    def add_once(self, name: str, book: Raw) -> int:
        same = self._database.rows("SELECT id FROM lorebooks WHERE book = ? AND NOT deleted", json.dumps(book))
        return same[0][0] if same else self.add(name, book)

    @contextmanager
    def editing(self, owner: Owner, number: int) -> Iterator[Lorebook]:
        with self._database.transaction():
            yield (book := Lorebook(json.loads(json.dumps(self.get(owner, number)[1].raw))))
            if owner == "card":
                self._characters.edit(number, character_book=book.raw)
            else:
                self._database.write("UPDATE lorebooks SET book = ? WHERE id = ?", json.dumps(book.raw), number)

    def rename(self, number: int, name: str) -> None:
        self._database.write("UPDATE lorebooks SET name = ? WHERE id = ?", name, number)

    def set_deleted(self, number: int, deleted: bool) -> None:
        self._database.write("UPDATE lorebooks SET deleted = ? WHERE id = ?", deleted, number)
