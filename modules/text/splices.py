"""Edits to a text, and the three-way merge of concurrent edits."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import regex

from modules.text.alignment import align
from modules.text.matcher import common_length

# In scripts that are written without spaces, each character counts as a word. So does their punctuation.
_UNSPACED = (
    r"\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Yi}\p{Tibetan}\p{Line_Break=Complex_Context}"
    r"\u3001-\u303f\u30fb\u30fc\uff01-\uff9f"
)


class Unit(NamedTuple):
    """The granularity of a merge, which is words or lines."""

    pattern: regex.Pattern[str]
    separator: str  # This goes between two units that would otherwise join.
    grows: bool  # If true, a unit that extends another counts as that same unit, typed further.


WORDS = Unit(regex.compile(rf"([{_UNSPACED}]\p{{M}}*|[^\s{_UNSPACED}]+)"), " ", grows=True)
LINES = Unit(regex.compile(r"([^\n]+)"), "\n", grows=False)


class Splice(NamedTuple):
    start: int
    removed: int
    text: str

    @property
    def end(self) -> int:
        return self.start + self.removed

    def applied_to(self, text: str) -> str:
        return text[: self.start] + self.text + text[self.end :]


def difference(old: str, new: str) -> Splice:
    start = common_length(old, new)
    end = common_length(old[start:][::-1], new[start:][::-1])
    return Splice(start, len(old) - start - end, new[start : len(new) - end])


class _Words:
    """A text, cut into words and the gaps around them. Gap n lies before word n."""

    def __init__(self, text: str, unit: Unit) -> None:
        parts = unit.pattern.split(text)
        self.text, self.words, self.gaps = text, parts[1::2], parts[::2]
        self._offsets = [0, *accumulate(map(len, parts))]

    def span(self, start: int, end: int) -> str:
        """Returns the words from `start` up to `end`, without the gaps before and after."""
        return self.text[self._offsets[2 * start + 1] : self._offsets[2 * end]]

    def between(self, before: int, after: int) -> str:
        """Returns all the text between the words at these two indices."""
        return self.text[self._offsets[2 * before + 2] : self._offsets[2 * after + 1]]


class _Addition(NamedTuple):
    place: int  # The addition goes before the base's word at this index.
    gap_before: str
    text: str
    gap_after: str
    key: str  # The key holds only the words, each between two NULs.


class _Edited(_Words):
    def __init__(self, text: str, unit: Unit, base: _Words) -> None:
        super().__init__(text, unit)
        self._base_length = len(base.words)
        # This maps each surviving word of the base to its index here. The start and the end count as words.
        self.kept = {-1: -1, **dict(align(base.words, self.words)), len(base.words): len(self.words)}

    def follow(self, other: "_Edited") -> bool:
        """Aligns this text as a further edit of `other`, if it looks like one, and returns whether it does.

        Where words repeat, one change can be aligned in several ways. Two texts that both contain the change must align
        it the same way.
        """
        onward = {-1: -1, **dict(align(other.words, self.words)), len(other.words): len(self.words)}
        kept = {index: onward[place] for index, place in other.kept.items() if place in onward}
        holds_additions = len(onward) - len(kept) == len(other.words) + 2 - len(other.kept)
        # This text is nearer if it takes fewer edits to reach from `other` than from the base.
        is_nearer = len(other.words) - 2 * len(onward) < self._base_length - 2 * len(self.kept)
        # If the direct alignment keeps these same words and more, then `other` has deleted something since.
        has_fallen_behind = kept.keys() < self.kept.keys()
        if follows := len(kept) >= len(self.kept) or (holds_additions and is_nearer and not has_fallen_behind):
            self.kept = kept
        return follows

    def additions(self, before: int, after: int) -> list[_Addition]:
        """Returns what this text adds between two of the base's words."""
        found = []
        for previous, place in pairwise(index for index in range(before, after + 1) if index in self.kept):
            if (start := self.kept[previous] + 1) < (end := self.kept[place]):
                key = "\0".join(["", *self.words[start:end], ""])
                found.append(_Addition(place, self.gaps[start], self.span(start, end), self.gaps[end], key))
        return found


