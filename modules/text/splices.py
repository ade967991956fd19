"""Changes to a text, and the joining of two people's changes to it."""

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
    """What a text is merged by."""

    pattern: regex.Pattern[str]
    separator: str  # keeps two of them apart
    grows: bool  # whether one that begins with another is taken for that other one, typed further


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
        """These words, without the gaps before and after."""
        return self.text[self._offsets[2 * start + 1] : self._offsets[2 * end]]

    def between(self, before: int, after: int) -> str:
        """All that lies between two words."""
        return self.text[self._offsets[2 * before + 2] : self._offsets[2 * after + 1]]


class _Addition(NamedTuple):
    place: int  # the index of the base's word that it stands before
    gap_before: str
    text: str
    gap_after: str
    key: str  # its words alone, each between two NULs


class _Edited(_Words):
    def __init__(self, text: str, unit: Unit, base: _Words) -> None:
        super().__init__(text, unit)
        self._base_length = len(base.words)
        # Where each of the base's words is in this text, if it is kept. The start and the end count as words.
        self.kept = {-1: -1, **dict(align(base.words, self.words)), len(base.words): len(self.words)}

    def follow(self, other: "_Edited") -> bool:
        """Reads this text as a further edit of the other one, if it looks like one. Returns whether it does.

        Where words repeat, one change can be read in several ways. Two texts that both hold it must read it alike.
        """
        onward = {-1: -1, **dict(align(other.words, self.words)), len(other.words): len(self.words)}
        kept = {index: onward[place] for index, place in other.kept.items() if place in onward}
        holds_additions = len(onward) - len(kept) == len(other.words) + 2 - len(other.kept)
        is_nearer = len(other.words) - 2 * len(onward) < self._base_length - 2 * len(self.kept)  # than to the base
        # If the direct reading keeps these same words and more, then the other text has deleted something since.
        has_fallen_behind = kept.keys() < self.kept.keys()
        if follows := len(kept) >= len(self.kept) or (holds_additions and is_nearer and not has_fallen_behind):
            self.kept = kept
        return follows

    def additions(self, before: int, after: int) -> list[_Addition]:
        """What it adds between two of the base's words."""
        found = []
        for previous, place in pairwise(index for index in range(before, after + 1) if index in self.kept):
            if (start := self.kept[previous] + 1) < (end := self.kept[place]):
                key = "\0".join(["", *self.words[start:end], ""])
                found.append(_Addition(place, self.gaps[start], self.span(start, end), self.gaps[end], key))
        return found


def merge(base: str, theirs: str, mine: str, unit: Unit = WORDS) -> str:
    """Nothing that either has added is lost, and what both have added in one place stands once."""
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
    """The text between two words that both have kept, where both have changed it."""
    first_gap = _merge_gap(old.gaps[before + 1], *(side.gaps[side.kept[before] + 1] for side in (their, my)))
    # A side that has only changed the one gap here has had its say in the first gap.
    sides = [side for side in (their, my) if after - before > 1 or side.kept[after] - side.kept[before] > 1]
    last_gap = _merge_gap(old.gaps[after], *(side.gaps[side.kept[after]] for side in sides))
    own = _not_among(my.additions(before, after), other := their.additions(before, after), unit)
    additions = sorted(_not_among(other, own, unit) + own, key=lambda addition: addition.place)
    is_start, is_end = before < 0, after == len(old.words)

    def gap(left: str, right: str, *wishes: str) -> str:
        """A separator is only put where two words would else become one."""
        return _widest(*wishes) or unit.separator * bool(unit.pattern.fullmatch(left[-1] + right[0]))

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
    """An edit whose answer was lost is sent again, and then meets itself."""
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
    """Both texts in one, as pieces that are `kept`, `removed` or `added`. Kept words have the new text's spacing."""
    before, after = _Words(old, WORDS), _Words(new, WORDS)
    matches = {(-1, -1), *align(before.words, after.words), end := (len(before.words), len(after.words))}
    # One word between two changes would only break them up.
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
