"""Separates a model's thinking and its tool calls from what it says, as the text streams in."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from modules.text.matcher import Matcher

_THINK, _END_THINK = "<think>", "</think>"
_CALL, _END_CALL = "<tool_call>", "</tool_call>"


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON


@dataclass
class Parts:
    thinking: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


def opens_thinking(prompt: str) -> bool:
    return prompt.rstrip().endswith(_THINK)


def _unfinished_tag(text: str, tag: str) -> int:
    """How many of the last characters may be the start of this ASCII tag."""
    matcher = Matcher([tag.encode()])
    return matcher.feed(matcher.start, text[-len(tag) :].encode())[0].depth


class MarkupReader:
    """The parts are the same however the text is cut into pieces.

    A call is JSON with a tool's name and arguments: between tool_call tags, or as the whole reply.
    """

    def __init__(self, is_thinking: bool = False, tool_names: Collection[str] = ()) -> None:
        self._tool_names = tool_names
        self._state: Literal["opening", "thinking", "content", "tagged call", "bare call"]
        self._state = "thinking" if is_thinking else "opening"
        self._text = ""
        self._follows_markup = is_thinking

    def feed(self, text: str, is_last: bool = False) -> Parts:
        self._text += text
        parts = Parts()
        while self._advance(parts, is_last):
            pass
        return parts

    def _advance(self, parts: Parts, is_last: bool) -> bool:
        """True if the state changed, and so there may be more to read."""
        if self._state == "opening":
            return self._open(is_last)
        if self._state == "thinking":
            thinking, closed = self._take_until(_END_THINK, is_last)
            parts.thinking += thinking
            self._state = "opening" if closed else "thinking"
            return closed
        if self._state == "content":
            content, opened = self._take_until(_CALL, is_last or not self._tool_names, bool(self._tool_names))
            parts.content += content
            self._state = "tagged call" if opened else "content"
            return opened
        is_tagged = self._state == "tagged call"
        body, tag, rest = self._text.partition(_END_CALL) if is_tagged else (self._text, "", "")
        if not (tag or is_last):
            return False
        calls = self._calls(body)
        parts.calls += calls
        parts.content += "" if calls else (_CALL if is_tagged else "") + body + tag
        self._text, self._state, self._follows_markup = rest, "opening", bool(calls)
        return bool(rest)

    def _open(self, is_last: bool) -> bool:
        start = self._text.lstrip()
        if start.startswith(_THINK):
            self._text, self._state, self._follows_markup = start.removeprefix(_THINK), "thinking", True
        elif _THINK.startswith(start) and not is_last:
            return False
        else:
            self._text = start if self._follows_markup else self._text
            self._state = "bare call" if self._tool_names and start[:1] in ("{", "[") else "content"
        return True

    def _take_until(self, tag: str, takes_all: bool, looks: bool = True) -> tuple[str, bool]:
        before, found, after = self._text.partition(tag) if looks else (self._text, "", "")
        end = len(before) if found or takes_all else len(before) - _unfinished_tag(before, tag)
        self._text = after if found else before[end:]
        return before[:end], bool(found)

    def _calls(self, body: str) -> list[ToolCall]:
        """Empty unless all of it is calls of known tools."""
        try:
            value = json.loads(body, strict=False)
        except (ValueError, RecursionError):
            return []
        calls = []
        for entry in value if isinstance(value, list) else [value]:
            if (
                not isinstance(entry, dict)
                or not isinstance(entry.get("name"), str)
                or entry["name"] not in self._tool_names
            ):
                return []
            arguments = entry.get("arguments", entry.get("parameters", {}))
            calls.append(
                ToolCall(
                    entry["name"],
                    arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False),
                )
            )
        return calls
