"""Finds many byte strings at once in a stream: stop strings, banned phrases and DRY's breakers."""

from __future__ import annotations

import sys
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter


@dataclass(slots=True, eq=False, repr=False)
class State:
    """An automaton state: the longest suffix of the text so far that is a prefix of some pattern."""

    depth: int  # This is the suffix's length, so this many bytes may still become part of a match.
    matched: int  # This is the length of the longest pattern that ends here, or 0.
    longer: range  # These are the indices of the sorted patterns that extend the suffix.
    fallback: State | None
    moves: dict[int, State] = field(default_factory=dict)


class Matcher:
    """An Aho-Corasick automaton that is built lazily, so unused patterns cost only a sort."""

    def __init__(self, patterns: Iterable[bytes]) -> None:
        self._patterns = sorted(set(patterns) - {b""})
        self.start = State(0, 0, range(len(self._patterns)), None)

    def feed(self, state: State, data: bytes) -> tuple[State, int | None]:
        """Returns the new state, and where the earliest-starting match completed by `data` begins.

        That offset counts from the start of `data`, so it is negative if the match began before.
        """
        begin = None
        for end, byte in enumerate(data, 1):
            state = state.moves.get(byte) or self._add_move(state, byte)
            if state.matched and (begin is None or end - state.matched < begin):
                begin = end - state.matched
        return state, begin

    def _add_move(self, state: State, byte: int) -> State:
        unresolved = []
        current: State | None = state
        while current is not None and byte not in current.moves:
            unresolved.append(current)
            current = current.fallback
        target = self.start if current is None else current.moves[byte]
        for parent in reversed(unresolved):
            target = parent.moves[byte] = self._child(parent, byte, target) or target
        return target

    def _child(self, parent: State, byte: int, fallback: State) -> State | None:
        next_byte = itemgetter(parent.depth)
        low = bisect_left(self._patterns, byte, parent.longer.start, parent.longer.stop, key=next_byte)
        high = bisect_right(self._patterns, byte, low, parent.longer.stop, key=next_byte)
        if low == high:
            return None
        depth = parent.depth + 1
        complete = len(self._patterns[low]) == depth
        return State(depth, depth if complete else fallback.matched, range(low + complete, high), fallback)


def common_length(left: Sequence[object], right: Sequence[object], limit: int = sys.maxsize) -> int:
    """Returns the length of the common prefix of two sequences. It bisects, so that the comparisons run in C."""
    low, high = 0, min(len(left), len(right), limit)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if left[low:middle] == right[low:middle] else (low, middle - 1)
    return low
