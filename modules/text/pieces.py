"""A piece table: a text as a list of ranges of the texts that it was put together from."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from modules.text.splices import Splice

BEFORE = -1  # This source number stands for the text before the changes.
_END = 1 << 62  # This offset stands for the end of that text, however long it is.


class Piece(NamedTuple):
    source: int
    start: int
    end: int


def replay(changes: Sequence[tuple[int, Splice]]) -> list[Piece]:
    """Returns the pieces of the text after the changes.

    Each change is paired with its source number. The two halves are replayed separately and then composed, because
    replaying one by one takes quadratic time.
    """
    if len(changes) > 1:
        middle = len(changes) // 2
        return compose(replay(changes[:middle]), replay(changes[middle:]))
    if not changes:
        return [Piece(BEFORE, 0, _END)]
    [(source, splice)] = changes
    pieces = (Piece(BEFORE, 0, splice.start), Piece(source, 0, len(splice.text)), Piece(BEFORE, splice.end, _END))
    return [piece for piece in pieces if piece.start < piece.end]


def compose(earlier: Sequence[Piece], later: Sequence[Piece]) -> list[Piece]:
    """Replaces each range of `BEFORE` in `later` with the pieces of `earlier` that it covers."""
    ends, pieces = list(accumulate(end - start for _, start, end in earlier)), []
    for piece in later:
        if piece.source != BEFORE:
            pieces.append(piece)
            continue
        first, last = bisect_right(ends, piece.start), bisect_left(ends, piece.end)
        if covered := list(earlier[first : last + 1]):
            source, _, end = covered[0]
            covered[0] = Piece(source, end - (ends[first] - piece.start), end)
            if last < len(ends):
                source, start, end = covered[-1]
                covered[-1] = Piece(source, start, end - (ends[last] - piece.end))
            pieces += covered
    return pieces
