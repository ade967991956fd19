"""Character cards as files: JSON, YAML, and PNG pictures that carry one."""

import base64
import io
import json

from PIL import Image, ImageOps, PngImagePlugin

from modules.errors import StorageError
from modules.store import files
from modules.store.characters import Card, fields_of, in_step, read_character

_LARGEST_SIDE = 1536
_REQUIRED = ("name", "description", "personality", "scenario", "first_mes", "mes_example")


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


def new_card(name: str) -> Card:
    """With every field that the V2 format requires."""
    texts = (*_REQUIRED, "creator_notes", "system_prompt", "post_history_instructions", "creator", "character_version")
    fields = dict.fromkeys(texts, "") | {"name": name, "alternate_greetings": [], "tags": [], "extensions": {}}
    return {"spec": "chara_card_v2", "spec_version": "2.0", "data": fields}


def _exported(card: Card) -> Card:
    """Other apps know a flat card's fields only by their V1 names."""
    return card | read_character(card).model_dump(include={*_REQUIRED}) if fields_of(card) is card else in_step(card)


def to_json(card: Card) -> str:
    return json.dumps(_exported(card), ensure_ascii=False, indent=1)


def to_png(card: Card, picture: bytes | None) -> bytes:
    info, encoded = PngImagePlugin.PngInfo(), base64.b64encode(json.dumps(_exported(card)).encode()).decode()
    for key in ("chara", "ccv3") if card.get("spec") == "chara_card_v3" else ("chara",):
        info.add_text(key, encoded)
    return _png(Image.open(io.BytesIO(picture)) if picture else Image.new("RGB", (400, 600), "#0f766e"), info)


def read_picture(data: bytes, name: str) -> bytes:
    try:
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(data), formats=["PNG", "JPEG", "WEBP", "GIF", "AVIF"]))
        image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
        return _png(image.convert("RGBA" if image.has_transparency_data else "RGB"))
    except Exception:  # as above
        raise StorageError(f"{name} is not a whole PNG, JPEG, WebP, GIF or AVIF picture.") from None


def _png(image: Image.Image, info: PngImagePlugin.PngInfo | None = None) -> bytes:
    image.save(output := io.BytesIO(), "PNG", pnginfo=info)
    return output.getvalue()
