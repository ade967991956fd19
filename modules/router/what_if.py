"""Runs any settings on one position's logits, which the model computes once."""

import asyncio
import dataclasses
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from modules.engine.messages import Steering
from modules.errors import BadRequest, GenerationFailed
from modules.extensions.registry import ScriptVersion
from modules.loaders.batch import ControlVector
from modules.loaders.contract import Logits
from modules.loaders.vision import ImageSpan
from modules.router.loaded_model import LoadedModel
from modules.router.request import Prepared, Request
from modules.router.router import Router
from modules.sampler_hijack import Sampler
from modules.sampling.processor import DeadEnd, EndReply
from modules.sampling.records import Reporting, StageTrace
from modules.sampling.trace import SHOWN
from modules.settings import Settings
from modules.text.decoding import Cursor, Decoder

_POSITIONS_KEPT = 16


@dataclass(frozen=True)
class _Position:
    origin: str
    prompt: tuple[int, ...]
    reply: tuple[int, ...]
    control: ControlVector | None
    images: tuple[ImageSpan, ...] = ()


@dataclass(frozen=True)
class Outcome:
    token: int  # the one that these settings and this seed choose
    trace: list[StageTrace]
    cursor: Cursor
    used_model: bool


class WhatIf:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._made_for: tuple[LoadedModel, tuple[ScriptVersion, ...]] | None = None
        self._sampler: Sampler | None = None
        self._logits: OrderedDict[_Position, Logits] = OrderedDict()

    async def ask(
        self, request: Request, reply: Sequence[int] = (), shown: int = SHOWN, taken_back: Sequence[int] = ()
    ) -> Outcome:
        """About the position after the request's prompt and `reply`, at which bans have `taken_back` some tokens."""
        model = self._router.model
        if self._sampler is None or self._made_for != (model, model.extensions.script_versions):
            self._made_for = model, model.extensions.script_versions
            self._sampler = Sampler(model.vocabulary, model.extensions.stage_kinds)
            self._logits.clear()
        sampler = self._sampler
        model.vocabulary.check_tokens("reply_tokens", reply)
        steered, [one] = await self._router.prepare(request, model)
        control = ControlVector.of(steered.steering.directions, 0) if steered.steering else None
        prompts = (one.sampler_input.prompt, one.negative_prompt)
        keys = [_Position(request.origin, tuple(prompt), tuple(reply), control) for prompt in prompts if prompt]
        keys[0] = dataclasses.replace(keys[0], images=one.prompt.images)
        keys += [dataclasses.replace(keys[0], control=None)] if control else []
        used_model = any(key not in self._logits for key in keys)
        rows = [(await self._logits_at(key)).copy() for key in keys]
        token, trace = await asyncio.to_thread(
            self._run, sampler, request.settings, one, reply, rows, shown, taken_back
        )
        decoder, cursor = Decoder(model.vocabulary), one.sampler_input.start
        for earlier in reply:
            _, cursor = decoder.step(cursor, earlier)
        return Outcome(token, trace, cursor, used_model)

    async def _logits_at(self, position: _Position) -> Logits:
        if position in self._logits:
            self._logits.move_to_end(position)
            return self._logits[position]
        settings = self._router.extensions.settings_model(max_tokens=0)
        steering = Steering(position.control.directions) if position.control else None
        request = Request(
            [position.prompt],
            settings,
            origin=position.origin,
            logits_after=position.reply,
            steering=steering,
            images=position.images,
        )
        with await self._router.start(request) as generation:
            await generation.whole()
        logits = generation.replies[0].latest.logits
        if logits is None:
            raise BadRequest("prompt", "the request was stopped before its logits were ready")
        self._logits[position] = logits
        if len(self._logits) > _POSITIONS_KEPT:
            self._logits.popitem(last=False)
        return logits

    @staticmethod
    def _run(
        sampler: Sampler,
        settings: Settings,
        one: Prepared,
        reply: Sequence[int],
        rows: list[Logits],
        shown: int,
        taken_back: Sequence[int],
    ) -> tuple[int, list[StageTrace]]:
        chain = sampler.chain(settings, dataclasses.replace(one.sampler_input, reporting=Reporting(trace=True)))
        for token in reply:
            chain.accept(token)
        if bans := chain.phrase_bans:
            for token in taken_back:
                bans.ban(len(reply), [token])
        try:
            return chain.preview(shown, *rows)
        except (DeadEnd, EndReply, GenerationFailed) as ending:
            raise BadRequest("settings", f"they allow no token here: {ending}") from None
