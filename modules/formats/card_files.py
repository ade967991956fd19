"""Character cards as files: JSON, YAML, PNG pictures that carry one, and CHARX archives."""

import base64
import contextlib
import copy
import hashlib
import io
import json
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from PIL import Image, ImageSequence
from PIL.ExifTags import Base

from modules.chat.image_files import BadImage, as_shown, encoded, open_picture
from modules.chat.image_metadata import format_of, png_chunks, png_of, without_metadata
from modules.errors import StorageError
from modules.formats import files
from modules.formats.cards import Card, fields_of, named, read_character, with_legacy_fields

_LARGEST_SIDE = 1536
_LARGEST_UNPACKED = 512 << 20
_REQUIRED = ("name", "description", "personality", "scenario", "first_mes", "mes_example")


class CardFile(NamedTuple):
    card: Card
    picture: bytes | None = None
    archive: bytes | None = None
    warnings: Sequence[str] = ()


def parse_card(data: bytes, name: str) -> CardFile:
    if data.startswith(b"\x89PNG"):
        return _parsed(_embedded_card(data, name), name)._replace(picture=without_metadata(data))
    # Some CHARX files are a JPEG with the archive appended.
    if data.startswith((b"PK\x03\x04", b"PK\x05\x06")) or zipfile.is_zipfile(io.BytesIO(data)):
        members = _unpacked(data, name)
        file = _parsed(members[_card_member(members, name)], name)
        return file._replace(picture=_icon(file.card, members), archive=_packed_without_metadata(members))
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
            is_small = sum(each.file_size for each in archive.infolist()) <= _LARGEST_UNPACKED
            # The read is limited, because a member may unpack to more than its declared size.
            members = {e.filename: archive.open(e).read(e.file_size + 1) for e in archive.infolist() if is_small}
    except Exception as error:  # zipfile passes on its codecs' errors.
        raise StorageError(f"{name} is a damaged CHARX file: {error}") from None
    if not is_small:
        raise StorageError(f"{name} unpacks to more than the limit of {_LARGEST_UNPACKED >> 20} MB.")
    return members


def _packed(members: dict[str, bytes]) -> bytes:
    """Zips the members without dates, so that the same card always gives the same archive."""
    with zipfile.ZipFile(output := io.BytesIO(), "w") as archive:
        for path, data in members.items():
            archive.writestr(
                zipfile.ZipInfo(path), data, zipfile.ZIP_STORED if format_of(data) else zipfile.ZIP_DEFLATED
            )
    return output.getvalue()


def _packed_without_metadata(members: dict[str, bytes]) -> bytes:
    return _packed({path: _asset_without_metadata(data) for path, data in members.items()})


def archive_without_metadata(archive: bytes) -> bytes:
    """Returns the CHARX file with the metadata removed from its pictures."""
    return _packed_without_metadata(_unpacked(archive, "The card's archive"))


def _asset_without_metadata(data: bytes) -> bytes:
    if _is_avif(data):
        # An AVIF file locates its parts by offset, so metadata cannot be cut out, and the picture is re-encoded.
        with contextlib.suppress(Exception):  # Pillow raises many kinds of error for a damaged file.
            picture = open_picture(data, "AVIF")
            if picture.info.get("xmp") or picture.getexif().keys() - {Base.Orientation}:
                (exif := Image.Exif())[Base.Orientation] = picture.getexif().get(Base.Orientation, 1)
                durations = [frame.load() and frame.info["duration"] for frame in ImageSequence.Iterator(picture)]
                return encoded(picture, "AVIF", quality=95, save_all=True, duration=durations, exif=exif, xmp=b"")
    return without_metadata(data)


def _is_avif(data: bytes) -> bool:
    return data[4:12] in (b"ftypavif", b"ftypavis", b"ftypmif1", b"ftypmsf1")


def _card_member(members: dict[str, bytes], name: str) -> str:
    found = [path for path in members if path.lower().rpartition("/")[2] == "card.json"]
    if not found:
        raise StorageError(f"{name} is a zip file with no card.json in it.")
    return min(found, key=len)


def _assets(card: Card) -> list[Card]:
    assets = fields_of(card).get("assets")
    return [each for each in assets if isinstance(each, dict)] if isinstance(assets, list) else []


