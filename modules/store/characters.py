"""Characters. A card is stored whole, as it came; `Character` is the part of it that Tiller reads."""

import json
from functools import cached_property, lru_cache
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from modules.errors import BadRequest, Stale, StorageError
from modules.settings import validated
from modules.store.database import Database
from modules.store.files import holds_something
from modules.store.lore import Lorebook, LoreEntry, key_for

Card = dict[str, Any]


def _also(*names: str) -> Any:
    return Field("", validation_alias=AliasChoices(*names))


class _Lenient(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _tidied(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {key.strip().lower(): value for key, value in fields.items() if value not in (None, "")}


class Character(_Lenient):
    name: str = Field(validation_alias=AliasChoices("name", "char_name"))
    nickname: str = ""
    description: str = _also("description", "context", "char_persona")
    personality: str = ""
    scenario: str = _also("scenario", "world_scenario")
    first_mes: str = _also("first_mes", "greeting", "char_greeting")
    mes_example: str = _also("mes_example", "example_dialogue")
    alternate_greetings: Annotated[list[str], BeforeValidator(lambda g: [g] if isinstance(g, str) else g)] = []
    system_prompt: str = ""
    post_history_instructions: str = ""
    creator_notes: Annotated[str, BeforeValidator(str)] = _also("creator_notes", "creatorcomment")
    character_book: Any = None
    extensions: Any = None

    @cached_property
    def book(self) -> Lorebook:
        return Lorebook(self.character_book)

    @cached_property
    def depth_prompt(self) -> LoreEntry | None:
        """A note of the card's own, which stands some messages from the end."""
        extensions = self.extensions if isinstance(self.extensions, dict) else {}
        if not isinstance(note := extensions.get(key_for("depth_prompt", extensions)), dict):
            return None
        [entry] = Lorebook({"entries": [note | {"content": note.get(key_for("prompt", note))}]}).entries.values()
        return entry if entry.content.strip() else None


def fields_of(card: Card) -> Card:
    """V2 and V3 cards keep them under `data`."""
    return next((value for key, value in card.items() if key.lower() == "data" and isinstance(value, dict)), card)


def read_character(card: Card, name: str = "The card") -> Character:
    try:
        return validated(Character, fields_of(card))
    except BadRequest as error:
        raise StorageError(f"{name} is not a character card: {error}") from None


def _keys_for(name: str, fields: Card) -> list[str]:
    spellings = getattr(Character.model_fields[name].validation_alias, "choices", [name])
    return [key for key in fields if key.strip().lower() in spellings]


def unread_fields(card: Card) -> list[str]:
    fields, extensions = fields_of(card), read_character(card).extensions
    known = {key for name in Character.model_fields for key in _keys_for(name, fields)} | {"spec", "spec_version"}
    others = {key: value for key, value in fields.items() if key not in known}
    others |= extensions if isinstance(extensions, dict) else {}
    return [key for key, value in others.items() if key.lower() != "depth_prompt" and holds_something(value)]


def in_step(card: Card) -> Card:
    """A V2 or V3 card may repeat its fields at the top, for older apps."""
    fields = fields_of(card)
    own = {name: fields[keys[0]] for name in Character.model_fields if (keys := _keys_for(name, fields))}
    return card if fields is card else card | {key: own[name] for name in own for key in _keys_for(name, card)}


class Characters:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._read = lru_cache(16)(lambda text: read_character(json.loads(text)))

    def listed(self, deleted: bool = False) -> list[tuple[int, Character]]:
        rows = self._database.rows("SELECT id, card FROM characters WHERE deleted = ?", deleted)
        found = ((number, read_character(json.loads(card))) for number, card in rows)
        return sorted(found, key=lambda entry: entry[1].name.casefold())

    def card(self, number: int | None) -> Card | None:
        rows = self._database.rows("SELECT card FROM characters WHERE id = ?", number)
        return json.loads(rows[0][0]) if rows else None

    def get(self, number: int | None) -> Character | None:
        rows = self._database.rows("SELECT card FROM characters WHERE id = ?", number)
        return self._read(rows[0][0]) if rows else None

    def archive(self, number: int) -> bytes | None:
        """The CHARX file that it came in, which holds its other assets."""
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
        """A card that is here already is not added twice."""
        statement = "SELECT id FROM characters WHERE card = ?1 AND (?2 IS NULL OR picture = ?2) AND NOT deleted"
        same = self._database.rows(f"{statement} AND (?3 IS NULL OR archive = ?3)", json.dumps(card), picture, archive)
        return same[0][0] if same else self.add_another(card, picture, archive)

    def add_another(self, card: Card, picture: bytes | None = None, archive: bytes | None = None) -> int:
        read_character(card)
        statement = "INSERT INTO characters (card, picture, archive) VALUES (?, ?, ?)"
        return self._database.write(statement, json.dumps(card), picture, archive)

    def edit(self, number: int, **changes: Any) -> None:
        """Other fields of the card stay as they are."""
        if (card := self.card(number)) is None:
            raise Stale("This character has been deleted.")
        for name, value in changes.items():
            fields_of(card).update(dict.fromkeys(_keys_for(name, fields_of(card)) or [name], value))
        read_character(card)
        self._database.write("UPDATE characters SET card = ? WHERE id = ?", json.dumps(in_step(card)), number)

    def set_picture(self, number: int, picture: bytes | None) -> None:
        self._database.write("UPDATE characters SET picture = ? WHERE id = ?", picture, number)

    def set_deleted(self, number: int, deleted: bool) -> None:
        self._database.write("UPDATE characters SET deleted = ? WHERE id = ?", deleted, number)
