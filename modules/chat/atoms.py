"""Compares a template's output in whole tags and words, and turns the pieces into regular expressions."""

import re
from collections.abc import Iterable

from modules.chat.syntax import GAP, KEY, NAME, WORD, Delimiter, escape

# These placeholders stand for a call's id, and for a word that varies with a value's type.
ID, ANY_WORD = "\ue002", "\ue003"

_HOLES = "\ue000-\ue00f"
TAG = rf"<[^<>\s{_HOLES}]{{1,48}}>|\[/?[A-Z][A-Z_]{{1,30}}\]"


class Atoms:
    """Splits text into atoms: tags, words and single other characters. Comparisons ignore white space."""

    def __init__(self, token_names: Iterable[str]) -> None:
        """Each of `token_names` counts as a tag, whatever it looks like."""
        self._tag = re.compile("|".join([*map(re.escape, sorted(token_names, key=len, reverse=True)), TAG]))
        self._atom = re.compile(rf"\s*(?:{self._tag.pattern}|\w+|\S)")

    def split(self, text: str) -> list[str]:
        """Returns the atoms, each with the white space before it."""
        return self._atom.findall(text)

    def bare(self, text: str) -> list[str]:
        return [atom.strip() for atom in self.split(text)]

    def is_tag(self, atom: str) -> bool:
        return bool(self._tag.fullmatch(atom.strip()))

    def tags(self, text: str) -> list[str]:
        return self._tag.findall(text)

    def shared_start(self, text: str, *others: str) -> str:
        count = 0
        for column in zip(*map(self.bare, (text, *others)), strict=False):
            if len({"0" if atom.isdigit() else atom for atom in column}) > 1:
                break
            count += 1
        return "".join(self.split(text)[:count])

    def after(self, text: str, start: str) -> str:
        """Removes the prefix `start` from the text, if the text begins with it."""
        shared = self.shared_start(text, start)
        return text[len(shared) :] if len(self.split(shared)) == len(self.split(start)) else text

    def before(self, text: str, end: str) -> str:
        """Removes the suffix `end` from the text, if the text ends with it."""
        count = len(self.split(end))
        return "".join(self.split(text)[:-count]) if count and self.bare(text)[-count:] == self.bare(end) else text

    def pattern(self, text: str) -> str:
        """Returns a regex for the stripped text. An id or a number after a name is optional: models may omit it."""
        atoms, parts = self.split(text), list[str]()
        for previous, spaced in zip(["", *map(str.strip, atoms)], atoms, strict=False):
            atom = spaced.strip()
            is_loose = spaced != atom or self.is_tag(atom) or self.is_tag(previous) or atom in "]}" or previous in "[{,"
            holes = {NAME: NAME, KEY: KEY, ANY_WORD: WORD, ID: f"(?:{WORD})?"}
            own = "[0-9]{1,6}" if atom.isdigit() else holes.get(atom, escape(atom))
            parts.append((GAP if previous and is_loose else "") + own)
            if len(parts) == 2 and (atom == ID or atom.isdigit()):
                parts = [f"(?:{''.join(parts)})?", ""]
        return "".join(parts)

    def delimiter(self, text: str) -> Delimiter:
        return Delimiter(text, self.pattern(text))
