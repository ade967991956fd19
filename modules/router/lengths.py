"""Detects a text that is far too long without tokenising all of it, which would take 100 times its size in memory."""

from collections.abc import Callable
from typing import NamedTuple

from modules.errors import BadRequest

HUGE = 1 << 17  # A text with fewer characters than this is simply tokenised.
_SLICE = 1 << 14
# A text overflows at this multiple of the limit, which leaves slack for slice edges and stepped truncation.
_MARGIN = 2


class Overflow(NamedTuple):
    tail: int  # From this character on, the text alone exceeds the limit.
    tokens_before: int  # Both token counts are estimates.
    tokens: int


def overflow(text: str, limit: int, encode: Callable[[str], list[int]]) -> Overflow | None:
    """Counts tokens from the end until the limit is far exceeded. The slices keep their offsets as a text grows."""
    tokens = 0
    for start in reversed(range(_SLICE, len(text), _SLICE)) if len(text) > max(HUGE, limit) else ():
        if (tokens := tokens + len(encode(text[start : start + _SLICE]))) > _MARGIN * limit + _SLICE // 64:
            before = tokens * start // (len(text) - start)
            return Overflow(start, before, before + tokens)
    return None


def too_long(field: str, length: int | str, limit: int) -> BadRequest:
    problem = f"{length} tokens leave no room for a reply in a context of {limit}; shorten it or set truncation_length"
    return BadRequest(field, problem, "context_length_exceeded")
