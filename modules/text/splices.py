"""Changes to a text, and the joining of two people's changes to it."""

import re
from difflib import SequenceMatcher
from typing import NamedTuple

from modules.text.matcher import common_length

_WORD = re.compile(r"\S+\s*")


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
    """Word by word. Nothing that either has added is lost, and what both have added in one place stands once."""
    if base in (theirs, mine) or theirs == mine:
        return mine if base == theirs else theirs
    words = _WORD.findall(base)
    (their_kept, their_added), (my_kept, my_added) = _changes(words, theirs), _changes(words, mine)
    parts = []
    for place in range(len(words) + 1):
        other, own = their_added.get(place, ""), my_added.get(place, "")
        parts += [own] if other.strip() in own else [other] if own.strip() in other else [other, own]
        if place in their_kept and place in my_kept:
            parts.append(their_kept[place] if my_kept[place] == words[place] else my_kept[place])
    *earlier, last = [part for part in parts if part] or [""]
    return "".join(part if part[-1].isspace() else f"{part} " for part in earlier) + last


def _changes(words: list[str], text: str) -> tuple[dict[int, str], dict[int, str]]:
    """By their place: the words that the text keeps, with the space that now follows; and what it has put before."""
    new, kept, added = _WORD.findall(text), dict[int, str](), {}
    matcher = SequenceMatcher(None, [word.strip() for word in words], [word.strip() for word in new])
    for kind, start, end, new_start, new_end in matcher.get_opcodes():
        if kind == "equal":
            kept |= dict(zip(range(start, end), new[new_start:new_end], strict=True))
        else:
            added[end] = "".join(new[new_start:new_end])
    return kept, added


def word_differences(old: str, new: str) -> list[tuple[str, str]]:
    """Both texts in one, as pieces that are `kept`, `removed` or `added`."""
    before, after, pieces = _WORD.findall(old), _WORD.findall(new), []
    matcher = SequenceMatcher(None, [word.strip() for word in before], [word.strip() for word in after])
    old_at = new_at = 0
    for start, new_start, size in matcher.get_matching_blocks():
        if size == 1 and start + new_start and (start + 1, new_start + 1) != (len(before), len(after)):
            continue  # one word between two changes would only break them up
        pieces += [("removed", "".join(before[old_at:start])), ("added", "".join(after[new_at:new_start]))]
        old_at, new_at = start + size, new_start + size
        pieces.append(("kept", "".join(after[new_start:new_at])))
    return [piece for piece in pieces if piece[1]]
