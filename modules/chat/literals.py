"""Parses a value written as JSON, as Python or with a model's own quote token, and emits it as JSON."""

import json
import re
from collections.abc import Mapping
from types import MappingProxyType

from modules.chat.scanner import Emit, Mismatch, Scanner, Waiting, finished
from modules.chat.syntax import escape

_MAX_DEPTH = 100
_CONSTANTS: Mapping[str, str] = MappingProxyType(
    {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}
)
_NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"
_HEX = "[0-9a-fA-F]"


def inside_quotes(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


class Literals:
    def __init__(self, scanner: Scanner, quote: str | None = None) -> None:
        self._scanner = scanner
        self._own_quote = escape(quote) if quote not in (None, '"', "'") else None

    def value(self, emit: Emit, depth: int = 0) -> Waiting[None]:
        scanner = self._scanner
        if depth > _MAX_DEPTH:
            raise Mismatch
        yield from scanner.run(r"\s")
        if (yield from self._string(emit)):
            return
        if opened := (yield from scanner.take(r"[\[{]")):
            yield from self._container(opened[0], emit, depth)
            return
        word = yield from scanner.run(r"[\w.+\-]")
        if word not in _CONSTANTS and not re.fullmatch(_NUMBER, word):
            raise Mismatch
        emit(_CONSTANTS.get(word, word))

    def whole(self) -> Waiting[str]:
        pieces: list[str] = []
        yield from self.value(pieces.append)
        return "".join(pieces)

    def key(self) -> Waiting[str]:
        """Parses an object's key and the colon after it."""
        pieces: list[str] = []
        yield from self._scanner.run(r"\s")
        is_quoted = yield from self._string(pieces.append)
        key = json.loads("".join(pieces)) if is_quoted else (yield from self._scanner.run(r"[^:,{}\[\]\n]")).strip()
        yield from self._scanner.run(r"\s")
        yield from self._scanner.expect(":")
        return key

    def has_next_item(self, bracket: str, is_first: bool) -> Waiting[bool]:
        """Consumes the comma before another item and returns True, or the closing bracket and returns False."""
        scanner = self._scanner
        yield from scanner.run(r"\s")
        has_comma = not is_first and (yield from scanner.take(","))
        yield from scanner.run(r"\s")
        if (yield from scanner.take(escape(bracket))):
            return False
        if not (is_first or has_comma):
            raise Mismatch
        return True

    def _container(self, opened: str, emit: Emit, depth: int) -> Waiting[None]:
        bracket, is_first = "]" if opened == "[" else "}", True
        emit(opened)
        while (yield from self.has_next_item(bracket, is_first)):
            if not is_first:
                emit(", ")
            if opened == "{":
                emit(f'"{inside_quotes((yield from self.key()))}": ')
            yield from self.value(emit, depth + 1)
            is_first = False
        emit(bracket)

    def _string(self, emit: Emit) -> Waiting[bool]:
        scanner = self._scanner
        if self._own_quote and (yield from scanner.take(self._own_quote)):
            emit('"')
            yield from scanner.until([self._own_quote], lambda text: emit(inside_quotes(text)))
            yield from scanner.expect(self._own_quote)
        elif opened := (yield from scanner.take("[\"']")):
            emit('"')
            while (yield from scanner.until([opened[0], r"\\"], lambda text: emit(inside_quotes(text)))):
                emit((yield from self._escape()))
            yield from scanner.expect(opened[0])
        else:
            return False
        emit('"')
        return True

    def _escape(self) -> Waiting[str]:
        take = self._scanner.take
        if found := (
            (yield from take(rf"\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"))
            or (yield from take(rf'\\(?:u(?![dD][89a-fA-F]){_HEX}{{4}}|["\\/bfnrt])'))
        ):
            return inside_quotes(json.loads(f'"{found[0]}"'))
        if found := (yield from take(rf"\\u{_HEX}{{4}}")):
            return found[0]  # A lone surrogate is not a character, so it has to stay escaped.
        if (yield from take(r"\\'")):
            return "'"
        yield from take(r"\\")
        return "\\\\"


def as_json(text: str) -> str | None:
    """Converts the text to JSON, or returns None unless the whole text is one value."""
    scanner = Scanner(text.strip(), ended=True)
    try:
        value = finished(Literals(scanner).whole())
    except Mismatch:
        return None
    return value if scanner.at == len(scanner.text) else None
