"""A chat as the API, the page and the command line pass it to the template."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from modules.chat.images import Image

Json = dict[str, Any]


@dataclass(frozen=True)
class Chat:
    """Messages and tools have OpenAI's shapes, but a call's arguments are parsed."""

    messages: Sequence[Json]
    continues: bool = False  # If true, the reply continues the last message instead of answering it.
    tools: Sequence[Json] = ()
    template_options: Mapping[str, Any] = field(default_factory=dict)
    must_call: bool = False
    one_call: bool = False
    images: Mapping[str, Image] = field(default_factory=dict)  # The keys are the images' placeholders in the text.
    # Each note is a text inside a message, with that message's negative index. When truncation drops the message, the
    # note moves to the start of the first turn that is kept.
    notes: Sequence[tuple[int, str]] = ()
