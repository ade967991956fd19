"""Character cards as files: JSON, YAML, PNG pictures that carry one, and CHARX archives."""

import base64
import contextlib
import io
import json
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from PIL import Image, ImageOps, PngImagePlugin

from modules.chat.image_files import MOST_PIXELS
from modules.errors import StorageError
from modules.store import files
from modules.store.cards import Card, fields_of, in_step, named, read_character

_LARGEST_SIDE = 1536
_PNG = b"\x89PNG\r\n\x1a\n"
_REQUIRED = ("name", "description", "personality", "scenario", "first_mes", "mes_example")


class CardFile(NamedTuple):
    card: Card
    picture: bytes | None = None
    archive: bytes | None = None
    warnings: Sequence[str] = ()


def parse_card(data: bytes, name: str) -> CardFile:
    if data.startswith(b"\x89PNG"):
        return _parsed(_embedded_card(data, name), name)._replace(picture=data)
    if data.startswith((b"PK\x03\x04", b"PK\x05\x06")) or zipfile.is_zipfile(io.BytesIO(data)):  # or behind a JPEG
        members = _unpacked(data, name)
        file = _parsed(members[_card_member(members, name)], name)
        return file._replace(picture=_icon(file.card, members), archive=data)
    return _parsed(data, name)


def _parsed(data: bytes, name: str) -> CardFile:
    text, warnings = files.decode_text(data, name)
    card = files.parse_data(text, name)
    if not isinstance(card, dict):
        raise StorageError(f"{name} is not a character card: it holds no fields.")
    read_character(card := named(card, PurePath(name).stem.strip() or "Unnamed"), name)
    return CardFile(card, warnings=warnings)


def _unpacked(data: bytes, name: str) -> dict[str, bytes]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            is_small = sum(each.file_size for each in archive.infolist()) <= files.LARGEST_FILE
            # A member may unpack to more than it says.
            members = {e.filename: archive.open(e).read(e.file_size + 1) for e in archive.infolist() if is_small}
    except Exception as error:  # zipfile lets its codecs' errors through
        raise StorageError(f"{name} is a damaged CHARX file: {error}") from None
    if not is_small:
        raise StorageError(f"{name} unpacks to more than the limit of {files.LARGEST_FILE >> 20} MB.")
    return members


def _card_member(members: dict[str, bytes], name: str) -> str:
    found = [path for path in members if path.lower().rpartition("/")[2] == "card.json"]
    if not found:
        raise StorageError(f"{name} is a zip file with no card.json in it.")
    return min(found, key=len)


def _icon(card: Card, members: dict[str, bytes]) -> bytes | None:
    assets = fields_of(card).get("assets")
    assets = [each for each in assets if isinstance(each, dict)] if isinstance(assets, list) else []
    for asset in sorted(assets, key=lambda each: each.get("name") != "main"):
        path = str(asset.get("uri")).partition("://")[2]
        if asset.get("type") == "icon" and path in members:
            with contextlib.suppress(StorageError):
                return read_picture(members[path], path)
    return None


def _chunks(png: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each one's type and content. Pillow would decode the pixels to get at the texts behind them."""
    at = len(_PNG)
    while png[at + 4 : at + 8] != b"IEND":
        length, kind = struct.unpack_from(">I4s", png, at)
        yield kind, png[at + 8 : at + 8 + length]
        at += length + 12


def _is_card(kind: bytes, content: bytes) -> bool:
    return kind in (b"tEXt", b"zTXt", b"iTXt") and content.lower().startswith((b"chara\0", b"ccv3\0"))


def _embedded_card(data: bytes, name: str) -> bytes:
    try:
        texts = {}
        for kind, content in (chunk for chunk in _chunks(data) if _is_card(*chunk)):
            key, _, text = content.partition(b"\0")
            is_packed = kind == b"zTXt" or (kind == b"iTXt" and text[0])
            text = text[2:].split(b"\0", 2)[2] if kind == b"iTXt" else text[is_packed:]
            texts[key.lower()] = zlib.decompressobj().decompress(text, files.LARGEST_FILE) if is_packed else text
        encoded = texts.get(b"ccv3") or texts.get(b"chara")
        card = base64.b64decode(encoded + b"==") if encoded else None
    except (struct.error, zlib.error, ValueError, IndexError):
        raise StorageError(f"{name} is a damaged PNG, or is cut short.") from None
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
    encoded = base64.b64encode(json.dumps(_exported(card)).encode())
    keys = (b"chara", b"ccv3") if card.get("spec") == "chara_card_v3" else (b"chara",)
    head, *rest = (
        each for each in _chunks(picture or _png(Image.new("RGB", (400, 600), "#0f766e"))) if not _is_card(*each)
    )
    (output := io.BytesIO()).write(_PNG)
    for chunk in (head, *((b"tEXt", key + b"\0" + encoded) for key in keys), *rest, (b"IEND", b"")):
        PngImagePlugin.putchunk(output, *chunk)
    return output.getvalue()


def to_charx(card: Card, archive: bytes) -> bytes:
    members = _unpacked(archive, "The card's archive")
    members[_card_member(members, "The card's archive")] = to_json(card).encode()
    with zipfile.ZipFile(output := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as packed:
        for path, data in members.items():
            packed.writestr(path, data)
    return output.getvalue()


def read_picture(data: bytes, name: str) -> bytes:
    """Decoders can crash, so this belongs in a sandbox, as does `parse_card`."""
    try:
        image = Image.open(io.BytesIO(data), formats=["PNG", "JPEG", "WEBP", "GIF", "AVIF"])
        if image.width * image.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
        return _png(ImageOps.exif_transpose(image).convert("RGBA" if image.has_transparency_data else "RGB"))
    except Image.DecompressionBombError:
        raise StorageError(f"{name} has more than the limit of {MOST_PIXELS:,} pixels.") from None
    except Exception:  # Pillow has no one error for a damaged file
        raise StorageError(f"{name} is not a whole PNG, JPEG, WebP, GIF or AVIF picture.") from None


def _png(image: Image.Image) -> bytes:
    image.save(output := io.BytesIO(), "PNG")
    return output.getvalue()
