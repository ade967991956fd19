"""Changes to a text, and the joining of two people's changes to it."""

from typing import NamedTuple

from modules.text.matcher import common_length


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


def merge(base: str, theirs: str, mine: str) -> str:
    """Nothing that either has added is lost, and what both have added stands once."""
    if base in (theirs, mine):
        return mine if base == theirs else theirs
    other, own = difference(base, theirs), difference(base, mine)
    first, second = sorted((other, own), key=lambda splice: (splice.start, splice.end))
    if first.end <= second.start and (first.start, first.end) != (second.start, second.end):
        return first.applied_to(second.applied_to(base))
    start, kept = first.start, len(base) - max(first.end, second.end)
    their_part, my_part = (text[start : len(text) - kept] for text in (theirs, mine))
    if their_part in my_part or my_part in their_part:
        return max(mine, theirs, key=len)
    gap = "" if their_part[-1].isspace() or my_part[0].isspace() else " "
    return base[:start] + their_part + gap + my_part + base[len(base) - kept :]
