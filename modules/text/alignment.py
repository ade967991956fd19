"""Finds the words that two texts have in common, in roughly linear time.

difflib does not serve here. It takes quadratic time on a text with few different words, such as a Japanese one, and its
shortcut for frequent words makes it miss whole passages.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence

from modules.text.matcher import common_length

Match = tuple[int, int]  # The pair is a word's index in the old text and in the new.

_ANCHOR_WORDS = 4


def align(old: list[str], new: list[str]) -> list[Match]:
    """Returns the matching words in order. It may miss some if the texts differ in very many places."""
    if (matches := _fewest_edits(old, new)) is not None:
        return matches
    matches, old_at, new_at = [], 0, 0
    for old_end, new_end in [*_anchors(old, new), (len(old), len(new))]:
        between = _fewest_edits(old[old_at:old_end], new[new_at:new_end]) or []
        matches += [*((old_at + i, new_at + j) for i, j in between), (old_end, new_end)]
        old_at, new_at = old_end + 1, new_end + 1
    return matches[:-1]


def _fewest_edits(old: list[str], new: list[str]) -> list[Match] | None:
    """Returns the matches of a shortest edit script, or None if finding one would take too long."""
    if not old or not new:
        return []
    start = common_length(old, new)
    end = common_length(old[start:][::-1], new[start:][::-1])
    if (middle := _myers(old[start : len(old) - end], new[start : len(new) - end])) is None:
        return None
    return [
        *((i, i) for i in range(start)),
        *((start + i, start + j) for i, j in middle),
        *((len(old) - i, len(new) - i) for i in range(end, 0, -1)),
    ]


def _myers(old: Sequence[str], new: Sequence[str]) -> list[Match] | None:
    """Runs Myers' greedy diff. Round d finds how far d edits reach on each diagonal (old index minus new index)."""
    if not old or not new:
        return []
    size = len(old) + len(new)
    steps_left = min(40 * size, 100_000 + 4 * size)
    # Each round maps a diagonal to the start and end of its last run of matches, and to the previous diagonal.
    rounds = [{1: (0, 0, 1)}]
    while steps_left > 0:
        edits, last = len(rounds) - 1, rounds[-1]
        rounds.append(reached := {})
        for diagonal in range(-edits, edits + 1, 2):
            inserts = diagonal == -edits or (diagonal != edits and last[diagonal - 1][1] < last[diagonal + 1][1])
            start = end = last[diagonal + 1][1] if inserts else last[diagonal - 1][1] + 1
            while end < len(old) and end - diagonal < len(new) and old[end] == new[end - diagonal]:
                end += 1
            reached[diagonal] = start, end, diagonal + 1 if inserts else diagonal - 1
            steps_left -= 1 + end - start
            if end >= len(old) and end - diagonal >= len(new):
                return _walk_back(rounds, diagonal)
    return None


def _walk_back(rounds: list[dict[int, tuple[int, int, int]]], diagonal: int) -> list[Match]:
    matches: list[Match] = []
    for reached in reversed(rounds):
        start, end, before = reached[diagonal]
        matches += [(i, i - diagonal) for i in reversed(range(start, end))]
        diagonal = before
    return matches[::-1]


def _anchors(old: list[str], new: list[str]) -> list[Match]:
    """Returns the most phrases that occur once in each text and in the same order in both, as patience diff does."""
    in_old, in_new = _unique_phrases(old), _unique_phrases(new)
    ends: list[int] = []  # For each chain length, this holds the earliest index in the new text at which a chain ends.
    chained = []
    for phrase, i in in_old.items():
        if (j := in_new.get(phrase)) is not None:
            length = bisect_left(ends, j)
            ends[length : length + 1] = [j]
            chained.append((length, i, j))
    anchors: list[Match] = []
    for length, i, j in reversed(chained):
        if length == len(ends) - len(anchors) - 1:
            anchors.append((i, j))
    return anchors[::-1]


def _unique_phrases(words: list[str]) -> dict[tuple[str, ...], int]:
    phrases = list(zip(*(words[skipped:] for skipped in range(_ANCHOR_WORDS)), strict=False))
    counts = Counter(phrases)
    return {phrase: index for index, phrase in enumerate(phrases) if counts[phrase] == 1}
