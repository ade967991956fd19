"""A run of tokens that a model computes."""

import sys
from dataclasses import dataclass
from typing import NamedTuple

from modules.text.matcher import common_length

EXACT = sys.maxsize


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    source: tuple[int, ...] = ()  # the encoder's input
    num_computed: int = 0  # how many of the tokens the cache holds
    may_shift: bool = False  # whether it takes keys and values that were computed at another place
    exact_length: int = EXACT  # from here on its cache was moved, or computed after a move

    def common_prefix(self, other: "Sequence", limit: int) -> int:
        """As far as this one may take it from the other."""
        limit = limit if self.may_shift else min(limit, other.exact_length)
        return common_length(self.tokens, other.tokens, limit) if self.source == other.source else 0


class Chunk(NamedTuple):
    """What a sequence computes in one step."""

    sequence: Sequence
    tokens: list[int]
    rows: int  # logits are wanted for this many of the last tokens
