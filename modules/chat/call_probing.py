"""Learns a model's tool call syntax by rendering probe calls and splitting the output at the probe strings."""

import json
import re
from collections.abc import Iterator
from typing import Any

from modules.chat.atoms import ANY_WORD, ID, Atoms
from modules.chat.chat import Json
from modules.chat.events import ToolCall
from modules.chat.probing import ANSWER, ARGUMENTS, IDS, KEYS, TOOLS, VALUES, Prober, probe_schema, reply
from modules.chat.reader import ReplyReader
from modules.chat.syntax import GAP, KEY, NAME, CallSyntax, JsonCall, NamedCall, Opening, Pairs, ReplyFormat, Syntax


class NotUnderstood(Exception):
    pass


def learn_calls(prober: Prober) -> CallSyntax | None:
    """Returns the call syntax, or None if the template renders no calls.

    Raises `NotUnderstood` if the learnt syntax cannot parse the template's own calls.
    """
    single = prober.written(reply("", dict(ARGUMENTS)))
    if TOOLS[0] not in single:
        return None
    try:
        syntax = _CallProber(prober, single).syntax()
    except (ValueError, IndexError):
        raise NotUnderstood from None
    trials: list[list[Json]] = [[dict(ARGUMENTS)], [{}], [{KEYS[1]: 7}, {KEYS[2]: "007", KEYS[0]: "a b"}]]
    for arguments in trials:
        text = prober.written(reply("", *arguments))
        whole = ReplyFormat(
            Syntax(prober.thinking, prober.answer, (syntax,)), tools=dict.fromkeys(TOOLS, probe_schema())
        )
        calls = [event for event in ReplyReader(whole).finish(text) if isinstance(event, ToolCall)]
        expected = [(name, each) for name, each in zip(TOOLS, arguments, strict=False) if name in text]
        if [(call.name, json.loads(call.arguments)) for call in calls] != expected:
            raise NotUnderstood
    return syntax


def _json_values(text: str) -> Iterator[tuple[int, int, Any]]:
    """Yields the start, end and value of each JSON array or object in the text, outermost first."""
    for bracket in re.finditer(r"[\[{]", text):
        try:
            value, end = json.JSONDecoder().raw_decode(text, bracket.start())
        except ValueError:
            continue
        yield bracket.start(), end, value


def _json_call(value: Any) -> JsonCall | None:
    call = value[0] if isinstance(value, list) and value else value
    entries = call.items() if isinstance(call, dict) else ()
    names = [key for key, item in entries if item in TOOLS]
    arguments = [key for key, item in entries if item == dict(ARGUMENTS)]
    return JsonCall(names[0], arguments[0], call is not value) if names and arguments else None


def _with_holes(text: str) -> str:
    for marks, hole in ((TOOLS, NAME), (KEYS, KEY), (IDS, ID)):
        text = re.sub("|".join(marks), hole, text)
    return text


