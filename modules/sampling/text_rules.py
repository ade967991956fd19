"""The rules on the reply's text, however it is tokenised: stop strings and banned phrases."""

from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

from modules.sampling.candidates import SamplerCandidates
from modules.sampling.processor import DeadEnd, LogitsProcessor
from modules.text.decoding import Cursor, Decoder
from modules.text.matcher import Matcher, State

_MAX_RETRIES = 1000


class _Mark(NamedTuple):
    cursor: Cursor
    state: State
    length: int  # of the matched text so far, in bytes


class TextMatcher(LogitsProcessor):
    """After each token, `match` is the byte of the reply at which a completed pattern begins."""

    def __init__(self, patterns: Iterable[str], decoder: Decoder, start: Cursor) -> None:
        self._matcher = Matcher(map(self._as_matched, patterns))
        self._decoder = decoder
        self._marks = [_Mark(start, self._matcher.start, 0)]  # one before each token, and one after the last
        self.match: int | None = None

    @staticmethod
    def _as_matched(text: str) -> bytes:
        return text.encode()

    def accept(self, token: int) -> None:
        cursor, state, length = self._marks[-1]
        text, cursor = self._decoder.step(cursor, token)
        data = self._as_matched(text)
        state, begin = self._matcher.feed(state, data)
        self.match = None if begin is None else length + begin
        self._marks.append(_Mark(cursor, state, length + len(data)))

    def rewind(self, reply_length: int) -> None:
        del self._marks[reply_length + 1 :]
        self.match = None


class PhraseBans(TextMatcher):
    """`settled` tokens can no longer be taken back, so they may be sent."""

    def __init__(self, phrases: Iterable[str], decoder: Decoder, start: Cursor, preceding: str = "") -> None:
        """A phrase may begin in the `preceding` text."""
        super().__init__(phrases, decoder, start)
        self._marks = [_Mark(start, self._matcher.feed(self._matcher.start, self._as_matched(preceding))[0], 0)]
        self.settled = 0
        self._banned: dict[int, list[int]] = {}
        self._retries = 0

    @staticmethod
    def _as_matched(text: str) -> bytes:
        return text.casefold().encode()

    @property
    def banned_here(self) -> list[int]:
        return self._banned.get(len(self._marks) - 1, [])

    def apply(self, candidates: SamplerCandidates) -> None:
        if self.banned_here and not candidates.remove(self.banned_here):
            raise DeadEnd("every way to go on leads to a banned string")

    def accept(self, token: int) -> None:
        super().accept(token)
        if self.match is None:
            _, state, length = self._marks[-1]
            settled = self.token_at(length - state.depth)
            if settled > self.settled:
                self.settled, self._retries = settled, 0

    def token_at(self, byte: int) -> int:
        """The position of the token in which that byte's character begins, or the first unsettled one."""
        position = bisect_right(self._marks, byte, self.settled, key=lambda mark: mark.length) - 1
        while position > self.settled and self._marks[position].cursor.unfinished:
            position -= 1
        return max(position, self.settled)

    def ban(self, position: int, token: int) -> bool:
        """False once the search has gone on for too long without settling a token."""
        self._banned = {
            earlier: tokens for earlier, tokens in self._banned.items() if self.settled <= earlier <= position
        }
        self._banned.setdefault(position, []).append(token)
        self._retries += 1
        return self._retries <= _MAX_RETRIES
