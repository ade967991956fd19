"""Keeps a special token's name as plain text when it is typed into a chat.

A separator is inserted into the name before the chat is rendered. The prompt is then split at the separators, and each
piece is tokenised on its own.
"""

import dataclasses
import re
import uuid
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

from modules.chat.chat import Chat, Json


class SpecialNames:
    def __init__(self, names: Collection[str], allowed_in_replies: Collection[str]) -> None:
        self._names, self._allowed_in_replies = {name for name in names if len(name) > 1}, allowed_in_replies
        # The separator is random, so nobody can type it, and alphanumeric, so no template changes it.
        self.separator = f"Z{uuid.uuid4().hex}"

    def split(self, chat: Chat) -> Chat:
        messages = [self._message(message) for message in chat.messages]
        return dataclasses.replace(chat, messages=messages, tools=self._split(chat.tools, self._all))

    def _message(self, message: Json) -> Json:
        own = ("content", "reasoning_content") if message["role"] == "assistant" else ()
        return {key: self._split(value, self._foreign if key in own else self._all) for key, value in message.items()}

    def _split(self, value: Any, names: re.Pattern[str]) -> Any:
        if isinstance(value, str):
            while (separated := names.sub(self._with_separator, value)) != value:  # One name may contain another.
                value = separated
            return value
        if isinstance(value, Mapping):
            return {self._split(key, names): self._split(item, names) for key, item in value.items()}
        return [self._split(item, names) for item in value] if isinstance(value, list | tuple) else value

    def _with_separator(self, name: re.Match[str]) -> str:
        return name[0][0] + self.separator + name[0][1:]

    @cached_property
    def _all(self) -> re.Pattern[str]:
        return self._any_of(self._names)

    @cached_property
    def _foreign(self) -> re.Pattern[str]:
        return self._any_of(self._names.difference(self._allowed_in_replies))

    def _any_of(self, names: Collection[str]) -> re.Pattern[str]:
        return re.compile("|".join(re.escape(name) for name in sorted(names) if not name.isalnum()) or "(?!)")
