"""Divides one budget of memory between the caches of a model and of its draft model."""

import math
from collections.abc import Sequence
from fractions import Fraction

from modules.engine.cache.base import KvCache
from modules.engine.cache.checkpoints import MAX_CHECKPOINTS
from modules.engine.cache.paged import PagedCache
from modules.engine.cache.slots import SlotCache
from modules.loaders.batch import BLOCK_SIZE, blocks_for
from modules.loaders.contract import CacheSize, Loader, PagedLoader, SlotLoader

_MIN_CONTEXTS = 2  # what one request with guidance needs
_MAX_IDLE_SLOTS = 64


def allocate_caches(loaders: Sequence[Loader], parallel: int = 8, megabytes: int | None = None) -> list[KvCache]:
    """The first loader is the model's. Each gets room for the same number of its contexts."""
    info = loaders[0].info
    context_blocks = blocks_for(info.context_size) * (2 if info.decoder_start else 1)
    context_bytes = [
        max(context_blocks * BLOCK_SIZE * loader.token_bytes + _checkpoints(loader) * loader.state_bytes, 1)
        for loader in loaders
    ]
    budget = loaders[0].default_cache_bytes if megabytes is None else megabytes << 20
    budget -= sum(_slots(loader, parallel) * loader.state_bytes for loader in loaders)
    caches = []
    for loader, own_bytes in zip(loaders, context_bytes, strict=True):
        contexts = Fraction(budget, sum(context_bytes))
        if megabytes is None:  # a loader that claims its whole cache at once has a small default of its own
            contexts = min(contexts, Fraction(loader.default_cache_bytes, own_bytes))
        contexts = max(contexts, Fraction(_MIN_CONTEXTS))
        checkpoints = math.floor(contexts * _checkpoints(loader))
        size = CacheSize(math.floor(contexts * context_blocks), _slots(loader, parallel), checkpoints)
        if loader.planned_cache:
            size = loader.planned_cache._replace(checkpoints=checkpoints)
        loader.allocate(size)
        caches.append(_cache_for(loader, size))
    return caches


def _checkpoints(loader: Loader) -> int:
    """For each context."""
    return 0 if loader.can_rollback else MAX_CHECKPOINTS


def _slots(loader: Loader, parallel: int) -> int:
    """Two for each reply, in case of guidance, and some for remembered prompts."""
    if not isinstance(loader, SlotLoader):
        return 0
    return min(2 * parallel + (_MAX_IDLE_SLOTS if loader.can_rollback else 2), loader.max_slots)


def _cache_for(loader: Loader, size: CacheSize) -> KvCache:
    if isinstance(loader, PagedLoader):
        return PagedCache(loader, size.blocks)
    assert isinstance(loader, SlotLoader)
    return SlotCache(loader, size)
