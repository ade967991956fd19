"""What the engine asks of a model, and what a loader is told."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from modules.text.vocabulary import Vocabulary

Logits = NDArray[np.float32]


@dataclass(frozen=True)
class ModelInfo:
    """The part of a loaded model that the web process gets."""

    name: str
    method: str  # how it runs, in words
    vocabulary: Vocabulary
    context_size: int
    decoder_start: tuple[int, ...] = ()  # only an encoder-decoder model has one
    pad_token: int = 0


class Feed(NamedTuple):
    sequence: int  # an id that is new to the loader starts an empty sequence
    start: int  # the sequence's length before these tokens
    tokens: Sequence[int]
    rows: int  # logits are wanted for this many of the last tokens
    source: tuple[int, ...] = ()  # the encoder's input


class Loader(ABC):
    """Keeps each sequence's cache and returns logits. It never samples."""

    info: ModelInfo
    cache_tokens: int  # the most tokens that all sequences together may hold
    max_sequences = 256
    mixed_prefill_chunk = 64  # prompt tokens in a step that other replies are waiting for
    prefill_chunk = 256  # and in a step that nobody is waiting for
    can_rollback = True  # whether `truncate` is cheap enough for drafts

    @abstractmethod
    def forward(self, feeds: Sequence[Feed]) -> Logits:
        """The wanted rows, [rows, vocabulary], in the order of the feeds.

        The caller may change them, and is done with them before its next call. After an exception,
        truncating each sequence to its `start` must leave it usable. `MemoryError` means that the
        batch did not fit.
        """

    @abstractmethod
    def truncate(self, sequence: int, length: int) -> int:
        """Returns the length really kept, which may be less."""

    @abstractmethod
    def copy(self, source: int, target: int, length: int) -> int:
        """Starts the new sequence `target` as a prefix of `source`. Returns the length really copied."""

    @abstractmethod
    def release(self, sequence: int) -> None:
        """Frees a sequence, even one that was never fed."""
