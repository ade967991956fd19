"""The events that parsing a reply produces."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Thinking:
    text: str


@dataclass(frozen=True)
class Content:
    text: str
    offset: int  # The text begins at this offset in the reply.


@dataclass(frozen=True)
class CallBegun:
    name: str


@dataclass(frozen=True)
class Arguments:
    """The next piece of the current call's JSON arguments."""

    text: str


@dataclass(frozen=True)
class ToolCall:
    """The current call is complete."""

    name: str
    arguments: str  # The arguments are JSON text.


@dataclass(frozen=True)
class CallBroken:
    """The current call was cut off or malformed. Its text follows as content."""


Event = Thinking | Content | CallBegun | Arguments | ToolCall | CallBroken
