"""All that passes between the router and the worker."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from modules.chat.images import Size
from modules.errors import GenerationFailed, TillerError, TooCostly
from modules.extensions.registry import ScriptVersion
from modules.loaders.batch import States
from modules.loaders.contract import Loader, Logits, ModelInfo
from modules.loaders.options import LoadOptions
from modules.loaders.vision import ImageLayout, ImageSpan
from modules.sampler_hijack import SamplerInput
from modules.sampling.records import Pass, Record

logger = logging.getLogger(__name__)

_OUT_OF_MEMORY = (
    "This request does not fit in memory. Shorten it, lower --ctx-size, --parallel or --cache-size, "
    "or load a smaller or quantised model."
)


@dataclass(frozen=True)
class Load:
    """The worker's first message. Unloading is the end of its process."""

    open_model: Callable[[LoadOptions], Loader]
    options: LoadOptions
    extensions: tuple[ScriptVersion, ...] = ()


@dataclass(frozen=True, eq=False)
class Steering:
    directions: States
    prompt_tokens: int = 1  # it begins so many before the reply


@dataclass(frozen=True)
class Submit:
    request: int  # never reused
    settings: dict[str, Any]
    sampler_input: SamplerInput
    max_tokens: int
    negative_prompt: list[int] | None = None
    score_prompt: bool = False
    logits_after: tuple[int, ...] | None = None  # asks for the logits that follow this reply
    conversation: str = ""  # the same for prompts that are likely to share a prefix
    may_shift: bool = False
    is_background: bool = False  # it runs only while nothing else does, and reports how far its prompt is read
    steering: Steering | None = None
    state_rows: int = 0  # asks for the mean states of so many of the prompt's last tokens
    extensions: tuple[ScriptVersion, ...] | None = None  # the worker takes these up, if it has others
    images: tuple[ImageSpan, ...] = ()  # in the prompt
    owner: int = -1  # the same for all replies to one request, which share its turn
    is_urgent: bool = False  # somebody at the page waits for it
    lays_out: Size | None = None  # asks for nothing but the layout of an image of this size
    cache_salt: str = ""  # only requests with the same salt share anything that is cached


@dataclass(frozen=True)
class Abort:
    request: int


@dataclass(frozen=True)
class Ready:
    info: ModelInfo
    speculations: tuple[str, ...]  # the methods that this model can use
    can_shift: bool = False
    state_shape: tuple[int, int] | None = None


@dataclass(frozen=True)
class LoadFailed:
    error: TillerError


@dataclass(frozen=True)
class Ending:
    reason: Literal["stop", "length", "cancelled", "error"]
    detail: str | None = None
    field: str | None = None  # of the request, if an error is its fault

    @classmethod
    def from_error(cls, error: Exception) -> "Ending":
        if isinstance(error, TooCostly):
            return cls("error", error.problem, error.field)
        if isinstance(error, TillerError):
            return cls("error", str(error))
        if isinstance(error, MemoryError):
            return cls("error", _OUT_OF_MEMORY)
        logger.error("A request failed", exc_info=error)
        return cls("error", f"Generation failed: {type(error).__name__}: {error}")

    def as_error(self) -> GenerationFailed:
        return GenerationFailed(self.detail) if self.field is None else TooCostly(self.field, str(self.detail))


@dataclass(slots=True)
class Output:
    """One request's news from one step. Its tokens are final."""

    request: int
    tokens: list[int] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    prompt_records: list[Record] = field(default_factory=list)
    end_record: Record | None = None
    passes: list[Pass] = field(default_factory=list)
    cached_tokens: int = 0
    moved_tokens: int | None = None  # of those; None if the reply rests on nothing that was ever moved
    drafted_tokens: int = 0  # so far, like the next two
    accepted_tokens: int = 0
    model_passes: int = 0
    logits: Logits | None = None
    states: States | None = None
    layout: ImageLayout | None = None
    ending: Ending | None = None


@dataclass(frozen=True)
class StepOutput:
    outputs: list[Output]
    running: int
    waiting: int
    cache_used: int  # in tokens
    cache_size: int
