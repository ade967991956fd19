"""The keys and values behind the pool's block numbers, as torch tensors."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch

from modules.loaders.batch import BLOCK_SIZE, blocks_for


class Pages(NamedTuple):
    """Where a sequence's positions lie. It is worked out once a step, for all layers."""

    length: int
    first_block: int | None  # This is set if the blocks are consecutive, and so can be read without a copy.
    blocks: torch.Tensor | None

    @classmethod
    def of(cls, blocks: Sequence[int], length: int) -> "Pages":
        used = list(blocks[: blocks_for(length)])
        if used == list(range(used[0], used[0] + len(used))):
            return cls(length, used[0], None)
        return cls(length, None, torch.tensor(used))


class PagedKv:
    """Each layer has keys and values of [heads, positions, size], which grow with the highest block in use."""

    def __init__(self, max_blocks: int = sys.maxsize) -> None:
        self._max_blocks, self._blocks = max_blocks, 0
        self._layers: dict[int, list[torch.Tensor]] = {}

    def reach(self, block: int) -> None:
        """Makes room for the blocks up to this one."""
        if block < self._blocks:
            return
        blocks = max(min(2 * block, self._max_blocks), block + 1)
        for stored in self._layers.values():
            for index, old in enumerate(stored):
                grown, kept = self._empty(old, blocks), self._blocks * BLOCK_SIZE
                grown[:, :kept] = old[:, :kept]
                stored[index] = grown
        self._blocks = blocks

    def write(self, layer: int, slots: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
        """`key` and `value` are [heads, tokens, size], and `slots` has a place for each token."""
        for stored, new in zip(self.stored_like(layer, key, value), (key, value), strict=True):
            stored.index_copy_(1, slots.to(new.device), new)

    def stored_like(self, layer: int, key: torch.Tensor, value: torch.Tensor) -> list[torch.Tensor]:
        """A layer's first key and value decide its shapes, type and device."""
        if layer not in self._layers:
            self._layers[layer] = [self._empty(new, self._blocks) for new in (key, value)]
        return self._layers[layer]

    def stored(self, layer: int) -> list[torch.Tensor]:
        return self._layers[layer]

    def read(self, layer: int, pages: Pages, first: int = 0) -> list[torch.Tensor]:
        """A sequence's keys and values from position `first` on."""
        if pages.first_block is not None:
            origin = pages.first_block * BLOCK_SIZE
            return [stored[:, origin + first : origin + pages.length] for stored in self._layers[layer]]
        assert pages.blocks is not None
        skipped, offset = divmod(first, BLOCK_SIZE)
        blocks = pages.blocks[skipped:].to(self._layers[layer][0].device)
        return [
            stored.unflatten(1, (-1, BLOCK_SIZE))
            .index_select(1, blocks)
            .flatten(1, 2)[:, offset : offset + pages.length - first]
            for stored in self._layers[layer]
        ]

    def gather(self, slots: torch.Tensor) -> dict[int, list[torch.Tensor]]:
        """Returns copies of each layer's keys and values in these slots."""
        return {layer: [each[:, slots.to(each.device)] for each in stored] for layer, stored in self._layers.items()}

    def copy_block(self, source: int, target: int) -> None:
        self.reach(target)
        old, new = (slice(block * BLOCK_SIZE, (block + 1) * BLOCK_SIZE) for block in (source, target))
        for stored in self._layers.values():
            for tensor in stored:
                tensor[:, new] = tensor[:, old]

    @staticmethod
    def _empty(like: torch.Tensor, blocks: int) -> torch.Tensor:
        return like.new_empty(like.shape[0], blocks * BLOCK_SIZE, like.shape[2])
