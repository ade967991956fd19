"""Finds a prompt's text at other places in the cache, for `context_shift`."""

from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from modules.loaders.batch import Feed
from modules.text.matcher import common_length

_SHORTEST = 32  # tokens. A shorter match may be chance, and is quickly read.


class Move(NamedTuple):
    source: Feed  # the tokens, and where they are
    target: int  # where they belong


def best_moves(tokens: Sequence[int], start: int, donors: Iterable[Feed]) -> list[Move]:
    """From the donor that has the most of the tokens after `start`."""
    wanted = array("i", tokens).tobytes()
    found = (_moves(wanted, start, donor) for donor in donors)
    return max(found, key=lambda moves: sum(len(move.source.tokens) for move in moves), default=[])


def _moves(wanted: bytes, start: int, donor: Feed) -> list[Move]:
    """The pieces keep their order, so each has at least the one before it as its past."""
    stored = array("i", donor.tokens)
    held, size, moves = stored.tobytes(), stored.itemsize, []
    searched, target, last_match = min(common_length(wanted, held) // size, start), start, start
    while (target + _SHORTEST) * size <= len(wanted):
        source, odd = divmod(held.find(wanted[target * size : (target + _SHORTEST) * size], searched * size), size)
        if odd:  # it is not there, or only by chance between two tokens
            target += max(_SHORTEST, (target - last_match) // 8)  # so a long new text is soon given up
            continue
        before = common_length(wanted[last_match * size : target * size][::-1], held[: source * size][::-1]) // size
        before = min(before, source - searched)
        length = before + common_length(wanted[target * size :], held[source * size :]) // size
        source, target = source - before, target - before
        moves.append(Move(donor._replace(tokens=donor.tokens[source : source + length], start=source), target))
        searched, target, last_match = source + length, target + length, target + length
    return moves
