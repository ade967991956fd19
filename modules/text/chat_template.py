"""Renders a chat as a prompt. A template comes with the model, so it runs in a sandbox."""

import json
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from modules.errors import BadRequest
from modules.text.vocabulary import Vocabulary

Message = Mapping[str, Any]

_PLAIN_TRANSCRIPT = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n\n{% endfor %}Assistant:"
)


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    continues: bool = False  # the reply goes on with the last message instead of answering it
    tools: Sequence[Mapping[str, Any]] = ()
    template_options: Mapping[str, Any] = field(default_factory=dict)


class _GenerationTag(Extension):
    """Some templates mark the assistant's words for training; the mark means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._source = vocabulary.chat_template or _PLAIN_TRANSCRIPT
        self._compiled: jinja2.Template | None = None
        # A model with no template has no token that ends a turn either.
        self.stop_strings: tuple[str, ...] = () if vocabulary.chat_template else ("\nUser:",)
        self._environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        self._environment.filters["tojson"] = _to_json
        self._environment.globals.update(
            raise_exception=_refuse,
            strftime_now=lambda pattern: datetime.now().strftime(pattern),
            bos_token=vocabulary.bos_text,
            eos_token=vocabulary.eos_text,
        )

    @property
    def knows_tools(self) -> bool:
        return "tools" in self._source

    def render(self, chat: Chat) -> str:
        if not chat.continues:
            return self._render(chat, chat.messages)
        *earlier, last = chat.messages
        mark = f"MARK{uuid.uuid4().hex}"  # the template alone knows what closes a turn, so cut before that
        prompt, found, _ = self._render(chat, [*earlier, {**last, "content": last["content"] + mark}]).partition(mark)
        if not found:
            raise BadRequest("messages", "the model's chat template leaves out the message to be continued")
        return prompt

    def _render(self, chat: Chat, messages: Sequence[Message]) -> str:
        variables = {"messages": messages, "add_generation_prompt": not chat.continues, "tools": chat.tools or None}
        try:
            # Compiled on first use, so that a broken template leaves raw prompts working.
            self._compiled = self._compiled or self._environment.from_string(self._source)
            return self._compiled.render({**chat.template_options, **variables})
        except Exception as error:
            raise BadRequest("messages", f"the model's chat template failed: {error}") from error
