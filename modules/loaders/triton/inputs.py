"""All that a step reads, in one array, so that it reaches the device in one copy."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from modules.loaders.batch import BLOCK_SIZE, Feed

_ALIGNMENT = 4  # Each view starts at a multiple of this, since Triton compiles again for another alignment.


class Inputs(NamedTuple):
    """Views of that array, on the host or on a device."""

    tokens: Any
    positions: Any
    slots: Any  # -1 for padding
    starts: Any  # each feed's first token, then the end of the last
    tables: Any


class Shape(NamedTuple):
    """The sizes that the step's kernel launches depend on. A batch may be smaller in each of them."""

    tokens: int
    feeds: int
    longest_feed: int
    table_width: int

    @classmethod
    def of(cls, feeds: Sequence[Feed]) -> "Shape":
        counts = [len(feed.tokens) for feed in feeds]
        return cls(sum(counts), len(feeds), max(counts), max(len(feed.blocks) for feed in feeds))

    def holds(self, other: "Shape") -> bool:
        return all(own >= needed for own, needed in zip(self, other, strict=True))

    def views(self, array: Any) -> Inputs:
        return Inputs(*(array[start:end] for start, end in pairwise(self._offsets())))

    def placed(self, feeds: Sequence[Feed]) -> NDArray[np.int32]:
        """Returns the input array with everything but the tokens, which the caller writes at its start."""
        array = np.zeros(self._offsets()[-1], np.int32)
        inputs, row = self.views(array), 0
        for index, feed in enumerate(feeds):
            table = inputs.tables[index * self.table_width :][: len(feed.blocks)]
            table[:], positions = feed.blocks, np.arange(feed.start, feed.end)
            rows = slice(row, row + len(positions))
            inputs.positions[rows], inputs.starts[index] = positions, row
            inputs.slots[rows] = table[positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
            row = rows.stop
        inputs.slots[row:], inputs.starts[len(feeds) :] = -1, row
        return array

    def _offsets(self) -> list[int]:
        sizes = (self.tokens, self.tokens, self.tokens, self.feeds + 1, self.feeds * self.table_width)
        return [0, *accumulate(size + -size % _ALIGNMENT for size in sizes)]
