"""A tokenizer of the `tokenizers` library, and its way of spelling bytes."""

import codecs
from functools import cached_property

import tokenizers

_PRINTABLE = (*range(33, 127), *range(161, 173), *range(174, 256))
_STAND_INS = {byte: chr(256 + place) for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}
_BYTE_OF_CHARACTER = codecs.charmap_build("".join(_STAND_INS.get(byte, chr(byte)) for byte in range(256)))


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
    try:
        return codecs.charmap_encode(piece, "strict", _BYTE_OF_CHARACTER)[0]
    except UnicodeEncodeError:
        return piece.encode()
