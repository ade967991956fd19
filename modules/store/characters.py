"""Characters. A card is stored whole, as it came; `Character` is the part of it that Tiller reads."""

import json
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from modules.errors import BadRequest, Stale, StorageError
from modules.settings import validated
from modules.store.database import Database

Card = dict[str, Any]
_Keys = Annotated[list[str], BeforeValidator(lambda keys: keys.split(",") if isinstance(keys, str) else keys)]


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


class LoreEntry(_Lenient):
    keys: _Keys = Field([], validation_alias=AliasChoices("keys", "key"))
    secondary_keys: _Keys = Field([], validation_alias=AliasChoices("secondary_keys", "keysecondary"))
    content: str = ""
    enabled: bool = True
    constant: bool = False
    selective: bool = False
    case_sensitive: bool = False
    use_regex: bool = False
    insertion_order: float = 0
    priority: float = 0
    position: str = "before_char"


class Lorebook(_Lenient):
    entries: Annotated[list[LoreEntry], BeforeValidator(lambda e: list(e.values()) if isinstance(e, dict) else e)] = []
    scan_depth: int = 4
    token_budget: int = 0
    recursive_scanning: bool = False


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
    character_book: Lorebook = Lorebook()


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


def in_step(card: Card) -> Card:
    """A V2 or V3 card may repeat its fields at the top, for older apps."""
    fields = fields_of(card)
    own = {name: fields[keys[0]] for name in Character.model_fields if (keys := _keys_for(name, fields))}
    return card if fields is card else card | {key: own[name] for name in own for key in _keys_for(name, card)}


class Characters:
    def __init__(self, database: Database) -> None:
        self._database = database

    def listed(self, deleted: bool = False) -> list[tuple[int, Character]]:
        rows = self._database.rows("SELECT id, card FROM characters WHERE deleted = ?", deleted)
        found = ((number, read_character(json.loads(card))) for number, card in rows)
        return sorted(found, key=lambda entry: entry[1].name.casefold())

    def card(self, number: int | None) -> Card | None:
        rows = self._database.rows("SELECT card FROM characters WHERE id = ?", number)
        return json.loads(rows[0][0]) if rows else None

    def get(self, number: int | None) -> Character | None:
        card = self.card(number)
        return None if card is None else read_character(card)

    def picture(self, number: int | None) -> bytes | None:
        rows = self._database.rows("SELECT picture FROM characters WHERE id = ?", number)
        return rows[0][0] if rows else None

    def picture_size(self, number: int | None) -> int:
        rows = self._database.rows("SELECT length(picture) FROM characters WHERE id = ?", number)
        return (rows and rows[0][0]) or 0

    def add(self, card: Card, picture: bytes | None = None) -> int:
        """A card that is here already is not added twice."""
        statement = "SELECT id FROM characters WHERE card = ?1 AND (?2 IS NULL OR picture = ?2) AND NOT deleted"
        same = self._database.rows(statement, json.dumps(card), picture)
        return same[0][0] if same else self.add_another(card, picture)

    def add_another(self, card: Card, picture: bytes | None = None) -> int:
        read_character(card)
        return self._database.write("INSERT INTO characters (card, picture) VALUES (?, ?)", json.dumps(card), picture)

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
