"""What a loader tells the rest of the app about its tokens."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from modules.errors import BadRequest

_LONER = "\U0010fffd"  # a character that is part of no longer token


class Tokenizer(Protocol):
    """Must be picklable, because it travels to the web process."""

    def encode(self, text: str) -> list[int]:
        """Reads special tokens written in the text as such, and adds none."""


@dataclass(frozen=True, eq=False)
class Vocabulary:
    token_bytes: Sequence[bytes]  # one entry per logit; a special token holds its name
    special: frozenset[int]
    end_tokens: frozenset[int]
    tokenizer: Tokenizer
    opening: tuple[int, ...] = ()  # what the tokenizer puts before a prompt: BOS, as a rule
    closing: tuple[int, ...] = ()  # and after it, for an encoder
    pads_first_word: bool = False  # SentencePiece puts a space before the text, and drops it again
    chat_template: str | None = None
    bos_text: str = ""
    eos_text: str = ""
    tool_template: str | None = None  # takes the chat template's place when there are tools
    response_template: Mapping[str, Any] | None = None

    def __len__(self) -> int:
        return len(self.token_bytes)

    @cached_property
    def special_names(self) -> dict[str, int]:
        return {
            self.token_bytes[token].decode(errors="replace"): token for token in self.special if self.token_bytes[token]
        }

    @cached_property
    def hidden(self) -> frozenset[int]:
        """The special tokens that a raw completion leaves out: all but the usual marks around thinking and calls."""
        marks = (b"<think>", b"</think>", b"<tool_call>", b"</tool_call>")
        return frozenset(token for token in self.special if self.token_bytes[token] not in marks)

    @cached_property
    def line_and_reply_ends(self) -> frozenset[int]:
        return self.end_tokens | {token for token, data in enumerate(self.token_bytes) if data == b"\n"}

    def check_tokens(self, field: str, tokens: Collection[int]) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < len(self):
                raise BadRequest(field, f"token id {token} is outside the vocabulary, 0 to {len(self) - 1}")

    def encode_inside(self, text: str) -> list[int]:
        """For text that follows other text, so that SentencePiece puts no space before it."""
        if self.pads_first_word:
            anchor, tokens = self.tokenizer.encode(_LONER), self.tokenizer.encode(_LONER + text)
            if tokens[: len(anchor)] == anchor:
                return tokens[len(anchor) :]
        return self.tokenizer.encode(text)

    def encode_prompt(self, text: str | Sequence[str], add_bos: bool = True) -> list[int]:
        """No token spans two of the text's pieces."""
        first, *others = [text] if isinstance(text, str) else text
        tokens = self.tokenizer.encode(first) + [token for piece in others for token in self.encode_inside(piece)]
        if add_bos and tuple(tokens[: len(self.opening)]) != self.opening:
            tokens = [*self.opening, *tokens]
        if self.closing and tuple(tokens[-len(self.closing) :]) != self.closing:
            tokens = [*tokens, *self.closing]
        return tokens
