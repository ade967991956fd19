"""A run of tokens that a model computes."""

import sys
from collections import abc
from dataclasses import dataclass
from typing import NamedTuple

from modules.loaders.batch import ControlVector, Feed, States
from modules.text.matcher import common_length

EXACT = sys.maxsize


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    source: tuple[int, ...] = ()  # the encoder's input
    num_computed: int = 0  # how many of the tokens the cache holds
    may_shift: bool = False  # whether it takes keys and values that were computed at another place
    exact_length: int = EXACT  # from here on its cache was moved, or computed after a move
    control: ControlVector | None = None

    @property
    def unsteered_length(self) -> int:
        return self.control.start if self.control else sys.maxsize

    def cache_keys(self, start: int, end: int) -> list[int]:
        """Its tokens. The first steered one carries the vector's digest, which parts the chain of hashes there."""
        keys = self.tokens[start:end]
        if self.control and 0 <= (at := self.control.start - start) < len(keys):
            keys[at] = ~(keys[at] ^ int.from_bytes(self.control.digest[:8]) >> 1)
        return keys

    def common_prefix(self, other: "Sequence", limit: int) -> int:
        """As far as this one may take it from the other."""
        limit = limit if self.may_shift else min(limit, other.exact_length)
        if self.control != other.control:
            limit = min(limit, self.unsteered_length, other.unsteered_length)
        return common_length(self.tokens, other.tokens, limit) if self.source == other.source else 0


class Chunk(NamedTuple):
    """What a sequence computes in one step."""

    sequence: Sequence
    tokens: list[int]
    rows: int  # logits are wanted for this many of the last tokens
    states: States | None = None  # gets theirs too

    def feed(self, blocks: abc.Sequence[int], slot: int, source_blocks: abc.Sequence[int]) -> Feed:
        own, tokens, rows, states = self
        return Feed(tokens, own.num_computed, rows, blocks, slot, own.source, source_blocks, own.control, states)
