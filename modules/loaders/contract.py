"""What the engine asks of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from modules.loaders.batch import Batch, Feed
from modules.loaders.vision import Vision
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
    recommended: Mapping[str, Any] = field(default_factory=dict)  # its makers' settings
    path: Path | None = None
    adapter: str | None = None
    draft_model: str | None = None
    missing_draft_model: str | None = None  # a published one that would make it faster
    sees: bool = False
    gpu_bytes: Mapping[str, int] = field(default_factory=dict)  # that llama.cpp has taken, by its name for the GPU


class CacheSize(NamedTuple):
    blocks: int
    slots: int = 0
    checkpoints: int = 0
    window_blocks: int = 0  # Only a feed wider than `prefill_chunk` can take a paged loader beyond this number.


class Loader(ABC):
    """Returns logits, and never samples. The engine decides what its cache holds."""

    info: ModelInfo
    token_bytes: int  # of keys and values
    state_bytes = 0  # of a recurrent state or of sliding windows, for each sequence and each checkpoint
    default_cache_bytes: int  # the budget without --cache-size
    planned_cache: CacheSize | None = None  # if it has sized its cache itself, to fit a GPU's free memory
    can_rollback = True  # whether a sequence can be cut back to any length, not only to a saved state
    can_shift = False  # whether it has `save_kv` and `restore_kv`
    state_shape: tuple[int, int] | None = None  # layers and hidden size, if it takes a feed's `control` and `states`
    vision: Vision | None = None  # with one, it takes a feed's `images` and `features`
    is_asynchronous = False  # whether it computes elsewhere, and leaves the processor free meanwhile
    mixed_prefill_chunk = 64  # prompt tokens in a step that other replies are waiting for
    prefill_chunk = 256  # and in a step that nobody is waiting for

    @abstractmethod
    def allocate(self, size: CacheSize) -> None:
        """Starts an empty cache that will never hold more than this. It may take the memory only as needed."""

    @abstractmethod
    def forward(self, batch: Batch) -> Logits:
        """[len(batch.logit_rows), vocabulary]. The caller may change them, and is done with them before its next call.

        `MemoryError` means that the batch did not fit.
        """

    def forward_while(self, batch: Batch, meanwhile: Callable[[], object]) -> Logits:
        """The same. If it `is_asynchronous`, it calls `meanwhile` before it waits."""
        return self.forward(batch)

    def save_state(self, slot: int) -> object:
        """Only asked of a loader that cannot roll back: a copy of all in a slot that cannot simply be cut."""
        raise NotImplementedError

    def save_kv(self, source: Feed) -> Any:
        """A copy of the keys and values that those tokens have there."""
        raise NotImplementedError

    def restore_kv(self, saved: Any, target: Feed) -> None:
        """In the place of a forward pass over the same tokens. It rotates the keys by as far as they have moved."""
        raise NotImplementedError


class PagedLoader(Loader):
    """Holds only the memory behind the block numbers in a batch."""

    window = 0  # the longest sliding window, if those layers have blocks of their own, numbered apart from the others
    window_token_bytes = 0  # of those layers' keys and values, which `token_bytes` then leaves out

    @abstractmethod
    def copy_block(self, source: int, target: int) -> None: ...

    def copy_window_block(self, source: int, target: int) -> None:
        raise NotImplementedError

    def restore_state(self, slot: int, state: object) -> None:
        """The saved state stays as it is. A feed that starts at position 0 needs none."""
        raise NotImplementedError


class SlotLoader(Loader):
    """Keeps a cache of its own, with a numbered slot for each sequence."""

    max_slots = 256
    shares_prefixes = False  # whether a copy takes no memory of its own

    @abstractmethod
    def truncate(self, slot: int, length: int, state: object = None) -> int:
        """Returns that length, or 0 if a failure has cost the slot its cache.

        Unless it `can_rollback`, the length is 0 or comes with the state that was saved at it.
        """

    @abstractmethod
    def copy(self, source: int, target: int) -> None:
        """Into an empty slot."""

    @abstractmethod
    def release(self, slot: int) -> None:
        """Empties a slot, even one that was never fed."""
