"""Everything that an extension's `script.py` may import from Tiller. See docs/extensions.md."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel, create_model

from modules.sampling.candidates import Candidates, SamplerCandidates
from modules.sampling.processor import Context, EndReply, Processor, SamplerContext
from modules.settings import Settings

if TYPE_CHECKING:
    from fastapi import APIRouter

__all__ = [
    "Candidates",
    "Context",
    "EndReply",
    "Extension",
    "Panel",
    "Processor",
    "Stage",
    "TextFilter",
    "TransformersProcessor",
    "run_stages",
]


@dataclass(frozen=True, kw_only=True)
class Stage:
    """A sampler stage. Its callables get the request's settings, the extension's own among them."""

    name: str
    build: Callable[[Any, Context], Processor]
    is_on: Callable[[Any], bool] = lambda settings: True
    after: str = "dry"  # By default, the stage runs after this one.
    in_greedy: bool = True


class TextFilter(Protocol):
    """Changes one reply as it is written. It is fed one token's text at a time, streamed or not."""

    def feed(self, text: str) -> str:
        """Returns the text to send now; it may keep some back."""

    def flush(self) -> str:
        """Returns what it kept back, when the reply ends."""


@dataclass(frozen=True, kw_only=True)
class Panel:
    """What a panel gets from the page."""

    controls: dict[str, Any]  # This maps each setting to its Gradio component.
    saved_texts: Callable[[], list[str]]  # This returns the text of every chat message and notebook.


@dataclass(frozen=True, kw_only=True)
class Extension:
    """An extension's hooks and settings. `script.py` assigns one to the name `extension`."""

    settings: type[BaseModel] | None = None  # Every field needs a default.
    stages: Sequence[Stage] = ()
    change_input: Callable[[str, Any], str] | None = None
    change_output: Callable[[Any], TextFilter | None] | None = None
    panel: Callable[[Panel], None] | None = None
    # This gets a text or a list of messages, and returns the same kind.
    change_prompt: Callable[[Any, Any], Any] | None = None
    routes: Callable[["APIRouter"], None] | None = None


class TransformersProcessor(Processor):
    """Runs a transformers `LogitsProcessor` as a stage."""

    def __init__(self, processor: Callable[[Any, Any], Any], context: Context) -> None:
        self._processor, self._context = processor, context

    def apply(self, candidates: Candidates) -> None:
        import torch

        scores = np.full((1, len(self._context.token_bytes)), -np.inf, np.float32)
        scores[0, candidates.ids] = candidates.logits
        tokens = torch.from_numpy(self._context.tokens.astype(np.int64))[None]
        candidates.set_logits(self._processor(tokens, torch.from_numpy(scores))[0].numpy()[candidates.ids])


def run_stages(
    extension: Extension,
    logits: ArrayLike,
    settings: Mapping[str, Any] | None = None,
    *,
    prompt: Sequence[int] = (),
    reply: Sequence[int] = (),
    token_bytes: Sequence[bytes] | None = None,
) -> NDArray[np.float32]:
    """Returns the logits at the position after `reply`, once the extension's enabled stages have run. For tests."""
    bases: Any = (extension.settings, Settings) if extension.settings else Settings
    chosen = create_model("Settings", __base__=bases, __cls_kwargs__={"extra": "forbid"})(**(settings or {}))
    given = np.array(logits, np.float32)
    texts = token_bytes or [str(token).encode() for token in range(len(given))]
    context = SamplerContext(prompt, texts, frozenset(), (chosen.seed, 0))
    stages = [each for each in extension.stages if each.is_on(chosen) and (each.in_greedy or not chosen.greedy)]
    processors = [stage.build(chosen, context) for stage in stages]
    for token in reply:
        context.append(token)
        for processor in processors:
            processor.accept(token)
    candidates, result = SamplerCandidates(np.arange(len(given), dtype=np.int32), given), np.full_like(given, -np.inf)
    for processor in processors:
        processor.apply(candidates)
    result[candidates.ids] = candidates.logits
    return result
