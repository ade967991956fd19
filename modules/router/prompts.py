"""From a text, token ids or a chat to a prompt's tokens, shortened if the request allows it."""

import dataclasses
from bisect import bisect_left

from modules.chat import effort
from modules.chat.chat import Chat
from modules.chat.format import ChatFormat
from modules.extensions.registry import Extensions
from modules.loaders.contract import ModelInfo
from modules.router.request import Input, Prompt, Request
from modules.settings import Settings, own_value
from modules.text.decoding import Decoder


class PromptBuilder:
    def __init__(self, info: ModelInfo, extensions: Extensions, chat_format: ChatFormat) -> None:
        self._vocabulary, self._context_size, self._extensions = info.vocabulary, info.context_size, extensions
        self.chat_format = chat_format

    def build(self, request: Request, given: Input) -> Prompt:
        """Not yet checked for its length."""
        settings, limit = request.settings, request.length_limit(self._context_size)
        reserved = limit // 4 if settings.max_tokens is None else min(settings.max_tokens, limit // 2)
        most = limit - max(reserved, 1) if request.truncation_length else None
        if isinstance(given, Chat):
            return self._chat_prompt(self._with_changed_input(given, settings), request, most)
        if isinstance(given, str):
            text = self._extensions.change_input(given, settings)
            tokens = self.encode(text, settings)
        else:
            self._vocabulary.check_tokens("prompt", given)
            text, tokens = None, list(given)
        tokens = tokens or self.blank()
        dropped = 0
        if most is not None and len(tokens) > most:
            opening = len(self._vocabulary.opening) if tokens[0] in self._vocabulary.opening else 0
            step = max(most // 4, 1) if request.drops_in_steps else 1
            dropped = min(-((most - len(tokens)) // step) * step, len(tokens) - opening - 1)
            text, tokens = None, tokens[:opening] + tokens[opening + dropped :]
        return Prompt(tokens, Decoder(self._vocabulary, False).decode(tokens) if text is None else text, dropped)

    def encode(self, text: str | list[str], settings: Settings) -> list[int]:
        tokens = self._vocabulary.encode_prompt(text, settings.add_bos_token)
        self._vocabulary.check_tokens("prompt", tokens)  # some tokenizers know more tokens than their model
        return tokens

    def blank(self) -> list[int]:
        """A model cannot start from nothing; it starts from the token that separates documents."""
        return self._vocabulary.tokenizer.encode(self._vocabulary.bos_text)[-1:] or [
            min(self._vocabulary.end_tokens, default=0)
        ]

    def _with_changed_input(self, chat: Chat, settings: Settings) -> Chat:
        messages = [
            {**message, "content": self._extensions.change_input(message["content"], settings)}
            if message["role"] == "user"
            else message
            for message in chat.messages
        ]
        return dataclasses.replace(chat, messages=messages)

    def _chat_prompt(self, chat: Chat, request: Request, most: int | None) -> Prompt:
        settings, chat_format = request.settings, self.chat_format.for_chat(chat)
        options = effort.template_options(chat_format, settings) | dict(chat.template_options)

        def without_turns_before(index: int) -> Prompt:
            kept = [message for at, message in enumerate(chat.messages) if at >= index or message["role"] == "system"]
            shorter = dataclasses.replace(chat, messages=kept, template_options=options)
            rendered = chat_format.render(shorter, own_value(settings, "split_special_tokens"))
            tokens = self.encode(rendered.pieces, settings) or self.blank()
            return Prompt(tokens, rendered.text, 0, len(chat.messages) - len(kept), rendered.reply)

        whole = without_turns_before(0)
        turns = [at for at, message in enumerate(chat.messages) if message["role"] == "user"]
        if most is None or len(whole.tokens) <= most or not turns:
            return whole
        first = bisect_left(turns, True, hi=len(turns) - 1, key=lambda at: len(without_turns_before(at).tokens) <= most)
        if request.drops_in_steps:
            step = 1 << max((len(turns) - first).bit_length() - 3, 0)
            first = min(-(-first // step) * step, len(turns) - 1)
        prompt = without_turns_before(turns[first])
        return dataclasses.replace(prompt, dropped_tokens=len(whole.tokens) - len(prompt.tokens))