class _CallProber:
    def __init__(self, prober: Prober, single: str) -> None:
        self._prober, self._single, self._atoms = prober, single, prober.atoms

    def syntax(self) -> CallSyntax:
        prober, atoms = self._prober, self._atoms
        self._body = self._find_body()
        double = prober.written(reply("", dict(ARGUMENTS), dict(ARGUMENTS)))
        opening, *separators, closing = self._between_bodies(double if TOOLS[1] in double else self._single)
        closing = prober.up_to_turn_end(closing)
        example = self._example(opening := self._without_empty_spans(opening))
        spoken = self._between_bodies(prober.written(reply(ANSWER, dict(ARGUMENTS))))[0]
        in_text = spoken.partition(ANSWER)[2]
        if ANSWER not in spoken or prober.up_to_turn_end(in_text) != in_text:
            in_text = opening
        separator = separators[0] if separators else ""
        is_own_block = atoms.bare(separator) in (atoms.bare(closing + in_text), atoms.bare(closing + opening))
        is_bare = not atoms.tags(in_text) and not self._is_new(in_text) and in_text == opening
        return CallSyntax(
            self._body,
            self._opening(opening),
            None if is_bare or not in_text.strip() else self._opening(in_text),
            None if is_own_block or not separators else self._open_ended(separator),
            tuple(map(atoms.pattern, self._steps(closing))),
            example,
        )

    def _find_body(self) -> JsonCall | NamedCall:
        text, atoms = self._single, self._atoms
        name_at = text.index(TOOLS[0])
        after_name = name_at + len(TOOLS[0])
        for start, _, value in _json_values(text):
            if start < name_at and (body := _json_call(value)):
                return body
            if start >= after_name and value == dict(ARGUMENTS):
                return NamedCall(self._leading_gap(_with_holes(text[after_name:start])))
        marks = [TOOLS[0], *(str(mark) for pair in ARGUMENTS for mark in pair)]
        found = re.search("(.*?)".join(marks) + "(.*)", text, re.DOTALL)
        if found is None:
            raise NotUnderstood
        lead, assign_string, string_end, assign_other, other_end, _, tail = map(_with_holes, found.groups())
        self._close = close_string = atoms.shared_start(string_end, tail)
        next_key = atoms.after(string_end, close_string)
        empty = _with_holes(self._prober.written(reply("", {})).partition(TOOLS[0])[2])
        after = atoms.shared_start(lead, empty)
        quote = "".join(atoms.bare(close_string)[:1])
        if not quote or atoms.bare(assign_string) != [*atoms.bare(assign_other), quote]:
            padding = assign_string[len(assign_string.rstrip()) :], string_end[: -len(string_end.lstrip())]
            quote, assign_other = "", _general_assign(atoms, assign_string, assign_other)
        else:
            padding, assign_string, close_string = ("", ""), assign_other, atoms.after(close_string, quote)
        keys = [self._open_ended(each) for each in (atoms.after(lead, after), next_key)]
        assigns = [self._leading_gap(each) for each in (assign_string, assign_other)]
        closes = [atoms.pattern(each) for each in (close_string, atoms.before(other_end, next_key))]
        return NamedCall(self._leading_gap(after), Pairs(*keys, *assigns, *closes, quote or None, padding))  # type: ignore[call-arg,arg-type]

    def _between_bodies(self, text: str) -> list[str]:
        """Returns the text around the calls' bodies: the opening, the separators and the closing."""
        if isinstance(self._body, NamedCall) and self._body.pairs:
            first, *others = re.split(f"(?:{'|'.join(TOOLS)}).*?{VALUES[2]}", text, flags=re.DOTALL)
            return [_with_holes(first), *(self._atoms.after(_with_holes(each), self._close) for each in others)]
        pieces, done = [], 0
        for start, end, value in _json_values(text):
            is_body = _json_call(value) if isinstance(self._body, JsonCall) else value == dict(ARGUMENTS)
            if is_body and start >= done:
                pieces.append(re.split("|".join(TOOLS), text[done:start])[0])
                done = end
        return [_with_holes(piece) for piece in (*pieces, text[done:])]

    def _without_empty_spans(self, opening: str) -> str:
        thinking, answer = self._prober.thinking, self._prober.answer
        for delimiter in (*((thinking.open, thinking.close) if thinking else ()), *((answer.open,) if answer else ())):
            opening = self._atoms.after(opening, delimiter.text)
        return opening

    def _example(self, opening: str) -> str:
        text = self._prober.written(reply("", {KEYS[0]: VALUES[0]}))
        first = self._between_bodies(self._single)[0]
        text = self._prober.up_to_turn_end(self._atoms.after(text, first.removesuffix(opening)))
        for mark, word in (
            (TOOLS[0], "tool_name"),
            (KEYS[0], "argument_name"),
            (VALUES[0], "value"),
            (IDS[0], "123456789"),
        ):
            text = text.replace(str(mark), word)
        return text.strip()

    def _is_new(self, text: str) -> bool:
        """Returns whether the text has a tag or a word that a reply without calls lacks."""
        prober, atoms = self._prober, self._atoms
        spans = [span for span in (prober.thinking, prober.answer) if span]
        usual = atoms.bare(" ".join([prober.header, *(span.open.text + " " + span.close.text for span in spans)]))
        return any((atoms.is_tag(atom) or atom.isidentifier()) and atom not in usual for atom in atoms.bare(text))

    def _opening(self, text: str) -> Opening:
        atoms, first = self._atoms, "".join(self._atoms.bare(text)[:1])
        if not first:
            return Opening("", r"[\[\{]" if isinstance(self._body, JsonCall) else "", is_certain=False)
        if atoms.is_tag(first) and self._is_new(first):
            return Opening(
                atoms.pattern(first) + GAP + self._open_ended(atoms.after(text, first)), atoms.pattern(first)
            )
        return Opening(self._open_ended(text), atoms.pattern(text), self._is_new(text))

    def _open_ended(self, text: str) -> str:
        """Returns the text's pattern, allowing trailing white space where the template has some or after a tag."""
        last = "".join(self._atoms.bare(text)[-1:])
        is_loose = last and (text != text.rstrip() or self._atoms.is_tag(last) or last in "[{,")
        return self._atoms.pattern(text) + (GAP if is_loose else "")

    def _leading_gap(self, text: str) -> str:
        first = "".join(self._atoms.bare(text)[:1])
        is_loose = first and (text != text.lstrip() or self._atoms.is_tag(first))
        return (GAP if is_loose else "") + self._atoms.pattern(text)

    def _steps(self, closing: str) -> Iterator[str]:
        """Splits the closing after each tag or bracket, so that text after the calls is never read as part of it."""
        step = ""
        for atom in self._atoms.split(closing):
            step += atom
            if self._atoms.is_tag(atom) or atom.strip() in ")]}>":
                yield step
                step = ""
        if step:
            yield step


def _general_assign(atoms: Atoms, for_string: str, for_number: str) -> str:
    """Returns the text between a key and its value, with a wildcard for any word that names the value's type."""
    pairs = list(zip(atoms.split(for_string), atoms.split(for_number), strict=False))
    if len(pairs) != len(atoms.split(for_number)):
        return for_number
    return "".join(other if other == own or other.strip() == "false" else ANY_WORD for own, other in pairs)
