"""From a request to the token ids that the worker gets. Nothing that fails here is ever queued."""

import dataclasses
import hashlib
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from modules.errors import BadRequest
from modules.extensions.registry import Extensions
from modules.loaders.contract import ModelInfo
from modules.sampler_hijack import Brief
from modules.sampling import stages
from modules.sampling.grammar import GrammarTokens, grammar_source
from modules.sampling.records import Reporting
from modules.settings import Settings
from modules.text.chat_template import Chat, ChatTemplate
from modules.text.decoding import Cursor, Decoder

Input = str | Sequence[int] | Chat


@dataclass(frozen=True)
class Request:
    inputs: Sequence[Input]
    settings: Settings
    n: int = 1
    reporting: Reporting = Reporting()
    score_prompt: bool = False
    truncation_length: int | None = None
    drops_in_steps: bool = False  # leaves out more than it must, so that the next prompts begin the same
    logits_after: tuple[int, ...] | None = None  # asks for no reply, but for the logits after this one
    origin: str = "api"


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    text: str
    dropped_tokens: int = 0
    dropped_messages: int = 0


@dataclass(frozen=True)
class Prepared:
    prompt: Prompt
    brief: Brief
    max_tokens: int
    negative_prompt: list[int] | None
    conversation: str


def _conversation(given: Input, tokens: list[int]) -> str:
    """A chat is known by its first question, and a text by its first tokens."""
    questions = (
        (message for message in given.messages if message["role"] == "user") if isinstance(given, Chat) else iter(())
    )
    return hashlib.blake2b(ascii(next(questions, tokens[:32])).encode(), digest_size=8).hexdigest()


def _too_long(field: str, length: int, limit: int) -> BadRequest:
    problem = f"{length} tokens leave no room for a reply in a context of {limit}; shorten it or set truncation_length"
    return BadRequest(field, problem, "context_length_exceeded")


class Prompter:
    """Does the router's text work for one model."""

    def __init__(self, info: ModelInfo, extensions: Extensions, speculations: Sequence[str]) -> None:
        self._speculations = speculations
        self.info, self.vocabulary, self._extensions = info, info.vocabulary, extensions
        self.template = ChatTemplate(info.vocabulary)
        self._grammar_tokens = GrammarTokens(info.vocabulary)

    def prepare(self, request: Request) -> list[Prepared]:
        settings = request.settings
        stages.in_order(self._extensions.stage_kinds, settings)
        self.check_tokens("logit_bias", list(settings.logit_bias))
        self.check_tokens("custom_token_bans", settings.custom_token_bans)
        if request.score_prompt and self.info.decoder_start:
            raise BadRequest("echo", "an encoder-decoder model cannot score its prompt")
        if settings.speculate not in (None, *self._speculations):
            why = "needs --draft-model" if "lookup" in self._speculations else "needs a model whose cache can go back"
            raise BadRequest("speculate", f"{settings.speculate} {why}")
        grammar = grammar_source(settings, self._grammar_tokens)
        negative = None
        if settings.guidance_scale != 1:
            negative = self._encode(settings.negative_prompt, settings) or self._blank()
            if len(negative) >= self.info.context_size:
                raise _too_long("negative_prompt", len(negative), self.info.context_size)
        return [self._prepare_one(request, given, grammar, negative) for given in request.inputs]

    def check_tokens(self, field: str, tokens: Sequence[int]) -> None:
        size = len(self.vocabulary)
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < size:
                raise BadRequest(field, f"token id {token} is outside the vocabulary, 0 to {size - 1}")

    def prompt(self, request: Request, given: Input) -> Prompt:
        """Shortened if the request allows it, but not yet checked for its length."""
        settings, limit = request.settings, self._limit(request)
        reserved = limit // 4 if settings.max_tokens is None else min(settings.max_tokens, limit // 2)
        most = limit - max(reserved, 1) if request.truncation_length else None
        if isinstance(given, Chat):
            return self._chat_prompt(self._with_changed_input(given, settings), request, most)
        if isinstance(given, str):
            text = self._extensions.change_input(given, settings)
            tokens = self._encode(text, settings)
        else:
            self.check_tokens("prompt", given)
            text, tokens = None, list(given)
        tokens = tokens or self._blank()
        dropped = 0
        if most is not None and len(tokens) > most:
            opening = len(self.vocabulary.opening) if tokens[0] in self.vocabulary.opening else 0
            step = max(most // 4, 1) if request.drops_in_steps else 1
            dropped = min(-((most - len(tokens)) // step) * step, len(tokens) - opening - 1)
            text, tokens = None, tokens[:opening] + tokens[opening + dropped :]
        return Prompt(tokens, Decoder(self.vocabulary, False).decode(tokens) if text is None else text, dropped)

    def _prepare_one(self, request: Request, given: Input, grammar: str | None, negative: list[int] | None) -> Prepared:
        prompt, limit, settings = self.prompt(request, given), self._limit(request), request.settings
        tokens, has_encoder = prompt.tokens, bool(self.info.decoder_start)
        room = limit - (len(self.info.decoder_start) if has_encoder else max(len(tokens), len(negative or ())))
        written = len(request.logits_after or ())
        if len(tokens) > limit or room - written < (settings.max_tokens != 0):
            raise _too_long("messages" if isinstance(given, Chat) else "prompt", len(tokens) + written, limit)
        is_blank = (
            not given.continues or not given.messages[-1]["content"] if isinstance(given, Chat) else not prompt.text
        )
        start, stem = Cursor(at_start=(is_blank or has_encoder) and grammar is None), b""
        if settings.token_healing and not (grammar or has_encoder or is_blank or tokens[-1] in self.vocabulary.special):
            stem = self.vocabulary.token_bytes[tokens[-1]]
            start, tokens = Cursor(in_prompt=len(stem)), tokens[:-1] or self._blank()
        brief = Brief(tokens, 0, start, stem, grammar, request.reporting)
        max_tokens = room if settings.max_tokens is None else min(settings.max_tokens, room)
        return Prepared(prompt, brief, max_tokens, negative, _conversation(given, tokens))

    def _limit(self, request: Request) -> int:
        return min(request.truncation_length or self.info.context_size, self.info.context_size)

    def _encode(self, text: str, settings: Settings) -> list[int]:
        tokens = self.vocabulary.encode_prompt(text, settings.add_bos_token)
        self.check_tokens("prompt", tokens)  # some tokenizers know more tokens than their model
        return tokens

    def _blank(self) -> list[int]:
        """A model cannot start from nothing; it starts from the token that separates documents."""
        return self.vocabulary.tokenizer.encode(self.vocabulary.bos_text)[-1:] or [
            min(self.vocabulary.end_tokens, default=0)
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
        def without_turns_before(index: int) -> Prompt:
            kept = [message for at, message in enumerate(chat.messages) if at >= index or message["role"] == "system"]
            text = self.template.render(dataclasses.replace(chat, messages=kept))
            return Prompt(
                self._encode(text, request.settings) or self._blank(), text, 0, len(chat.messages) - len(kept)
            )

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
