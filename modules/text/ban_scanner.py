"""Finds a ban table's words and patterns in streamed text. It tracks all of them at once, without backtracking."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from modules.text.ban_lines import LETTERS, LONGEST_PHRASE, WORDS, BanTable, plain
from modules.text.keys import LETTER

_MAX_GAP = 100  # A star matches nothing more once the match is this many characters long.
_SENTENCE_ENDS = ".!?\n。！？"


class _Thread(NamedTuple):
    began: int  # This is the `place` that the caller gave when the match began.
    length: int


class Scan(NamedTuple):
    """The scanner's state after some text. It is immutable, so a caller rewinds by keeping an earlier one."""

    threads: Mapping[str, _Thread] = MappingProxyType({})  # Each key is the phrase prefix matched so far.
    last: str = " "
    is_in_word: bool = False
    pending: int | None = None  # If the current word ends now, a match begins at this place.

    @property
    def held(self) -> int | None:
        """The earliest place at which an unfinished match begins."""
        return min((thread.began for thread in self.threads.values()), default=None)


class _Node(NamedTuple):
    phrases: range
    chance: float | None  # This is None unless the prefix is a whole phrase.
    stars: tuple[str, ...]  # These wildcards may follow the prefix.


class BanScanner:
    def __init__(self, table: BanTable, random_at: Callable[[int], float]) -> None:
        """A soft ban lets a match through if `random_at(place)`, a random number, is below the ban's chance."""
        self._table, self._random_at = table, random_at
        self._nodes: dict[str, _Node | None] = {}

    def feed(self, scan: Scan, text: str, place: int) -> tuple[Scan, int | None]:
        """Returns the new state, and the place where the earliest match that `text` completes begins."""
        threads, last, was_in_word, pending = scan
        found = []
        for character in plain(text):
            is_in_word, seen = bool(LETTER.match(character)), " " if character.isspace() else character
            found += [] if is_in_word or pending is None else [pending]
            going = dict(threads)
            if seen != " " and not (is_in_word and was_in_word):
                self._enter(going, "", _Thread(place, 0))
            threads = {}
            for prefix, (began, length) in going.items():
                thread, star = _Thread(began, length + 1), prefix[-1:]
                takes = is_in_word if star == LETTERS else star == WORDS and character not in _SENTENCE_ENDS
                if (takes and length < _MAX_GAP) or (seen == last == star == " " and length < LONGEST_PHRASE):
                    self._enter(threads, prefix, thread)
                self._enter(threads, prefix + seen, thread)
            pending, last, was_in_word = self._match(threads), seen, is_in_word
            if pending is not None and not is_in_word:
                found, pending = [*found, pending], None
        return Scan(threads, last, was_in_word, pending), min(found, default=None)

    def _enter(self, threads: dict[str, _Thread], prefix: str, thread: _Thread) -> None:
        """Adds a partial match. If two reach the same prefix, the shorter stays, because it can still grow further."""
        if (node := self._node(prefix)) and (prefix not in threads or thread.length < threads[prefix].length):
            threads[prefix] = thread
            for star in node.stars:
                self._enter(threads, prefix + star, thread)

    def _match(self, threads: Mapping[str, _Thread]) -> int | None:
        whole = ((each.began, node.chance) for prefix, each in threads.items() if (node := self._nodes[prefix]))
        return min(
            (began for began, chance in whole if chance is not None and self._random_at(began) >= chance), default=None
        )

    def _node(self, prefix: str) -> _Node | None:
        if prefix not in self._nodes:
            table, parent = self._table, self._nodes.get(prefix[:-1])
            phrases, node = table.beginning_with(prefix, parent.phrases if parent else range(len(table))), None
            if phrases:
                is_whole = table[phrases[0]] == prefix
                has_stars = len(phrases) > is_whole and table[phrases[is_whole]][len(prefix)] <= WORDS
                node = _Node(phrases, table.chances[phrases[0]] if is_whole else None, (LETTERS, WORDS) * has_stars)
            self._nodes[prefix] = node
        return self._nodes[prefix]