def merge(base: str, theirs: str, mine: str, unit: Unit = WORDS) -> str:
    """Merges two edits of `base`. No addition is lost, and one that both made in the same place appears once."""
    if base in (theirs, mine) or theirs == mine:
        return mine if base == theirs else theirs
    old = _Words(base, unit)
    their, my = _Edited(theirs, unit, old), _Edited(mine, unit, old)
    if not their.follow(my):
        my.follow(their)
    parts: list[str] = []
    for before, after in pairwise(index for index in their.kept if index in my.kept):
        original = old.between(before, after)
        other = their.between(their.kept[before], their.kept[after])
        own = my.between(my.kept[before], my.kept[after])
        if original in (other, own) or other == own:
            parts.append(own if original == other else other)
        else:
            parts.append(_merge_passage(old, their, my, before, after, unit))
        parts += old.words[after : after + 1]
    return "".join(parts)


def _merge_passage(old: _Words, their: _Edited, my: _Edited, before: int, after: int, unit: Unit) -> str:
    """Merges a passage that both sides changed, between two words that both kept."""
    first_gap = _merge_gap(old.gaps[before + 1], *(side.gaps[side.kept[before] + 1] for side in (their, my)))
    # If a side changed only the single gap here, `first_gap` already includes its change.
    sides = [side for side in (their, my) if after - before > 1 or side.kept[after] - side.kept[before] > 1]
    last_gap = _merge_gap(old.gaps[after], *(side.gaps[side.kept[after]] for side in sides))
    own = _not_among(my.additions(before, after), other := their.additions(before, after), unit)
    additions = sorted(_not_among(other, own, unit) + own, key=lambda addition: addition.place)
    is_start, is_end = before < 0, after == len(old.words)

    def gap(left: str, right: str, *proposed: str) -> str:
        """Returns the widest of the gaps, or a separator if two words would otherwise join."""
        return _widest(*proposed) or unit.separator * bool(unit.pattern.fullmatch(left[-1] + right[0]))

    if not additions:
        if is_start or is_end:
            return first_gap if is_start else last_gap
        return gap(old.words[before], old.words[after], first_gap, last_gap)
    first, last = additions[0], additions[-1]
    parts = [first_gap if is_start or first_gap else gap(old.words[before], first.text, first.gap_before), first.text]
    for left, right in pairwise(additions):
        parts += [gap(left.text, right.text, left.gap_after, right.gap_before), right.text]
    return "".join(parts) + (last_gap if is_end or last_gap else gap(last.text, old.words[after], last.gap_after))


def _not_among(additions: list[_Addition], others: list[_Addition], unit: Unit) -> list[_Addition]:
    """Drops the additions that `others` contains. A client resends an edit whose response was lost."""
    known = "".join(other.key for other in others)
    begun = {other.place: other.key for other in others} if unit.grows else {}
    return [
        each for each in additions if each.key not in known and not begun.get(each.place, "").startswith(each.key[:-1])
    ]


def _merge_gap(original: str, *edited: str) -> str:
    return _widest(*[gap for gap in edited if gap != original] or [original])


def _widest(*gaps: str) -> str:
    return max(gaps, key=lambda gap: (gap.count("\n"), len(gap)))


def word_differences(old: str, new: str) -> list[tuple[str, str]]:
    """Returns a word diff as pieces that are `kept`, `removed` or `added`. Kept words have the new text's spacing."""
    before, after = _Words(old, WORDS), _Words(new, WORDS)
    matches = {(-1, -1), *align(before.words, after.words), end := (len(before.words), len(after.words))}
    # A single match between two changes is dropped, because it would only fragment the diff.
    kept = sorted((i, j) for i, j in matches if {(i - 1, j - 1), (i + 1, j + 1)} & matches or (i, j) == end)

    def spaced(text: _Words, start: int, stop: int) -> str:
        return text.span(start, stop) + text.gaps[stop] if start < stop else ""

    pieces, old_at, new_at, kept_from = [("kept", after.gaps[0])], 0, 0, 0
    for i, j in kept:
        if i > old_at or j > new_at or (i, j) == end:
            pieces.append(("kept", spaced(after, kept_from, new_at)))
            pieces += [("removed", spaced(before, old_at, i)), ("added", spaced(after, new_at, j))]
            kept_from = j
        old_at, new_at = i + 1, j + 1
    return [piece for piece in pieces if piece[1]]
