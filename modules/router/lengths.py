"""Finds out that a text is far too long without tokenising all of it, which takes a hundred times its memory."""

from collections.abc import Callable
from typing import NamedTuple

from modules.errors import BadRequest

HUGE = 1 << 17  # characters. A shorter text is simply tokenised.
_SLICE = 1 << 14
_MARGIN = 2  # times the limit, so that neither the slices' edges nor a stepped cut matter


class Overflow(NamedTuple):
    tail: int  # from this character on, the text alone has more than the limit
    tokens_before: int  # an estimate, like the next
    tokens: int


def overflow(text: str, limit: int, encode: Callable[[str], list[int]]) -> Overflow | None:
    """Counts from the end, in slices that stay where they are while a text grows."""
    tokens = 0
    for start in reversed(range(_SLICE, len(text), _SLICE)) if len(text) > max(HUGE, limit) else ():
        if (tokens := tokens + len(encode(text[start : start + _SLICE]))) > _MARGIN * limit + _SLICE // 64:
            before = tokens * start // (len(text) - start)
            return Overflow(start, before, before + tokens)
    return None


def too_long(field: str, length: int | str, limit: int) -> BadRequest:
    problem = f"{length} tokens leave no room for a reply in a context of {limit}; shorten it or set truncation_length"
    return BadRequest(field, problem, "context_length_exceeded")
