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

Metadata = dict[str, Any]

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9


class _Reader:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self.offset = data, 0

    def numbers(self, form: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{form}", self._data, self.offset)
        self.offset += struct.calcsize(f"<{form}")
        return values

    def string(self) -> str:
        [size] = self.numbers("Q")
        return self.numbers(f"{size}s")[0].decode(errors="replace")

    def value(self) -> Any:
        [kind] = self.numbers("I")
        if kind != _ARRAY:
            return self.string() if kind == _STRING else self.numbers(_NUMBERS[kind])[0]
        kind, count = self.numbers("IQ")
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        return list(self.numbers(f"{count}{_NUMBERS[kind]}"))


@contextmanager
def _header(path: Path) -> Iterator[tuple[Metadata, _Reader, int]]:
    """The metadata, a reader at the first tensor's description, and the number of tensors."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            reader = _Reader(data)
            magic, version, tensors, entries = reader.numbers("4sIQQ")
            if magic != b"GGUF" or version not in (2, 3):
                raise LoadError(f"{path} is not a GGUF file of version 2 or 3.")
            yield {reader.string(): reader.value() for _ in range(entries)}, reader, tensors
    except OSError as error:
        raise LoadError(f"{path} cannot be read: {error.strerror}.") from None
    except (struct.error, ValueError, KeyError):
        raise LoadError(f"{path} is truncated or damaged; download it again.") from None


def read_metadata(path: Path) -> Metadata:
    with _header(path) as (metadata, _, _):
        return metadata


def check_complete(path: Path) -> None:
    from gguf import GGML_QUANT_SIZES

    sizes = {int(kind): each for kind, each in GGML_QUANT_SIZES.items()}
    with _header(path) as (_, reader, tensors):
        end = 0
        for _ in range(tensors):
            reader.string()
            *shape, kind, offset = reader.numbers(f"{reader.numbers('I')[0]}QIQ")
            values, size = sizes.get(kind, (1, 0))  # llama.cpp may know a newer type
            end = max(end, offset + math.prod(shape) // values * size)
        if reader.offset + end > path.stat().st_size:
            raise ValueError
