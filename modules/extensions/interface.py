"""Everything that an extension's `script.py` may import from Tiller. See docs/extensions.md."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from pydantic import BaseModel

from modules.sampling.candidates import Candidates
from modules.sampling.processor import Context, EndReply, Processor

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
]


@dataclass(frozen=True, kw_only=True)
class Stage:
    """A sampler stage. Its callables get the request's settings, the extension's own among them."""

    name: str
    build: Callable[[Any, Context], Processor]
    is_on: Callable[[Any], bool] = lambda settings: True
    after: str = "dry"  # its predecessor in the default order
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

    controls: dict[str, Any]  # each setting's Gradio component
    saved_texts: Callable[[], list[str]]  # every chat message and notebook


@dataclass(frozen=True, kw_only=True)
class Extension:
    """`script.py` assigns one to the name `extension`."""

    settings: type[BaseModel] | None = None  # every field needs a default
    stages: Sequence[Stage] = ()
    change_input: Callable[[str, Any], str] | None = None
    change_output: Callable[[Any], TextFilter | None] | None = None
    panel: Callable[[Panel], None] | None = None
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
