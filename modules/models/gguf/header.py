"""Reads the metadata at the start of a GGUF file. The web process uses it too.

The `gguf` package's reader makes an array for each string, and so takes seconds for a vocabulary.
"""

import math
import mmap
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from modules.errors import LoadError
from modules.models.tensors import Place

Metadata = dict[str, Any]

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_SIZES = (
    *((name, 4096) for name in ("block_count", "full_attention_interval")),
    *((f"attention.{name}", 2**20) for name in ("head_count", "head_count_kv", "key_length", "value_length")),
    *((name, 2**32) for name in ("embedding_length", "context_length", "rope.scaling.original_context_length")),
    ("rope.scaling.factor", 1e9),
)


class Unsupported(Exception):
    """The file may be valid, but only llama.cpp can run it. The message names the unsupported feature."""


def damaged(path: Path, problem: str) -> LoadError:
    return LoadError(f"{path} is truncated or damaged ({problem}); download it again.")


class _Reader:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self.offset = data, 0

    def numbers(self, form: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{form}", self._data, self.offset)
        self.offset += struct.calcsize(f"<{form}")
        return values

    def string(self) -> str:
        start = self.offset + 8
        self.offset = start + struct.unpack_from("<Q", self._data, self.offset)[0]
        if self.offset > len(self._data):
            raise ValueError
        return self._data[start : self.offset].decode(errors="replace")

    def value(self) -> Any:
        [kind] = self.numbers("I")
        if kind != _ARRAY:
            return self.string() if kind == _STRING else self.numbers(_NUMBERS[kind])[0]
        kind, count = self.numbers("IQ")
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        return list(self.numbers(f"{count}{_NUMBERS[kind]}"))


def _checked(path: Path, metadata: Metadata) -> Metadata:
    """Checks that the sizes which Tiller computes with are in range, whatever the architecture."""
    for name, most in _SIZES:
        value = metadata.get(key := f"{metadata.get('general.architecture')}.{name}", 1)
        values = value if isinstance(value, list) and "head_count" in name else [value]
        if not all(isinstance(each, type(most) | int) and 0 <= each <= most for each in values):
            raise damaged(path, f"{key[-80:]} should be a number from 0 to {most}")
    return metadata


@contextmanager
def _header(path: Path) -> Iterator[tuple[Metadata, _Reader, int]]:
    """The metadata, a reader at the first tensor's description, and the number of tensors."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            reader = _Reader(data)
            magic, version, tensors, entries = reader.numbers("4sIQQ")
            if magic != b"GGUF" or version not in (2, 3):
                raise LoadError(f"{path} is not a GGUF file of version 2 or 3.")
            yield _checked(path, {reader.string(): reader.value() for _ in range(entries)}), reader, tensors
    except OSError as error:
        raise LoadError(f"{path} cannot be read: {error.strerror}.") from None
    except (struct.error, ValueError, KeyError, OverflowError):
        raise damaged(path, "its header cannot be read") from None


def read_metadata(path: Path) -> Metadata:
    with _header(path) as (metadata, _, _):
        return metadata


def read_tensors(path: Path) -> tuple[Metadata, dict[str, Place]]:
    """Returns the metadata and each tensor's place, after checking that the tensor lies within the file."""
    from gguf import GGML_QUANT_SIZES

    kinds = {int(kind): (kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()}
    with _header(path) as (metadata, reader, count):
        listed = [(reader.string(), reader.numbers(f"{reader.numbers('I')[0]}QIQ")) for _ in range(count)]
        alignment, file_size = metadata.get("general.alignment", 32), path.stat().st_size
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise damaged(path, "general.alignment is no power of two")
        start, places = reader.offset + -reader.offset % alignment, {}
    for name, (*shape, number, offset) in listed:
        kind, values, block_bytes = kinds.get(number, (f"type {number}", 1, 0))  # llama.cpp may know a newer type.
        if name in places or not 0 < len(shape) <= 4 or shape[0] % values or offset % alignment:
            raise damaged(path, f"the tensor {name[:80]!r} is described wrongly")
        places[name] = Place(path, start + offset, math.prod(shape) // values * block_bytes, kind, tuple(shape[::-1]))
        if start + offset + places[name].size > file_size:
            raise damaged(path, f"the tensor {name[:80]!r} reaches beyond its end")
    return metadata, places