def _icon(card: Card, members: dict[str, bytes]) -> bytes | None:
    for asset in sorted(_assets(card), key=lambda each: each.get("name") != "main"):
        path = str(asset.get("uri")).partition("://")[2]
        if asset.get("type") == "icon" and path in members:
            with contextlib.suppress(StorageError):
                return read_picture(members[path], path)
    return None


def _is_card(kind: bytes, content: bytes) -> bool:
    return kind in (b"tEXt", b"zTXt", b"iTXt") and content.lower().startswith((b"chara\0", b"ccv3\0"))


def _embedded_card(data: bytes, name: str) -> bytes:
    chunks, damaged = list(png_chunks(data)), StorageError(f"{name} is a damaged PNG, or is cut short.")
    if not chunks or (chunks[0][0], chunks[-1][0]) != (b"IHDR", b"IEND"):
        raise damaged
    try:
        texts = {}
        for kind, content in (chunk for chunk in chunks if _is_card(*chunk)):
            key, _, text = content.partition(b"\0")
            is_packed = kind == b"zTXt" or (kind == b"iTXt" and text[0])
            text = text[2:].split(b"\0", 2)[2] if kind == b"iTXt" else text[is_packed:]
            texts[key.lower()] = zlib.decompressobj().decompress(text, files.LARGEST_FILE) if is_packed else text
        found = texts.get(b"ccv3") or texts.get(b"chara")
        card = base64.b64decode(found + b"==") if found else None
    except (zlib.error, ValueError, IndexError):
        raise damaged from None
    if card is None:
        raise StorageError(f"{name} is a picture with no character card in it.")
    return card


def new_card(name: str) -> Card:
    """Returns an empty card with every field that the V2 format requires."""
    texts = (*_REQUIRED, "creator_notes", "system_prompt", "post_history_instructions", "creator", "character_version")
    fields = dict.fromkeys(texts, "") | {"name": name, "alternate_greetings": [], "tags": [], "extensions": {}}
    return {"spec": "chara_card_v2", "spec_version": "2.0", "data": fields}


def _exported(card: Card) -> Card:
    """Returns the card for export. A flat card gains the V1 field names, which are the only ones other apps know."""
    return (
        card | read_character(card).model_dump(include={*_REQUIRED})
        if fields_of(card) is card
        else with_legacy_fields(card)
    )


def to_json(card: Card) -> str:
    return json.dumps(_exported(card), ensure_ascii=False, indent=1)


def to_png(card: Card, picture: bytes | None) -> bytes:
    text = base64.b64encode(json.dumps(_exported(card)).encode())
    keys = (b"chara", b"ccv3") if card.get("spec") == "chara_card_v3" else (b"chara",)
    head, *rest = png_chunks(without_metadata(picture or encoded(Image.new("RGB", (400, 600), "#0f766e"), "PNG")))
    return png_of([head, *((b"tEXt", key + b"\0" + text) for key in keys), *rest])


def to_charx(card: Card, archive: bytes, picture: bytes | None) -> bytes:
    """Exports a CHARX file. A picture that the user chose becomes the main icon, and the earlier icon is kept."""
    members = _unpacked(archive, "The card's archive")
    if picture and picture != _icon(card, members):
        members[path := f"assets/icon/images/{hashlib.sha256(picture).hexdigest()[:16]}.png"] = picture
        # The misspelling is the format's.
        icon = {"type": "icon", "name": "main", "uri": f"embeded://{path}", "ext": "png"}
        earlier = [
            each | {"name": "earlier"} if (each.get("type"), each.get("name")) == ("icon", "main") else each
            for each in _assets(card)
        ]
        card = copy.deepcopy(card)
        fields_of(card)["assets"] = [icon, *earlier]
    members[_card_member(members, "The card's archive")] = to_json(card).encode()
    return _packed(members)


def read_picture(data: bytes, name: str) -> bytes:
    """Converts a picture to PNG. Decoders can crash, so run this, like `parse_card`, in a sandbox."""
    try:
        picture = open_picture(data, "AVIF" if _is_avif(data) else str(format_of(data)))
        return encoded(as_shown(picture, _LARGEST_SIDE), "PNG")
    except BadImage as error:
        raise StorageError(f"{name} {error}.") from None
    except Exception:  # Pillow raises many kinds of error for a damaged file.
        raise StorageError(f"{name} is not a whole PNG, JPEG, WebP, GIF, BMP or AVIF picture.") from None
