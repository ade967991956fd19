"""Finds a prompt's text at other places in the cache, for `context_shift`."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from modules.engine.cache.windows import GONE, resumable_length
from modules.loaders.batch import BLOCK_SIZE, Feed, blocks_for
from modules.text.matcher import common_length

_SHORTEST = 32  # A match of fewer tokens may be chance, and is quick to recompute.


class Move(NamedTuple):
    source: Feed  # the tokens, and their place in the donor's cache
    target: int  # their first position in the new prompt
    window_start: int = 0  # From this position of the target on, the sliding-window layers are moved too.


def best_moves(tokens: Sequence[int], start: int, donors: Iterable[Feed], window: int) -> list[Move]:
    """The moves from the donor that can give the most of the tokens after `start`."""
    wanted = array("i", tokens).tobytes()
    found = (_moves(wanted, start, donor) for donor in donors)
    if window:
        found = (list(_with_windows(moves, window)) for moves in found)
    return max(found, key=lambda moves: sum(len(move.source.tokens) for move in moves), default=[])


def _with_windows(moves: list[Move], window: int) -> Iterator[Move]:
    """Shortens each move until its donor still has the window that the token after the move will read."""
    for source, target, _ in moves:
        end = resumable_length(source.window_blocks, window, source.end, source.start)
        if end - source.start >= _SHORTEST:
            gone = [index for index in range(blocks_for(end)) if source.window_blocks[index] == GONE]
            unmoved = max((max(gone, default=-1) + 1) * BLOCK_SIZE - source.start, 0)
            yield Move(source._replace(tokens=source.tokens[: end - source.start]), target, target + unmoved)


def _moves(wanted: bytes, start: int, donor: Feed) -> list[Move]:
    """Finds the runs of `wanted` that the donor has.

    They keep their order, so each still follows the text that it attended to.
    """
    stored = array("i", donor.tokens)
    held, size, moves = stored.tobytes(), stored.itemsize, []
    searched, target, last_match = min(common_length(wanted, held) // size, start), start, start
    while (target + _SHORTEST) * size <= len(wanted):
        source, odd = divmod(held.find(wanted[target * size : (target + _SHORTEST) * size], searched * size), size)
        if odd:  # The bytes were not found, or the match does not begin at a token boundary.
            target += max(_SHORTEST, (target - last_match) // 8)  # The stride grows, to skip new text quickly.
            continue
        before = common_length(wanted[last_match * size : target * size][::-1], held[: source * size][::-1]) // size
        before = min(before, source - searched)
        length = before + common_length(wanted[target * size :], held[source * size :]) // size
        source, target = source - before, target - before
        moves.append(Move(donor._replace(tokens=donor.tokens[source : source + length], start=source), target))
        searched, target, last_match = source + length, target + length, target + length
    return moves
