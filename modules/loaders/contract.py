"""What the engine asks of a model, and what a loader is told."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import psutil
from numpy.typing import NDArray

from modules.errors import LoadError
from modules.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

Logits = NDArray[np.float32]

_DEFAULT_CONTEXT = 8192
_DEFAULT_CACHE_BYTES = 4 << 30


@dataclass(frozen=True)
class LoadOptions:
    model: str | None = None
    loader: str = "auto"
    device: str = "auto"
    quantize: str = "auto"
    threads: int | None = None
    ctx_size: int | None = None
    parallel: int = 8
    cache_megabytes: int | None = None
    gpu_layers: int = -1
    lora: str | None = None
    draft_model: str | None = None
    speculate: str = "auto"
    trust_remote_code: bool = False
    model_dir: str | None = None

    @property
    def thread_count(self) -> int:
        process = psutil.Process()
        allowed = len(process.cpu_affinity() or [0]) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1
        return self.threads or min(allowed, psutil.cpu_count(logical=False) or allowed)

    def context_size(self, trained: int | None) -> int:
        if trained and self.ctx_size and self.ctx_size > trained:
            logger.warning("--ctx-size %d is more than the model's %d, which is used instead", self.ctx_size, trained)
        wanted = self.ctx_size or _DEFAULT_CONTEXT
        return min(wanted, trained or wanted)

    def check_memory(self, needed: float, form: str, advice: str, free_gpu_bytes: int | None = None) -> None:
        free = psutil.virtual_memory().available if free_gpu_bytes is None else free_gpu_bytes
        if needed > free:
            sizes = f"needs about {needed / 1e9:.1f} GB {form}, and {free / 1e9:.1f} GB is free"
            raise LoadError(f"{self.model} {sizes}. Try {advice}.")

    def cache_tokens(self, context_size: int, bytes_per_token: int, free_gpu_bytes: int | None = None) -> int:
        """Never less than one request with guidance needs."""
        if self.cache_megabytes is not None:
            budget = self.cache_megabytes << 20
        elif free_gpu_bytes is not None:
            budget = free_gpu_bytes // 2
        else:
            budget = min(psutil.virtual_memory().available // 4, _DEFAULT_CACHE_BYTES)
        return max(budget // max(bytes_per_token, 1), 2 * context_size)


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
