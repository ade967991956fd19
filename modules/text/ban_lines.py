"""Parses the lines of a ban list, and compiles them into a sorted table."""

import itertools
import math
import re
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence

# These stand for a star inside a word and for a star on its own. Both sort before all text.
LETTERS, WORDS = "\x01", "\x02"
MAX_PHRASES, MAX_PATTERNS, LONGEST_PHRASE = 200_000, 2000, 200
_MAX_EXPANSIONS = 256  # One line may expand to this many phrases.
_DEFAULT_CHANCE = 0.25
_SOFT = re.compile(r"\s~ ?(?:(\d{0,3}[.,]?\d{1,20}) ?(%?))?$")
_CHOICE = re.compile(r"\(([^()|]*\|[^()]*)\)")
_LONE_STAR = re.compile(r"(?<![\w*])\*+(?![\w*])")
_PLAIN = str.maketrans({"‘": "'", "’": "'", "“": '"', "”": '"', LETTERS: "\ufffd", WORDS: "\ufffd"})

Ban = tuple[str, float]  # The pair is a phrase and the chance that it is let through.


def plain(text: str) -> str:
    """Normalises case and quotation marks, so that phrases and replies can be compared."""
    return text.casefold().translate(_PLAIN)


def quoted(phrase: str, chance: float = 0) -> str:
    """Returns a ban line that matches the phrase literally, with quotes if it has special characters."""
    phrase = " ".join(phrase.split())
    return (f'"{phrase}"' if re.search(r'^[#"“/]|[*|~\\]', phrase) else phrase) + (
        f" ~ {chance:.6f}".rstrip("0") * bool(chance)
    )


def _likely_mistake(line: str) -> str | None:
    if "|" in line and "|" in _CHOICE.sub("", line):
        return "choices go in brackets, as in (his|her)"
    if "~" in line and re.search(r" ~ [^ ]+$", line):
        return "after ~ comes a chance, such as 0.2"
    return "words are whole without \\b, and regular expressions do not work here" if "\\b" in line else None


def _expand(line: str) -> Iterator[Ban]:
    """Yields each phrase that the line expands to."""
    line, chance = " ".join(plain(line).split()), 0.0
    if "~" in line and (soft := _SOFT.search(line)):
        chance = float(soft[1].replace(",", ".")) / (100 if soft[2] else 1) if soft[1] else _DEFAULT_CHANCE
        line = line[: soft.start()]
    if not line or line[0] == "#":
        return
    if chance > 1:
        raise ValueError("the chance after ~ should be between 0 and 1")
    if len(line) > LONGEST_PHRASE:
        raise ValueError(f"it is longer than the limit of {LONGEST_PHRASE} characters")
    if line[0] == "/" and re.fullmatch(r"/.+/[a-z]*", line):
        raise ValueError("regular expressions do not work here; write a pattern like: not *, but")
    if line[0] == '"' and (inside := re.fullmatch(r'"(.*)",?', line)):
        yield inside[1].strip(), chance
    elif problem := _likely_mistake(line):
        raise ValueError(f"{problem}; to ban these very signs, put the line in double quotes")
    elif "*" not in line and "|" not in line:
        yield line, chance
    else:
        parts = [part.split("|") if place % 2 else [part] for place, part in enumerate(_CHOICE.split(line))]
        if math.prod(map(len, parts)) > _MAX_EXPANSIONS:
            raise ValueError(f"its choices make more than the limit of {_MAX_EXPANSIONS} phrases")
        for chosen in itertools.product(*parts):
            marked = re.sub(r"\*+", LETTERS, _LONE_STAR.sub(WORDS, " ".join("".join(chosen).split())))
            if not (phrase := marked.strip(f" {WORDS}")).strip(f" {LETTERS}{WORDS}"):
                raise ValueError("it would ban everything")
            yield phrase, chance


def phrases_of(lines: Iterable[str]) -> list[Ban]:
    """Parses a ban list.

    A `ValueError` names the faulty line. Duplicates count toward the limit, because they cost as much to parse.
    """
    phrases: list[Ban] = []
    for number, line in enumerate(lines, 1):
        try:
            phrases += [ban for ban in _expand(line) if ban[0]]
        except ValueError as error:
            raise ValueError(f"line {number} ({line.strip()[:40]}): {error}") from None
        if len(phrases) > MAX_PHRASES:
            raise ValueError(f"line {number} passes the limit of {MAX_PHRASES:,} phrases")
    return phrases


def check_limits(lists: Iterable[list[Ban]]) -> None:
    phrases = {phrase for each in lists for phrase, _ in each}
    patterns = sum(LETTERS in phrase or WORDS in phrase for phrase in phrases)
    for count, most, what in ((len(phrases), MAX_PHRASES, "phrases"), (patterns, MAX_PATTERNS, "with a star")):
        if count > most:
            raise ValueError(f"{count:,} {what} are more than the limit of {most:,}")


class BanTable:
    """Stores the sorted phrases in one string, so that a worker gets them in one copy and need not compile them."""

    def __init__(self, lists: Sequence[list[Ban]]) -> None:
        check_limits(lists)
        phrases: list[str] = []
        self.chances = array("f")
        for phrase, chance in sorted(itertools.chain.from_iterable(lists)):
            if not phrases or phrase != phrases[-1]:  # Among duplicates, the strictest sorts first.
                phrases.append(phrase)
                self.chances.append(chance)
        self._text, self._starts = "".join(phrases), array("i", itertools.accumulate(map(len, phrases), initial=0))

    def __len__(self) -> int:
        return len(self.chances)

    def __getitem__(self, index: int) -> str:
        return self._text[self._starts[index] : self._starts[index + 1]]

    def beginning_with(self, prefix: str, among: range) -> range:
        first = bisect_left(self, prefix, among.start, among.stop)
        return range(first, bisect_left(self, prefix + "\U0010ffff", first, among.stop))
