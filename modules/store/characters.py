"""Characters. A card is stored whole, as it came; `Character` is the part of it that Tiller reads."""

import base64
import io
import json
from typing import Annotated, Any

from PIL import Image
from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from modules.errors import BadRequest, StorageError
from modules.settings import validated
from modules.store import files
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
    character_book: Lorebook = Lorebook()


def fields_of(card: Card) -> Card:
    """V2 and V3 cards keep them under `data`."""
    return next((value for key, value in card.items() if key.lower() == "data" and isinstance(value, dict)), card)


def read_character(card: Card, name: str = "The card") -> Character:
    try:
        return validated(Character, fields_of(card))
    except BadRequest as error:
        raise StorageError(f"{name} is not a character card: {error}") from None


def parse_card(data: bytes, name: str) -> tuple[Card, bytes | None]:
    """The card, and its picture if it came in one."""
    picture = data if data.startswith(b"\x89PNG") else None
    card = files.parse_data(files.decode_text(_embedded_card(data, name) if picture else data), name)
    if not isinstance(card, dict):
        raise StorageError(f"{name} is not a character card: it holds no fields.")
    read_character(card, name)
    return card, picture


def _embedded_card(data: bytes, name: str) -> bytes:
    try:
        texts = {key.lower(): text for key, text in Image.open(io.BytesIO(data), formats=["PNG"]).text.items()}  # type: ignore[attr-defined]
        encoded = texts.get("ccv3") or texts.get("chara")
        card = base64.b64decode(encoded + "==") if encoded else None
    except Exception as error:  # Pillow has no one error for a damaged file
        raise StorageError(f"{name} is a damaged PNG: {error}") from None
    if card is None:
        raise StorageError(f"{name} is a picture with no character card in it.")
    return card


class Characters:
    def __init__(self, database: Database) -> None:
        self._database = database

    def names(self) -> list[tuple[str, int]]:
        rows = self._database.rows("SELECT id, card FROM characters")
        return sorted((read_character(json.loads(card)).name, number) for number, card in rows)

    def card(self, number: int | None) -> Card | None:
        rows = self._database.rows("SELECT card FROM characters WHERE id = ?", number)
        return json.loads(rows[0][0]) if rows else None

    def get(self, number: int | None) -> Character | None:
        card = self.card(number)
        return None if card is None else read_character(card)

    def picture(self, number: int | None) -> bytes | None:
        rows = self._database.rows("SELECT picture FROM characters WHERE id = ?", number)
        return rows[0][0] if rows else None

    def add(self, card: Card, picture: bytes | None = None) -> int:
        """A card that is here already is not added twice."""
        read_character(card)
        same = self._database.rows(
            "SELECT id FROM characters WHERE card = ?1 AND (?2 IS NULL OR picture = ?2)", json.dumps(card), picture
        )
        return (
            same[0][0]
            if same
            else self._database.write("INSERT INTO characters (card, picture) VALUES (?, ?)", json.dumps(card), picture)
        )

    def edit(self, number: int | None, **changes: str) -> int:
        """Makes a new character if there is none of that number. Other fields of the card stay as they are."""
        card = self.card(number)
        if card is None or number is None:
            return self.add({"spec": "chara_card_v2", "spec_version": "2.0", "data": changes})
        fields = fields_of(card)
        for name, value in changes.items():
            spellings = getattr(Character.model_fields[name].validation_alias, "choices", [name])
            fields.update(dict.fromkeys([key for key in fields if key.lower() in spellings] or [name], value))
        read_character(card)
        self._database.write("UPDATE characters SET card = ? WHERE id = ?", json.dumps(card), number)
        return number
