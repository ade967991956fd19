"""Looks for a lore entry's keys in a text."""

import time
from functools import cached_property

import regex

_PATTERN = regex.compile(r"/(.+)/([dgimsuvy]*)", regex.DOTALL)
# A word cannot be told from its neighbours in scripts that have no spaces, or that join particles to it.
_LETTER = regex.compile(r"[\w--[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}]]", regex.VERSION1)
_SECONDS_A_PATTERN, _SECONDS_IN_ALL = 0.05, 1.0


class Haystack:
    def __init__(self, text: str, started: float) -> None:
        """`started` is when the work on this prompt began, by `time.monotonic`. Slow patterns are given up."""
        self._text, self._deadline = text, started + _SECONDS_IN_ALL

    @cached_property
    def _lower(self) -> str:
        return self._text.casefold()

    def has(self, key: str, whole_words: bool, case_sensitive: bool) -> bool:
        if key.startswith("/") and (pattern := _PATTERN.fullmatch(key)):
            flags = "".join(flag for flag in "ims" if flag in pattern[2])
            seconds = min(self._deadline - time.monotonic(), _SECONDS_A_PATTERN)
            try:
                return seconds > 0 and bool(regex.search(f"(?{flags}:{pattern[1]})", self._text, timeout=seconds))
            except TimeoutError:
                return False
            except (regex.error, RecursionError, OverflowError):
                pass  # then it is a plain key
        text, key = (self._text, key) if case_sensitive else (self._lower, key.casefold())
        at = text.find(key)
        while at >= 0 and whole_words and " " not in key and not _stands_alone(text, at, at + len(key)):
            at = text.find(key, at + 1)
        return at >= 0


def _stands_alone(text: str, start: int, end: int) -> bool:
    edges = ((start, start - 1), (end - 1, end))
    return not any(outer >= 0 and _LETTER.match(text, inner) and _LETTER.match(text, outer) for inner, outer in edges)
