"""Ties each line of a summary to the messages or paragraphs that it summarises.

A line names them by digests of their texts. Unlike an id or an offset, a digest stays the same in a branch and in an
exported file, is not moved by deletions, and changes when its text is edited.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate, takewhile
from typing import Any, NamedTuple

from modules.store.chats import Turn
from modules.store.story_memory import Memory, SummaryLine

_PARAGRAPH = re.compile(r"[^\n]+\n*|\n+")
_LONGEST_PARAGRAPH = 1000  # A paragraph with more characters is split, since the context may begin inside it.
_SENTENCE = re.compile(r".{1,500}?[.!?…。！？]\s*|.{1,500}", re.DOTALL)

Lines = Sequence[SummaryLine]


class Passage(NamedTuple):
    """A message of a chat, or a paragraph of a notebook."""

    content: str
    text: str  # The model reads this when it summarises. In a chat, it begins with the speaker's name.

    @property
    def digest(self) -> str:
        return hashlib.blake2b(self.content.strip().encode(errors="replace"), digest_size=6).hexdigest()


def chat_passages(history: Sequence[Turn], names: Mapping[str, str]) -> list[Passage]:
    return [Passage(turn.text, f"{turn.speaker or names[turn.role]}: {turn.text}\n\n") for turn in history]


def notebook_passages(text: str) -> list[Passage]:
    return [
        Passage(piece, piece)
        for paragraph in _PARAGRAPH.findall(text)
        for piece in (_SENTENCE.findall(paragraph) if len(paragraph) > _LONGEST_PARAGRAPH else [paragraph])
    ]


def count_before(story: Sequence[Passage], offset: int) -> int:
    """Returns how many passages begin before a character offset."""
    starts = accumulate((len(each.text) for each in story[:-1]), initial=0) if story else ()
    return sum(1 for _ in takewhile(lambda start: start < offset, starts))


def current(lines: Lines, story: Sequence[Passage]) -> list[SummaryLine]:
    """Returns the user's lines, and those of the model's whose passages are all in the story."""
    return _current(lines, {each.digest for each in story})


def _current(lines: Lines, digests: set[str]) -> list[SummaryLine]:
    kept = []
    for line in lines:
        is_kept = not line.is_by_model or digests.issuperset(line.covers)
        kept += [line] if is_kept else _current(line.condensed_from, digests)
    return kept


def uncovered(lines: Lines, passages: Sequence[Passage]) -> list[list[Passage]]:
    """Returns the runs of neighbouring passages that no line covers."""
    covered, runs = Counter(digest for line in lines for digest in line.covers), [list[Passage]()]
    for passage in passages:
        if covered and covered[digest := passage.digest]:
            covered[digest] -= 1
            runs += [[]] if runs[-1] else []
        else:
            runs[-1].append(passage)
    return [run for run in runs if run]


def with_line(lines: Lines, new: SummaryLine, story: Sequence[Passage]) -> list[SummaryLine]:
    """Inserts a line before the first one that summarises a later part of the story."""
    places = {passage.digest: at for at, passage in reversed(list(enumerate(story)))}

    def end(line: SummaryLine) -> int:
        return max((places.get(digest, -1) for digest in line.covers), default=-1)

    after_text = max((at + 1 for at, line in enumerate(lines) if line.text.strip()), default=0)
    place = next((at for at, line in enumerate(lines) if end(line) > end(new)), after_text)
    return [*lines[:place], new, *lines[place:after_text]]


def for_branch(lines: Lines, kept: Sequence[Passage], later: Sequence[Passage]) -> list[SummaryLine]:
    """Returns the lines that tell nothing of the `later` passages, which a branch leaves behind."""
    future = {each.digest for each in later} - {each.digest for each in kept}
    return [line for line in current(lines, kept) if future.isdisjoint(line.covers)]


def upgraded(memory: Memory, story: Sequence[Passage]) -> dict[str, Any]:
    """Returns the changes that turn an older release's counts of summarised characters into digests."""

    def lines(text: str, characters: int, by_model: Collection[str]) -> tuple[SummaryLine, ...]:
        # Nothing says which line covers which passage, so each of the model's lines covers them all.
        covers = tuple(each.digest for each in story[: count_before(story, characters)])
        texts = text.split("\n") if text else []
        anchored = {each for each in texts if each in by_model} or {each for each in texts if each.strip()}
        return tuple(
            SummaryLine(text=each, covers=covers * (each in anchored), is_by_model=each in by_model) for each in texts
        )

    return {
        "summary_lines": lines(memory.summary, memory.summarised, memory.model_lines),
        "earlier_lines": memory.earlier_summary and lines(*memory.earlier_summary, memory.model_lines),
        "summarised": 0,
        "model_lines": [],
        "earlier_summary": None,
    }
