"""What a reply is read into."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Thinking:
    text: str


@dataclass(frozen=True)
class Content:
    text: str
    offset: int  # where it begins in the reply's text


@dataclass(frozen=True)
class CallBegun:
    name: str


@dataclass(frozen=True)
class Arguments:
    """The next piece of the begun call's JSON."""

    text: str


@dataclass(frozen=True)
class ToolCall:
    """The begun call is complete."""

    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class CallBroken:
    """The begun call was cut off or malformed. Its text follows as content."""


Event = Thinking | Content | CallBegun | Arguments | ToolCall | CallBroken
