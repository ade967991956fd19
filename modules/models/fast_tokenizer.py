"""A tokenizer of the `tokenizers` library, and its way of spelling bytes."""

from collections.abc import Mapping
from functools import cached_property
from types import MappingProxyType

import tokenizers

_PRINTABLE = (*range(33, 127), *range(161, 173), *range(174, 256))
_BYTE_OF_CHARACTER: Mapping[str, int] = MappingProxyType(
    {chr(byte): byte for byte in _PRINTABLE}
    | {chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}
)


class FastTokenizer:
    def __init__(self, definition: str) -> None:
        self._definition = definition

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return FastTokenizer, (self._definition,)

    @cached_property
    def _tokenizer(self) -> tokenizers.Tokenizer:
        tokenizer = tokenizers.Tokenizer.from_str(self._definition)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def encode(self, text: str) -> list[int]:
        # Only the batch call lets other threads run meanwhile.
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)


def byte_level(piece: str) -> bytes:
    if all(character in _BYTE_OF_CHARACTER for character in piece):
        return bytes(_BYTE_OF_CHARACTER[character] for character in piece)
    return piece.encode()
