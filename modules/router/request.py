"""A request as the page, the API and the command line make it, and what it becomes before it is queued."""

from collections.abc import Sequence
from dataclasses import dataclass

from modules.chat.chat import Chat
from modules.chat.images import Size
from modules.chat.syntax import ReplyFormat
from modules.engine.messages import Steering
from modules.loaders.vision import ImageSpan
from modules.sampler_hijack import SamplerInput
from modules.sampling.records import Reporting
from modules.settings import Settings
from modules.text.ban_lines import BanTable

Input = str | Sequence[int] | Chat


@dataclass(frozen=True)
class Request:
    inputs: Sequence[Input]
    settings: Settings
    n: int = 1
    reporting: Reporting = Reporting()
    score_prompt: bool = False
    truncation_length: int | None = None
    truncation_step: float | None = None  # the share of that to drop at once, so that the next prompts begin the same
    counts_dropped: bool = True  # in a long chat that takes a while
    spare_tokens: int = 0  # cuts as if the prompt were this much longer
    context_shift: bool = False
    reads_ahead: bool = False  # asks for no reply, but for the prompt to be cached when the worker has time
    bans_see_prompt: bool = False  # a banned phrase may begin in the text that the reply goes on with
    writes_prose: bool = False  # a word follows the prompt's last line break, and healing may reach over several tokens
    logits_after: tuple[int, ...] | None = None  # asks for no reply, but for the logits after this one
    state_rows: int = 0  # asks for the mean states of so many of the prompt's last tokens, and scores them
    steering: Steering | None = None  # the router makes it from the dials
    bans: BanTable | None = None  # and this from the bans and their lists
    suffix: str = ""  # follows the gap that the reply to a text fills; the model must have tokens for that
    images: tuple[ImageSpan, ...] = ()  # among token ids
    lays_out: Size | None = None  # asks for no reply, but for the layout of an image of this size
    origin: str = "api"  # each origin has caches of its own, since a cache hit would confirm a guess at another's text

    def length_limit(self, context_size: int) -> int:
        """For prompt and reply together."""
        return min(self.truncation_length or context_size, context_size)

    def prompt_limit(self, context_size: int) -> int:
        """Where a prompt is cut, so that the reply has room."""
        limit, max_tokens = self.length_limit(context_size), self.settings.max_tokens
        return limit - max(limit // 4 if max_tokens is None else min(max_tokens, limit // 2), 1)


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    text: str
    dropped_tokens: int = 0
    dropped_messages: int = 0
    reply_format: ReplyFormat | None = None
    images: tuple[ImageSpan, ...] = ()


@dataclass(frozen=True)
class Prepared:
    prompt: Prompt
    sampler_input: SamplerInput
    max_tokens: int
    negative_prompt: list[int] | None
    conversation: str
    warnings: tuple[str, ...] = ()
