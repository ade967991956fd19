"""Token ids to text, one at a time. The sampler and the router both use it, so they see one text."""

import codecs
from collections.abc import Iterable
from typing import NamedTuple

from modules.text.vocabulary import Vocabulary


class Cursor(NamedTuple):
    """The place between two tokens. It is a value, so going back is free."""

    unfinished: bytes = b""  # the start of a character that the next token must complete
    at_start: bool = False  # no text came before, so a SentencePiece space is only padding
    in_prompt: int = 0  # bytes to come that repeat the prompt's end, with token healing


class Decoder:
    def __init__(self, vocabulary: Vocabulary, skip_special: bool = True, shown: frozenset[int] = frozenset()) -> None:
        self._vocabulary = vocabulary
        self._hidden = vocabulary.hidden - shown if skip_special else frozenset()

    def step(self, cursor: Cursor, token: int) -> tuple[str, Cursor]:
        """The text that the token adds; bytes that can never be a character become U+FFFD."""
        if token in self._hidden:
            return "", cursor
        data = cursor.unfinished + self.visible_bytes(cursor, token)
        text, used = codecs.utf_8_decode(data, "replace", False)
        left = cursor.in_prompt and max(cursor.in_prompt - len(self._vocabulary.token_bytes[token]), 0)
        return text, Cursor(data[used:], False, left)

    def visible_bytes(self, cursor: Cursor, token: int) -> bytes:
        data = self._vocabulary.token_bytes[token]
        if cursor.in_prompt:
            return data[cursor.in_prompt :]
        return data.removeprefix(b" ") if cursor.at_start and self._vocabulary.pads_first_word else data

    def label(self, cursor: Cursor, token: int) -> str:
        """Like the token's text, but it also names special tokens and parts of characters."""
        data = self.visible_bytes(cursor, token)
        try:
            return (cursor.unfinished + data).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def decode(self, tokens: Iterable[int], at_start: bool = True) -> str:
        cursor, parts = Cursor(at_start=at_start), []
        for token in tokens:
            text, cursor = self.step(cursor, token)
            parts.append(text)
        return "".join(parts)
