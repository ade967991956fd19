"""Looks for a lore entry's keys in a text."""

import math
import time
from collections.abc import Iterable, Mapping

import regex

_PATTERN = regex.compile(r"/(.+)/([dgimsuvy]*)", regex.DOTALL)
# Scripts that have no spaces, or that attach particles to words, are left out: they show no word boundaries.
LETTER = regex.compile(r"[\w--[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}]]", regex.VERSION1)
_SECONDS_PER_PATTERN, _TOTAL_SECONDS = 0.05, 1.0
_LARGEST_PATTERN, _LARGEST_BOOK = 20_000, 400_000  # The sizes are in characters, with repeats unrolled.
_REPEAT, _VERBOSE = regex.compile(r"\{([0-9]+)|\)\+"), regex.compile(r"\(\?[a-zA-Z01]*x")


class Haystack:
    def __init__(self, text: str, started: float) -> None:
        """`started` is the `time.monotonic` at which work on this prompt began. Slow patterns time out."""
        self.text, self.folded, self._deadline = text, text.casefold(), started + _TOTAL_SECONDS

    def matches(self, pattern: regex.Pattern[str]) -> bool:
        seconds = min(self._deadline - time.monotonic(), _SECONDS_PER_PATTERN)
        try:
            return seconds > 0 and bool(pattern.search(self.text, timeout=seconds))
        except TimeoutError:
            return False

    def has(self, key: str, whole_words: bool, case_sensitive: bool) -> bool:
        text, key = (self.text, key) if case_sensitive else (self.folded, key.casefold())
        at = text.find(key)
        while at >= 0 and whole_words and " " not in key and not _is_whole_word(text, at, at + len(key)):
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
        """Returns the key's compiled regex, or None for a plain key."""
        return self._compiled[key] if key in self._compiled else _compiled(key)

    def entries_in(self, haystack: Haystack) -> set[str]:
        """Returns the entries with a key in the text. This is a prefilter, so it may include a few others."""
        found = {slot for slot, pattern in self._patterns if haystack.matches(pattern)}
        return found | {slot for slot, key in self._plain if key in haystack.folded} | self._with_macros


def _unrolled_size(key: str) -> float:
    """Returns an upper bound on a pattern's compiled size.

    The regex compiler unrolls each repeat to its minimum count plus one.
    """
    # In verbose mode, spaces and comments could hide a repeat count.
    if len(key) > _LARGEST_PATTERN or _VERBOSE.search(key):
        return math.inf
    return len(key) * math.prod(float(count or 1) + 1 for count in _REPEAT.findall(key))


def _compiled(key: str, largest: float = _LARGEST_PATTERN) -> regex.Pattern[str] | None:
    """Compiles a `/pattern/flags` key. Returns None for a plain key, or one that is invalid or too large."""
    if not (parts := _PATTERN.fullmatch(key)) or _unrolled_size(key) > largest:
        return None
    flags = "".join(flag for flag in "ims" if flag in parts[2])
    try:
        return regex.compile(f"(?{flags}:{parts[1]})", cache_pattern=False)
    except (regex.error, RecursionError, OverflowError):
        return None


def _is_whole_word(text: str, start: int, end: int) -> bool:
    edges = ((start, start - 1), (end - 1, end))
    return not any(outer >= 0 and LETTER.match(text, inner) and LETTER.match(text, outer) for inner, outer in edges)
