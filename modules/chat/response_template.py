"""Reads the reply format from a tokenizer's `response_template`, which takes priority over probing."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import regex

from modules.chat.syntax import CallSyntax, Delimiter, DescribedCall, JsonCall, Opening, Span, Syntax, escape

_THINKING_FIELDS = ("reasoning_content", "thinking", "reasoning")


def with_response_template(learnt: Syntax, described: Mapping[str, Any]) -> Syntax:
    """Overrides the learnt syntax with the response template. Raises `ValueError` if that is malformed."""
    from transformers.utils.chat_parsing.response_templates import load_response_template

    load_response_template(dict(described))
    fields = described["fields"]
    thinking = next((_span(fields[name], learnt.thinking) for name in _THINKING_FIELDS if name in fields), None)
    answer = _span(fields.get("content", {}), learnt.answer)
    calls = _calls(described, learnt.calls) if _pattern(fields.get("tool_calls", {}), "open") else learnt.calls
    return Syntax(thinking or learnt.thinking, answer or learnt.answer, calls)


def described_calls(body: DescribedCall, text: str, tools: Mapping[str, Any]) -> Iterator[tuple[Any, Any]]:
    """Yields each call's name and arguments, or nothing if the text does not parse."""
    from transformers.utils.chat_parsing import parse_response

    schemas = [{"type": "function", "function": {"name": name, "parameters": each}} for name, each in tools.items()]
    try:
        found = parse_response(text, dict(body.response_template), prefix="", tools=schemas).get("tool_calls")
    except Exception:  # `parse_response` passes on whatever its parsers raise.
        return
    for entry in found if isinstance(found, list) else [found]:
        for call in entry if isinstance(entry, list) else [entry]:
            if isinstance(call, dict) and isinstance(function := call.get("function", call), dict):
                yield function.get("name"), function.get("arguments", {})


def _texts(field: Mapping[str, Any], side: str) -> list[str]:
    given = field.get(side, [])
    return [given] if isinstance(given, str) else given


def _pattern(field: Mapping[str, Any], side: str) -> str:
    either = field.get(f"{side}_pattern") or "|".join(escape(text.strip() or text) for text in _texts(field, side))
    return f"(?:{either})" if either else ""


def _span(field: Mapping[str, Any], learnt: Span | None) -> Span | None:
    """Returns the field's span, or None if the learnt one agrees, because that also has the text around the tags."""
    opening, close = _pattern(field, "open"), _pattern(field, "close")
    if not (opening and close) or (learnt and regex.search(opening, learnt.open.text)):
        return None
    open_text, close_text = (next(iter(_texts(field, side)), "") for side in ("open", "close"))
    return Span(Delimiter(open_text, opening), Delimiter(close_text, close))


def _calls(described: Mapping[str, Any], learnt: tuple[CallSyntax, ...]) -> tuple[CallSyntax, ...]:
    """Returns the call syntaxes. A learnt one that agrees is preferred, because it has a grammar and can stream."""
    field = described["fields"]["tool_calls"]
    pattern, close = _pattern(field, "open"), _pattern(field, "close")
    opening = Opening(pattern, pattern)
    whole = DescribedCall({**described, "fields": {"tool_calls": field}}, close or None)
    if learnt and [name for name, _ in described_calls(whole, learnt[0].example, {})] == ["tool_name"]:
        return learnt
    syntax = CallSyntax(whole, opening, opening)
    if field.get("content") == "json" and _texts(field, "open") and not field.get("content_args"):
        probe = f'{_texts(field, "open")[0]}{{"name": "tool_name", "arguments": {{}}}}'
        if [name for name, _ in described_calls(whole, probe, {})] == ["tool_name"]:
            syntax = dataclasses.replace(syntax, body=JsonCall(), closing=(close,) if close else ())
    return (syntax, *learnt)
