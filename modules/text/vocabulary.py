"""What a loader tells the rest of the app about its tokens."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from modules.errors import BadRequest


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

    def __len__(self) -> int:
        return len(self.token_bytes)

    @cached_property
    def hidden(self) -> frozenset[int]:
        """The special tokens that a reply leaves out: all but the marks around thinking and tool calls."""
        marks = (b"<think>", b"</think>", b"<tool_call>", b"</tool_call>")
        return frozenset(token for token in self.special if self.token_bytes[token] not in marks)

    @cached_property
    def line_and_reply_ends(self) -> frozenset[int]:
        return self.end_tokens | {token for token, data in enumerate(self.token_bytes) if data == b"\n"}

    def check_tokens(self, field: str, tokens: Collection[int]) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < len(self):
                raise BadRequest(field, f"token id {token} is outside the vocabulary, 0 to {len(self) - 1}")

    def encode_prompt(self, text: str, add_bos: bool = True) -> list[int]:
        tokens = self.tokenizer.encode(text)
        if add_bos and tuple(tokens[: len(self.opening)]) != self.opening:
            tokens = [*self.opening, *tokens]
        if self.closing and tuple(tokens[-len(self.closing) :]) != self.closing:
            tokens = [*tokens, *self.closing]
        return tokens
