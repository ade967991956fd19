"""Reads files as people really save them, and writes them so that a failure loses nothing."""

import codecs
import contextlib
import json
import math
import os
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import chardet
import yaml

from modules.errors import BadRequest, StorageError
from modules.file_system import flush_to_disk, move

LARGEST_FILE = 64 << 20
_MAX_DEPTH = 64
_LONGEST_STEM = 60  # The limit is in characters, of up to four bytes each.
# With the code pages of DOS, old Macs and mainframes among the candidates, short Western texts are often misread.
_ERAS = chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_ISO
_UNSAFE_NAME = re.compile(r'[\x00-\x1f/\\:*?"<>|]|^[. ]|[. ]$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', re.IGNORECASE)


def check_name(field: str, name: str) -> str:
    """Returns the name if it is a valid single file name on every system, and otherwise raises `BadRequest`."""
    if not name or len(name.encode(errors="replace")) > 200 or _UNSAFE_NAME.search(name):
        raise BadRequest(field, 'should be a plain name of at most 200 bytes, without / \\ : * ? " < > | or outer dots')
    return name


def safe_name(title: str) -> str:
    """Turns a title into a file name that is valid on every system, with room left for a suffix."""
    return _UNSAFE_NAME.sub("_", title[:_LONGEST_STEM].strip().rstrip(". ")) or "Untitled"


def read_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise StorageError(f"{path.name} is larger than the limit of {LARGEST_FILE >> 20} MB.")
        return path.read_bytes()
    except OSError as error:
        raise StorageError(f"{path.name} cannot be read: {error.strerror}.") from None


class Decoded(NamedTuple):
    text: str
    warnings: list[str]


def decode_text(data: bytes, name: str) -> Decoded:
    """Decodes a file and normalises its line endings. If it is not Unicode, a warning names the encoding used."""
    found = chardet.detect(data, max_bytes=len(data) or 1, encoding_era=_ERAS, prefer_superset=True, compat_names=False)
    encoding = codecs.lookup(found["encoding"] or "utf-8").name
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise StorageError(f"{name} is not text, or is damaged: its byte {error.start:,} is not {encoding}.") from None
    if found["encoding"] is None and "\0" in text:
        raise StorageError(f"{name} is not text.")
    is_unicode = encoding.startswith("utf") or (text.isascii() and len(text) == len(data))
    warning = f"{name} is not Unicode, and was read as {encoding}. If its letters look wrong, save it as UTF-8."
    text = text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    return Decoded(text, [] if is_unicode else [warning])


def _loads(text: str) -> Any:
    # A hook written in Python lets other threads take the GIL while a large file is parsed.
    return json.loads(text, strict=False, object_hook=lambda fields: fields)


def parse_json(text: str, name: str) -> Any:
    try:
        return _plain(_loads(text), 0)
    except (ValueError, RecursionError) as error:
        raise StorageError(f"{name} is not valid JSON: {error}") from None


def parse_data(text: str, name: str) -> Any:
    """Parses JSON or YAML into plain JSON values whose strings are valid Unicode."""
    try:
        try:
            value = _loads(text)
        except json.JSONDecodeError:
            if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text, yaml.SafeLoader)):
                raise ValueError("YAML aliases are not supported") from None  # A few can expand to gigabytes.
            value = yaml.safe_load(text)
        return _plain(value, 0)
    except yaml.MarkedYAMLError as error:
        place = f" near line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise StorageError(f"{name} is not valid JSON or YAML: it is damaged or cut off{place}.") from None
    except Exception as error:  # PyYAML's constructors raise many kinds of error.
        raise StorageError(f"{name} is not valid JSON or YAML: {' '.join(str(error).split())[:200]}") from None


def _plain(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind is int or (kind is str and value.isascii()) or (kind is float and math.isfinite(value)):
        return value
    if depth > _MAX_DEPTH:
        raise ValueError(f"it nests more than {_MAX_DEPTH} levels deep")
    if isinstance(value, dict):
        return {_plain(str(key), depth): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item, depth + 1) for item in value]
    if value is None or kind is bool:
        return value
    return str(value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def has_content(value: Any) -> bool:
    """Returns whether the value holds anything other than empty fields and switches that are off."""
    return any(map(has_content, value.values())) if isinstance(value, dict) else bool(value)


def check_version(name: str, field: str, found: Any, newest: int) -> None:
    whole = re.fullmatch(r"([1-9][0-9]{0,8})(\.0*)?", str(found).strip())
    if whole is None:
        raise StorageError(f"{name}: {field} should be the number of its format, such as {newest}.")
    if int(whole[1]) > newest:
        raise StorageError(f"{name} was saved by a newer Tiller; upgrade to open it.")


def write_atomically(path: Path, content: str | bytes) -> None:
    temporary = None
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=".part")
        with open(descriptor, "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            flush_to_disk(descriptor)
        move(Path(temporary), path)
    except OSError as error:
        if temporary is not None:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
        raise StorageError(f"{path} could not be saved, and is unchanged: {error.strerror}.") from None
