"""Repetition, presence and frequency penalties, from token counts that are updated incrementally."""

from dataclasses import dataclass

import numpy as np

from modules.native.compiler import kernel
from modules.sampling.candidates import SamplerCandidates
from modules.sampling.kernels import Floats, Ids, clamp, index_of
from modules.sampling.processor import LogitsProcessor, SamplerContext

_TOKEN, _COUNT = 0, 1


@kernel
def _slide(tokens: Ids, old: tuple[int, int], new: tuple[int, int], slots: Ids, table: Ids, size: int) -> int:
    """Moves the counted window from `old` to `new`, and returns the new number of rows in `table`.

    `table` has a row for each distinct token. `slots` maps a token to its row plus 1, or to 0 if it has none.
    """
    for token in tokens[old[1] : new[1]]:
        if slots[token] == 0:
            table[size, _TOKEN], table[size, _COUNT] = token, 0
            size += 1
            slots[token] = size
        table[slots[token] - 1, _COUNT] += 1
    for token in tokens[old[0] : new[0]]:
        row = slots[token] - 1
        table[row, _COUNT] -= 1
        if table[row, _COUNT] == 0:
            size -= 1
            table[row, _TOKEN], table[row, _COUNT] = table[size, _TOKEN], table[size, _COUNT]
            slots[table[row, _TOKEN]] = row + 1
            slots[token] = 0
    return size


@kernel
def _apply_penalties(ids: Ids, logits: Floats, table: Ids, size: int, divisor: float, once: float, each: float) -> None:
    for row in range(size):
        place = index_of(ids, table[row, _TOKEN])
        if place >= 0 and logits[place] > -np.inf:
            logit = logits[place]
            scaled = logit / divisor if logit > 0 else logit * divisor
            logits[place] = clamp(scaled - once - each * table[row, _COUNT])


class TokenCounts(LogitsProcessor):
    """Counts the tokens from position `first` on, within the last `window` tokens. A window of 0 is unlimited."""

    def __init__(self, context: SamplerContext, window: int, first: int = 0) -> None:
        self._context, self._window, self._first = context, window, first
        self.table: Ids = np.empty((len(context.token_bytes), 2), np.int32)
        self.rewind(0)

    def accept(self, token: int) -> None:
        self._update()

    def rewind(self, reply_length: int) -> None:
        self._slots: Ids = np.zeros(len(self.table), np.int32)
        self.size = 0
        self._span = (self._start(), self._start())
        self._update()

    def _start(self) -> int:
        return max(self._first, self._context.length - self._window) if self._window > 0 else self._first

    def _update(self) -> None:
        span = (self._start(), self._context.length)
        self.size = _slide(self._context.buffer, self._span, span, self._slots, self.table, self.size)
        self._span = span


@dataclass
class Penalty(LogitsProcessor):
    counts: TokenCounts
    divisor: float = 1.0
    once: float = 0.0
    each: float = 0.0

    def apply(self, candidates: SamplerCandidates) -> None:
        counts = self.counts
        _apply_penalties(
            candidates.ids, candidates.logits, counts.table, counts.size, self.divisor, self.once, self.each
        )
        candidates.invalidate()
