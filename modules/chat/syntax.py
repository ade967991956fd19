"""How a model writes its replies, as data that travels to the worker.

A pattern is a regular expression that both `regex` and llguidance can read. It ends with a fixed character, or with
white space, so that a match is final however the text goes on.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

GAP = r"[ \t\r\n]{0,24}"
NAME, KEY = "\ue000", "\ue001"  # in a pattern: the tool's name again, and the argument's key again
WORD = r"[A-Za-z0-9_.:\-]{1,64}"


def escape(text: str) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$/]", r"\\\g<0>", text).replace("\n", r"\n").replace("\r", r"\r")


@dataclass(frozen=True)
class Delimiter:
    text: str  # as the template writes it, with the white space around it
    pattern: str

    @classmethod
    def exactly(cls, text: str) -> "Delimiter":
        return cls(text, escape(text.strip()))


@dataclass(frozen=True)
class Span:
    open: Delimiter
    close: Delimiter


@dataclass(frozen=True)
class Opening:
    pattern: str  # all that comes before the first call's body
    trigger: str  # its start, at which the reader begins to look for a call
    is_certain: bool = True  # the trigger means a call; otherwise only a known tool's name does


@dataclass(frozen=True)
class JsonCall:
    """An object with the name and the arguments, or a list of them."""

    name_key: str = "name"
    arguments_key: str = "arguments"
    is_listed: bool = False


@dataclass(frozen=True)
class Pairs:
    """Arguments as keys and values between delimiters."""

    first_key: str
    next_key: str
    assign_string: str
    assign_other: str
    close_string: str
    close_other: str
    quote: str | None = None  # around a string, if values are literals; otherwise a string stands bare
    padding: tuple[str, str] = ("", "")  # white space around a bare value


@dataclass(frozen=True)
class NamedCall:
    """The name, and then the arguments."""

    after_name: str
    pairs: Pairs | None = None  # without them, the arguments are a JSON object


@dataclass(frozen=True)
class DescribedCall:
    """Known only from a tokenizer's `response_template`, so it is read whole and has no grammar."""

    response_template: Mapping[str, Any]
    close: str | None


@dataclass(frozen=True)
class CallSyntax:
    body: JsonCall | NamedCall | DescribedCall
    opening: Opening  # before any text
    opening_in_text: Opening | None
    separator: str | None = None  # between calls that share their opening and closing
    closing: tuple[str, ...] = ()  # in steps, since the reply may end at any of them
    example: str = ""  # for a template that does not describe the tools itself


@dataclass(frozen=True)
class Syntax:
    thinking: Span | None = None
    answer: Span | None = None  # either delimiter may be empty
    calls: tuple[CallSyntax, ...] = ()  # the model's own first


Section = Literal["start", "thinking", "answer"]


@dataclass(frozen=True)
class ReplyFormat:
    """All that is needed to read the replies to one prompt."""

    syntax: Syntax = Syntax()
    begins: Section = "start"  # where the prompt leaves off
    tools: Mapping[str, Any] = field(default_factory=dict)  # each name with the schema of its arguments
    must_call: bool = False
    one_call: bool = False
    marks: frozenset[int] = frozenset()  # the special tokens in its delimiters, which are read as text
