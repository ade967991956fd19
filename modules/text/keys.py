"""Looks for a lore entry's keys in a text."""

import math
import time
from collections.abc import Iterable, Mapping

import regex

_PATTERN = regex.compile(r"/(.+)/([dgimsuvy]*)", regex.DOTALL)
# A word cannot be told from its neighbours in scripts that have no spaces, or that join particles to it.
LETTER = regex.compile(r"[\w--[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}]]", regex.VERSION1)
_SECONDS_A_PATTERN, _SECONDS_IN_ALL = 0.05, 1.0
_LARGEST_PATTERN, _LARGEST_BOOK = 20_000, 400_000  # characters, unrolled
_REPEAT, _VERBOSE = regex.compile(r"\{([0-9]+)|\)\+"), regex.compile(r"\(\?[a-zA-Z01]*x")


class Haystack:
    def __init__(self, text: str, started: float) -> None:
        """`started` is when the work on this prompt began, by `time.monotonic`. Slow patterns are given up."""
        self.text, self.folded, self._deadline = text, text.casefold(), started + _SECONDS_IN_ALL

    def matches(self, pattern: regex.Pattern[str]) -> bool:
        seconds = min(self._deadline - time.monotonic(), _SECONDS_A_PATTERN)
        try:
            return seconds > 0 and bool(pattern.search(self.text, timeout=seconds))
        except TimeoutError:
            return False

    def has(self, key: str, whole_words: bool, case_sensitive: bool) -> bool:
        text, key = (self.text, key) if case_sensitive else (self.folded, key.casefold())
        at = text.find(key)
        while at >= 0 and whole_words and " " not in key and not _stands_alone(text, at, at + len(key)):
            at = text.find(key, at + 1)
        return at >= 0


class Keys:
    """All the keys of one book, compiled once."""

    def __init__(self, by_entry: Mapping[str, Iterable[str]]) -> None:
        keys = [(slot, key.strip()) for slot, own in by_entry.items() for key in own if key.strip()]
        self._compiled: dict[str, regex.Pattern[str] | None] = {}
        room: float = _LARGEST_BOOK
        for key in dict.fromkeys(key for _, key in keys):
            self._compiled[key] = pattern = _compiled(key, min(room, _LARGEST_PATTERN))
            room -= _unrolled_size(key) if pattern else 0
        self._patterns = [(slot, pattern) for slot, key in keys if (pattern := self._compiled[key])]
        self._plain = [(slot, key.casefold()) for slot, key in keys if not self._compiled[key]]
        self._with_macros = {slot for slot, key in keys if "{{" in key or "<" in key}

    def pattern(self, key: str) -> regex.Pattern[str] | None:
        """None for a plain key."""
        return self._compiled[key] if key in self._compiled else _compiled(key)

    def stirred_by(self, haystack: Haystack) -> set[str]:
        """The entries that have a key in it, and a few that do not."""
        found = {slot for slot, pattern in self._patterns if haystack.matches(pattern)}
        return found | {slot for slot, key in self._plain if key in haystack.folded} | self._with_macros


def _unrolled_size(key: str) -> float:
    """At most. The compiler writes a repeat out as often as it must match, and once more."""
    if len(key) > _LARGEST_PATTERN or _VERBOSE.search(key):  # there a count could hide among spaces and comments
        return math.inf
    return len(key) * math.prod(float(count or 1) + 1 for count in _REPEAT.findall(key))


def _compiled(key: str, largest: float = _LARGEST_PATTERN) -> regex.Pattern[str] | None:
    """None for a key that is taken as text, as one is that would be too large."""
    if not (parts := _PATTERN.fullmatch(key)) or _unrolled_size(key) > largest:
        return None
    flags = "".join(flag for flag in "ims" if flag in parts[2])
    try:
        return regex.compile(f"(?{flags}:{parts[1]})", cache_pattern=False)
    except (regex.error, RecursionError, OverflowError):
        return None


def _stands_alone(text: str, start: int, end: int) -> bool:
    edges = ((start, start - 1), (end - 1, end))
    return not any(outer >= 0 and LETTER.match(text, inner) and LETTER.match(text, outer) for inner, outer in edges)
