"""A scanner for text that is still streaming in.

Its methods are generators that yield while they need more text, so a parser reads as if all of it were there, and
gives the same result however the text is cut.
"""

from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

import regex

Result = TypeVar("Result")
Waiting = Generator[None, None, Result]
Emit = Callable[[str], None]


class Mismatch(Exception):
    """The text is not what the parser expected."""


class Scanner:
    def __init__(self, text: str = "", ended: bool = False) -> None:
        self.text, self.ended = text, ended
        self.at = 0
        self._patterns: dict[str, Any] = {}

    def peek(self, pattern: str) -> Waiting[Any]:
        """Returns the match at the current offset, or None, without consuming it."""
        while (found := self._compiled(pattern).match(self.text, self.at, partial=not self.ended)) and found.partial:
            yield
        return found

    def take(self, pattern: str) -> Waiting[Any]:
        if found := (yield from self.peek(pattern)):
            self.at = found.end()
        return found

    def expect(self, pattern: str) -> Waiting[Any]:
        if not (found := (yield from self.take(pattern))):
            raise Mismatch
        return found

    def run(self, characters: str) -> Waiting[str]:
        """Consumes as many characters of this regex class as there are."""
        start = self.at
        while (yield from self.take(f"{characters}+")):
            pass
        return self.text[start : self.at]

    def one_of(self, texts: Sequence[str]) -> Waiting[str | None]:
        """Consumes the longest of `texts` that is at the current offset as a whole word."""
        for text in sorted(texts, key=len, reverse=True):
            while not self.ended and text.startswith(self.text[self.at : self.at + len(text) + 1]):
                yield
            end = self.at + len(text)
            if self.text.startswith(text, self.at) and not self._compiled(r"[\w\-]").match(self.text, end):
                self.at = end
                return text
        return None

    def until(self, patterns: Sequence[str], emit: Emit) -> Waiting[int | None]:
        """Emits and consumes the text before the first match. Returns that pattern's index, or None at the end."""
        while True:
            matches = [self._compiled(each).search(self.text, self.at, partial=not self.ended) for each in patterns]
            start, which = min(((m.start(), n) for n, m in enumerate(matches) if m), default=(len(self.text), -1))
            if start > self.at:
                emit(self.text[self.at : start])
                self.at = start
            if which >= 0 and not matches[which].partial:
                return which
            if self.ended:
                return None
            yield

    def _compiled(self, pattern: str) -> Any:
        if pattern not in self._patterns:
            self._patterns[pattern] = regex.compile(pattern, regex.DOTALL)
        return self._patterns[pattern]


def finished(parser: Waiting[Result]) -> Result:
    """Runs a parser on a text that has ended."""
    try:
        next(parser)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("a parser waited at the end of its text")
