"""The page's commands for characters."""

import json
from pathlib import Path
from typing import Literal

from modules.errors import BadRequest, Stale
from modules.formats import card_files
from modules.formats.cards import Card, read_character, unread_fields, with_fields, with_legacy_fields
from modules.formats.lore import Lorebook
from modules.router.uploads import Uploads
from modules.store.characters import Characters
from modules.store.database import Database
from modules.store.preferences import Preferences
from modules.workspace.events import Events, Json
from modules.workspace.lorebooks import unused_report

_STARTERS = Path(__file__).with_name("starters")


class CharacterCommands:
    def __init__(self, database: Database, events: Events, uploads: Uploads) -> None:
        self._uploads = uploads
        self.store, self._database, self._events = Characters(database), database, events

    def listed(self) -> list[Json]:
        """Lists the characters. The first call adds the starter characters."""
        with self._database.transaction():
            if not (preferences := Preferences(self._database)).get("has_starters", False):
                for file in sorted(_STARTERS.glob("*.json")):
                    self.store.add(json.loads(file.read_bytes()))
                preferences.set("has_starters", True)
        with_archives = self.store.with_archives()
        return [
            {
                "id": number,
                "name": each.name,
                "about": (each.creator_notes or each.description).replace("{{char}}", each.name)[:160],
                "picture": self.store.picture_size(number),
                "greetings": len(each.alternate_greetings),
                "has_archive": number in with_archives,
            }
            for number, each in self.store.listed()
        ]

    def create(self) -> int:
        return self._changed(self.store.add(card_files.new_card("New character")))

    def duplicate(self, id: int) -> int:
        card = self._card(id)
        copy = with_legacy_fields(with_fields(card, {"name": f"{read_character(card).name} (copy)"}))
        return self._changed(self.store.add_another(copy, self.store.picture(id), self.store.archive(id)))

    def delete(self, id: int) -> None:
        """Moves a character to the bin. Its chats can still use it."""
        self.store.set_deleted(id, True)
        self._changed(id)

    def set_picture(self, id: int, data: bytes, name: str) -> None:
        self.store.set_picture(id, self._uploads.read(card_files.read_picture, data, name))
        self._changed(id)

    def import_file(self, data: bytes, name: str) -> Json:
        file = self._uploads.read(card_files.parse_card, data, name)
        character = read_character(file.card)
        texts = [value for _, value in character if isinstance(value, str)] + character.alternate_greetings
        unused = unused_report(name, Lorebook(character.character_book), unread_fields(file.card), texts)
        number = self.store.add(file.card, file.picture, file.archive)
        return {"id": self._changed(number), "warnings": [*file.warnings, *unused]}

    def export(self, id: int, suffix: Literal["json", "png", "charx"]) -> tuple[str, str | bytes]:
        """Returns the card's file name and its content."""
        card = self._card(id)
        name = f"{read_character(card).name}.{suffix}"
        if suffix != "charx":
            return name, card_files.to_json(card) if suffix == "json" else card_files.to_png(
                card, self.store.picture(id)
            )
        if (archive := self.store.archive(id)) is None:
            raise BadRequest("suffix", "only a card that came as CHARX is exported so")
        return name, card_files.to_charx(card, archive, self.store.picture(id))

    def _card(self, number: int) -> Card:
        if (card := self.store.card(number)) is None:
            raise Stale("This character has been deleted.")
        return card

    def _changed(self, number: int) -> int:
        self._events.publish("character")
        return number
