"""A request as the page, the API and the command line make it, and what it becomes before it is queued."""

from collections.abc import Sequence
from dataclasses import dataclass

from modules.chat.chat import Chat
from modules.chat.syntax import ReplyFormat
from modules.sampler_hijack import SamplerInput
from modules.sampling.records import Reporting
from modules.settings import Settings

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
    bans_see_prompt: bool = False  # a banned phrase may begin in the text that the reply goes on with
    logits_after: tuple[int, ...] | None = None  # asks for no reply, but for the logits after this one
    origin: str = "api"

    def length_limit(self, context_size: int) -> int:
        """For prompt and reply together."""
        return min(self.truncation_length or context_size, context_size)


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    text: str
    dropped_tokens: int = 0
    dropped_messages: int = 0
    reply_format: ReplyFormat | None = None


@dataclass(frozen=True)
class Prepared:
    prompt: Prompt
    sampler_input: SamplerInput
    max_tokens: int
    negative_prompt: list[int] | None
    conversation: str
    warnings: tuple[str, ...] = ()
