"""A run of tokens that a model computes."""

from dataclasses import dataclass
from typing import NamedTuple

from modules.text.matcher import common_length


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    source: tuple[int, ...] = ()  # the encoder's input
    num_computed: int = 0  # how many of the tokens the cache holds

    def common_prefix(self, other: "Sequence", limit: int) -> int:
        return common_length(self.tokens, other.tokens, limit) if self.source == other.source else 0


class Chunk(NamedTuple):
    """What a sequence computes in one step."""

    sequence: Sequence
    tokens: list[int]
    rows: int  # logits are wanted for this many of the last tokens
