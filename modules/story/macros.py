"""Expands the `{{…}}` macros in cards, lore and memory."""

import random
from dataclasses import dataclass
from datetime import datetime

import regex

_NAMES = regex.compile(r"\{\{(user|char)\}\}|<(USER|BOT|CHAR)>", regex.IGNORECASE | regex.ASCII)
_INSIDE = r"(?:\{\{\w+\}\}|[^{}]|\{(?!\{)|\}(?!\}))*+"
_MACRO = regex.compile(
    rf"\{{\{{(?P<name>//|\w+)(?P<value>{_INSIDE})\}}\}}|<(?:USER|BOT|CHAR)>", regex.IGNORECASE | regex.ASCII
)
_DICE = regex.compile(r"[: ]+(?:(\d{0,3})d)?0*([1-9]\d{0,8})\s*([+-]\d{1,9})?\s*", regex.IGNORECASE | regex.ASCII)
_KNOWN = ("user", "char", "//", "comment", "random", "pick", "roll", "time", "date", "original")


def unknown_macros(text: str) -> list[str]:
    names = (found["name"] or "user" for found in _MACRO.finditer(text))
    return [f"{{{{{name}}}}}" for name in names if name.lower() not in _KNOWN]


@dataclass(frozen=True)
class Macros:
    seed: int  # This is the reply's seed.
    time: float
    document: int = 0  # This seeds `{{pick}}`, which therefore stays the same from reply to reply.
    user: str = "User"
    char: str = "Assistant"

    def fill(self, text: str) -> str:
        """Expands the macros in the text, and leaves unknown ones as they are."""
        return _MACRO.sub(self._value, text) if "{{" in text or "<" in text else text

    def _value(self, found: regex.Match[str]) -> str:
        name, value = (found["name"] or "").lower(), found["value"]
        if name in ("//", "comment"):
            return ""
        if name in ("time", "date") and not value:
            now = datetime.fromtimestamp(self.time)
            return f"{now:%I:%M %p}".lstrip("0") if name == "time" else f"{now:%B} {now.day}, {now.year}"
        if name == "roll" and (dice := _DICE.fullmatch(value)):
            rng = self._rng(self.seed, found)
            return str(sum(rng.randint(1, int(dice[2])) for _ in range(int(dice[1] or 1))) + int(dice[3] or 0))
        if name in ("random", "pick") and (value := value.lstrip()).startswith(":"):
            options = (
                value.lstrip(":").split("::") if "::" in value[1:] else regex.split(r"(?<!\\),", value.lstrip(":"))
            )
            rng = self._rng(self.seed if name == "random" else self.document, found)
            return self._with_names(rng.choice(options).replace(r"\,", ",").strip())
        return self._with_names(found[0])

    def _with_names(self, text: str) -> str:
        return _NAMES.sub(lambda found: self.user if (found[1] or found[2]).lower() == "user" else self.char, text)

    @staticmethod
    def _rng(seed: int, found: regex.Match[str]) -> random.Random:
        return random.Random(f"{seed}/{found.start()}/{found.string[: found.end()][-200:]}")
