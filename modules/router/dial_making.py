"""Makes a dial's control vector by ordinary requests, so that other replies go on meanwhile."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from modules.chat.chat import Chat
from modules.engine.messages import GetHiddenStates, Steering
from modules.errors import BadRequest, GenerationFailed
from modules.loaders.batch import States
from modules.router.generation import Generation
from modules.router.loaded_model import LoadedModel
from modules.router.reply import Reply
from modules.router.request import Request
from modules.store.dials import Passages

VERSION = 2  # The version is part of the cache key, so raise it when the method changes.
_OPENINGS = (
    "The morning was",
    "She looked at him and",
    "I think that",
    "The house felt",
    "It was a",
    'He said, "This is',
    "When they arrived, the",
    "Life here is",
    "The letter made her",
    "Outside, everything",
    "We all",
    "In the end it was so",
)
_CALIBRATION_TEXT = (
    "The bus reached the town at four. Anna took her bag and walked to the house where her brother lived. It was "
    "a while since she had seen him, and she wondered what he would say. The street looked much as she remembered it. "
    "When he opened the door, she"
)
_LONGEST_PASSAGE = 200  # tokens
_DIVERGENCE = 0.14  # the KL divergence per token that a dial causes at a strength of 1


class Words(NamedTuple):
    toward: str
    away_from: str


class DialMaker:
    def __init__(self, model: LoadedModel, start: Callable[[Request], Awaitable[Generation]], owner: str) -> None:
        self._model, self._start = model, start
        settings = model.extensions.settings_model(max_tokens=0, seed=0)
        self._plain = Request(model, [], settings=settings, origin=f"{owner} dial")

    async def make(self, definition: Words | Passages) -> States:
        sides = await asyncio.to_thread(
            lambda: [self._probes(side) for side in (definition.toward, definition.away_from)]
        )
        toward, away = [np.mean([reply.latest.states for reply in await self._run(side)], 0) for side in sides]  # type: ignore[arg-type]
        layers = slice(len(toward) // 3, max(len(toward) * 3 // 4, 1))
        directions = np.zeros_like(toward)
        # The layers' additions accumulate in the residual stream, so each layer gets only its share.
        directions[layers] = (toward - away)[layers] / len(toward[layers])
        if not directions.any():
            raise BadRequest("dials", "the model sees no difference between the two sides")
        return directions * np.float32(await self._calibration(directions))

    def _probes(self, side: str | Sequence[str]) -> list[Request]:
        if isinstance(side, str):
            order = f"Write in an extremely {side} way." if side else "Write."
            return [replace(self._answer(order, opening), task=GetHiddenStates(1)) for opening in _OPENINGS]
        return [self._answer("Write a passage.", passage) for passage in side]

    def _answer(self, order: str, text: str) -> Request:
        """Asks for the hidden states of `text`, as the start of a chat's answer to `order`."""
        chat = Chat([{"role": "user", "content": order}, {"role": "assistant", "content": text[:4000]}], continues=True)
        tokens, own = self._model.prompts.build(self._plain, chat).tokens, self._model.prompts.count(text[:4000])
        rows = max(min(own, _LONGEST_PASSAGE, len(tokens) - 1), 1)
        return replace(self._plain, inputs=[tokens[: max(len(tokens) - own, 1) + rows]], task=GetHiddenStates(rows))

    async def _calibration(self, directions: States) -> float:
        """Returns the factor by which to scale the directions so that their KL divergence is `_DIVERGENCE`.

        A text is scored with the vector added and subtracted. The linear effects cancel, which leaves the divergence.
        """
        text = await asyncio.to_thread(self._answer, "Write a story.", _CALIBRATION_TEXT)
        assert isinstance(text.task, GetHiddenStates)
        [plain], factor = await self._run([text]), 1.0
        for _ in range(3):
            steerings = (Steering(directions * np.float32(sign * factor), text.task.last_tokens) for sign in (1, -1))
            replies = await self._run([replace(text, steering=each) for each in steerings])
            divergence = _likelihood(plain) - sum(map(_likelihood, replies)) / 2
            factor *= (change := math.sqrt(_DIVERGENCE / max(divergence, _DIVERGENCE / 9)))
            if 0.8 < change < 1.25:
                break
        return factor

    async def _run(self, requests: Sequence[Request]) -> list[Reply]:
        with ExitStack() as running:
            generations = [running.enter_context(await self._start(request)) for request in requests]
            for generation in generations:
                await generation.whole()
        replies = [generation.replies[0] for generation in generations]
        if any(reply.latest.states is None for reply in replies):
            raise GenerationFailed("The making of the dial was stopped.")
        return replies


def _likelihood(reply: Reply) -> float:
    return float(np.mean([record.logprob for record in reply.prompt_records]))
