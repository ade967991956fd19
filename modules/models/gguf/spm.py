"""SentencePiece's BPE, from the pieces and scores in a GGUF file."""

import re
import string
import struct
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import sentencepiece
import tokenizers

from modules.models.gguf.header import Unsupported

_NORMAL, _UNKNOWN, _CONTROL, _BYTE = 1, 2, 3, 6


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number: int, value: int | float | bytes) -> bytes:
    """Encodes one protobuf field, since the sentencepiece library takes a model only as a protobuf."""
    if isinstance(value, bytes):
        return _varint(number << 3 | 2) + _varint(len(value)) + value
    if isinstance(value, float):
        return _varint(number << 3 | 5) + struct.pack("<f", value)
    return _varint(number << 3) + _varint(value)


class SpmTokenizer:
    def __init__(
        self,
        pieces: Sequence[str],
        scores: Sequence[float],
        whole: Mapping[str, int],
        stripping: Collection[str],
        pads: bool,
    ) -> None:
        """`whole` pieces are found in a text before it is cut, and those in `stripping` take the spaces after them."""
        kinds = [
            _CONTROL if piece in whole else _BYTE if re.fullmatch("<0x[0-9A-F]{2}>", piece) else _NORMAL
            for piece in pieces
        ]
        if kinds.count(_BYTE) != 256 or any("\0" in piece for piece in pieces):
            raise Unsupported("this SentencePiece vocabulary")
        entries = [*zip(pieces, scores, kinds, strict=True), ("<no piece of the file>", 0.0, _UNKNOWN)]
        listed = (_field(1, _field(1, p.encode()) + _field(2, score) + _field(3, kind)) for p, score, kind in entries)
        bpe_with_bytes = _field(2, _field(3, 2) + _field(35, 1))
        keeps_spaces = _field(3, _field(3, int(pads)) + _field(4, 0))
        self._model, self._whole = b"".join([*listed, bpe_with_bytes, keeps_spaces]), whole
        self._stripping = {whole[piece] for piece in stripping}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_processor", "_finder")}

    @cached_property
    def _processor(self) -> Any:
        return sentencepiece.SentencePieceProcessor(model_proto=self._model)

    @cached_property
    def _finder(self) -> tokenizers.Tokenizer:
        """Gives the id 0 to each stretch between whole pieces."""
        finder = tokenizers.Tokenizer(tokenizers.models.WordLevel({"": 0}, unk_token=""))
        finder.add_tokens([tokenizers.AddedToken(piece, normalized=False) for piece in self._whole])
        return finder

    def encode(self, text: str) -> list[int]:
        [found], tokens = self._finder.encode_batch([text]), list[int]()
        for number, (start, end) in zip(found.ids, found.offsets, strict=True):
            part = text[start:end]
            if number:
                tokens.append(self._whole[part])
            else:
                is_stripped = tokens and tokens[-1] in self._stripping
                tokens += self._processor.encode(part.lstrip(string.whitespace) if is_stripped else part)
        return tokens
