"""Takes requests from the page, the API and the command line, and routes the worker's tokens back."""

import asyncio
import dataclasses
import itertools
import logging
import secrets
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from modules.chat.chat import Chat
from modules.chat.images import Size
from modules.chat.reader import ReplyReader
from modules.chat.stops import AnswerStops, TextStops
from modules.engine.messages import Abort, Ending, Load, Ready, StepOutput, Submit
from modules.errors import BadRequest, GenerationFailed, Overloaded, Unavailable
from modules.extensions.registry import Extensions
from modules.loaders.contract import ModelInfo
from modules.loaders.vision import ImageLayout
from modules.progress import Progress
from modules.router.dials import Dials
from modules.router.generation import Generation
from modules.router.link import Link, Listener
from modules.router.loaded_model import LoadedModel
from modules.router.preprocessing import prepare
from modules.router.prompt_images import ImageReader, UnknownSizes
from modules.router.prompts import MOST_COUNTED
from modules.router.reply import Reply
from modules.router.request import Prepared, Prompt, Request
from modules.router.statistics import Statistics
from modules.router.supervisor import State, Supervisor
from modules.sampler_hijack import SamplerInput
from modules.store.ban_lists import BanLists
from modules.store.dials import SavedDials
from modules.text.decoding import Decoder
from modules.text.matcher import Matcher

logger = logging.getLogger(__name__)

MOST_WAITING = 256
_MOST_LAYOUTS = 4096
_SWITCHED = "The model was switched; send the request again."

Result = TypeVar("Result")


class Router:
    """Lives on one event loop."""

    def __init__(
        self,
        connect: Callable[[Load, Listener], Link],
        extensions: Extensions,
        data_folder: Path,
        parallel: int = 8,
        hang_seconds: float = 300,
    ) -> None:
        self.extensions, self._parallel = extensions, parallel
        self.dials = Dials(SavedDials(data_folder / "dials"), self.start)
        self.ban_lists = BanLists(data_folder / "bans")
        self.images = ImageReader()
        self.statistics = Statistics()
        self.progress: Progress | None = None  # of a model that is loading
        self.on_change: Callable[[], None] = lambda: None  # of the state, the progress or the statistics
        self._supervisor = Supervisor(connect, self, hang_seconds)
        self._model: LoadedModel | None = None
        self._template_for: Callable[[str], str | None] = lambda name: None
        self.last_used = time.monotonic()
        self._refusal: str | None = None
        self._ids = itertools.count()
        self._live: dict[int, tuple[Generation, Reply]] = {}
        self._outlived_a_worker: set[int] = set()

    @property
    def state(self) -> State:
        return self._supervisor.state

    @property
    def problem(self) -> str | None:
        """Why its state is `failed`."""
        return self._supervisor.problem

    @property
    def model(self) -> LoadedModel:
        """Raises `Unavailable` if there is none."""
        if self._model is None or self.state not in ("ready", "restarting"):
            waiting = "The model is still loading." if self.state == "loading" else "No model is loaded."
            raise Unavailable(self.problem or waiting)
        return self._model

    @property
    def generations(self) -> list[Generation]:
        return list(dict.fromkeys(generation for generation, _ in self._live.values()))

    @property
    def is_answering(self) -> bool:
        return any(not generation.request.reads_ahead for generation in self.generations)

    async def load(self, load: Load, template_for: Callable[[str], str | None] = lambda name: None) -> ModelInfo:
        """`template_for` gives the chat template that replaces a model's own, once its name is known."""
        self._forget_model()
        self._template_for = template_for
        info = await self._supervisor.load(load)
        await asyncio.to_thread(getattr, self._model, "prompts", None)
        return info

    async def unload(self, why: str = "The model was unloaded") -> None:
        """Returns when its memory is free."""
        self._supervisor.unload(why)
        self._forget_model()
        await self._supervisor.freed()

    def _forget_model(self) -> None:
        if self._model is not None:
            self._model.check_grammars.close()
        self._model = None

    def suspend(self) -> None:
        """Frees the worker's memory until the next request."""
        self._supervisor.suspend()
        self.statistics.note_step(StepOutput([], 0, 0, 0, 0))

    def use_extensions(self, extensions: Extensions) -> None:
        """From the next request on."""
        self.extensions.adopt(extensions)
        self._supervisor.restart_with(extensions.script_versions)

    def refuse_new(self, why: str) -> None:
        self._refusal = why

    async def start(self, request: Request) -> Generation:
        """Checks and queues a request."""
        if self._refusal is not None:
            raise Unavailable(self._refusal)
        model = self.model
        self._check_queue(request)
        request, prepared = await self.prepare(request, model)
        replies = await asyncio.to_thread(self._replies, request, prepared, model)
        if model is not self.model:
            raise Unavailable(_SWITCHED)
        return self._queue(request, prepared, replies, model)

    def _queue(
        self, request: Request, prepared: list[Prepared], replies: list[Reply], model: LoadedModel
    ) -> Generation:
        self._check_queue(request)
        generation = Generation(request, model.info, prepared, replies, self._on_end)
        self._live.update({reply.submit.request: (generation, reply) for reply in replies})
        self._supervisor.send([reply.submit for reply in replies])
        return generation

    async def prepare(self, request: Request, model: LoadedModel) -> tuple[Request, list[Prepared]]:
        """The request comes back with its seed, its bans and its dials' vector."""
        request, prepared = await self.building(self._prepared, request, model)
        if not (request.steering or request.reads_ahead):
            steering = await self.dials.steering(model, request.settings.dials, request.origin)
            request = dataclasses.replace(request, steering=steering)
        return request, prepared

    async def prompt(self, request: Request) -> Prompt:
        """Its first, even if it is far too long for the context."""
        return await self.building(self.model.prompts.build, request, request.inputs[0], MOST_COUNTED)

    async def building(self, function: Callable[..., Result], *arguments: object) -> Result:
        """Runs what builds a prompt, in a thread; and again once the worker has laid out its images."""
        model = self.model
        while model is self.model:
            try:
                return await asyncio.to_thread(function, *arguments)
            except UnknownSizes as unknown:
                if len(model.image_layouts) > _MOST_LAYOUTS:
                    model.image_layouts.clear()
                for size in unknown.sizes if model is self.model else ():
                    model.image_layouts[size] = await self._lay_out(size, model)
        raise Unavailable(_SWITCHED)

    async def _lay_out(self, size: Size, model: LoadedModel) -> ImageLayout:
        request = Request([()], self.extensions.settings_model(), lays_out=size)
        prepared = [Prepared(Prompt([], ""), SamplerInput([]), 0, None, str(size))]
        with self._queue(request, prepared, self._replies(request, prepared, model), model) as asking:
            try:
                await asking.whole()
            except GenerationFailed as error:
                raise BadRequest("messages", str(error).removeprefix("messages: "), "invalid_image") from None
        if (layout := asking.replies[0].latest.layout) is None:
            raise BadRequest("messages", "the request was stopped before its images were read")
        return layout

    def _check_queue(self, request: Request) -> None:
        """Others' many choices keep no single reply out, and nothing keeps the page out."""
        count, most = len(request.inputs) * request.n, MOST_WAITING + self._parallel
        if len(self._live) + count > most and request.origin != "page" and (count > 1 or len(self.generations) >= most):
            raise Overloaded(f"The limit of {MOST_WAITING} waiting requests is reached; try again shortly.")

    def _prepared(self, request: Request, model: LoadedModel) -> tuple[Request, list[Prepared]]:
        settings, given = request.settings, request.inputs[0]
        changes: dict[str, object] = {"seed": secrets.randbelow(2**31)} if settings.seed == -1 else {}
        if isinstance(given, Chat) and (turn_end := model.prompts.chat_format.for_chat(given).turn_end):
            changes["stop"] = tuple(dict.fromkeys([*settings.stop, turn_end]))
        bans = self.ban_lists.table(settings.bans, settings.ban_lists)
        request = dataclasses.replace(request, settings=settings.model_copy(update=changes), bans=bans)
        return request, prepare(model, request)

    def _replies(self, request: Request, prepared: list[Prepared], model: LoadedModel) -> list[Reply]:
        settings = request.settings
        decoder = Decoder(model.vocabulary, settings.skip_special_tokens, prepared[0].sampler_input.marks)
        stops = Matcher(stop.encode() for stop in settings.stop)
        fields = dict(settings) | {"bans": ()}  # the table has them
        replies: list[Reply] = []
        for one, choice in itertools.product(prepared, range(request.n)):
            sampler_input = dataclasses.replace(one.sampler_input, choice=choice)
            scores = request.score_prompt and choice == 0
            submit = Submit(
                number := next(self._ids),
                fields,
                sampler_input,
                one.max_tokens,
                one.negative_prompt,
                scores,
                request.logits_after,
                one.conversation,
                request.context_shift,
                request.reads_ahead,
                request.steering,
                request.state_rows,
                self.extensions.script_versions,
                one.prompt.images,
                replies[0].submit.request if replies else number,
                request.origin == "page",
                request.lays_out,
                cache_salt=request.origin,
            )
            reply_format = one.prompt.reply_format
            finder = (
                AnswerStops(stops, ReplyReader(reply_format)) if reply_format and settings.stop else TextStops(stops)
            )
            replies.append(Reply(submit, decoder, finder, self.extensions.output_filters(settings)))
        return replies

    def _on_end(self, generation: Generation) -> None:
        ids = [reply.submit.request for reply in generation.replies]
        self._supervisor.send([Abort(request) for request in ids if self._live.pop(request, None)])
        self._outlived_a_worker.difference_update(ids)
        self.last_used = time.monotonic()
        if not (generation.request.reads_ahead or generation.request.state_rows or generation.request.lays_out):
            self.statistics.note_end(generation)

    # What the supervisor reports.

    @property
    def has_work(self) -> bool:
        return bool(self._live)

    def on_step(self, step: StepOutput) -> None:
        self.statistics.note_step(step)
        self.on_change()
        for output in step.outputs:
            if output.request not in self._live:
                continue
            generation, reply = self._live[output.request]
            try:
                reply.take(output)
            except Exception as error:  # the step's other replies must still get their tokens
                reply.end(Ending.from_error(error))
            if reply.ending is not None:
                del self._live[output.request]
                if output.ending is None:
                    self._supervisor.send([Abort(output.request)])
            generation.notify()

    def on_worker_lost(self, message: str, will_restart: bool) -> None:
        """A request with no output yet gets one more try. It may be what killed the worker, so not two."""
        self.statistics.note_step(StepOutput([], 0, 0, 0, 0))
        for generation in self.generations:
            ids = {reply.submit.request for reply in generation.replies}
            has_begun = any(reply.generated or reply.prompt_records for reply in generation.replies)
            if has_begun or not will_restart or ids & self._outlived_a_worker:
                generation.end(Ending("error", message))
            else:
                self._outlived_a_worker |= ids
        self.statistics.forget_model()
        self.on_progress(None)

    def on_progress(self, progress: Progress | None) -> None:
        self.progress = progress
        self.on_change()

    def on_ready(self, ready: Ready) -> None:
        info, self.last_used = ready.info, time.monotonic()
        logger.info("Loaded %s: %s; context %d", info.name, info.method, info.context_size)
        self._model = self._model or LoadedModel(
            info,
            self.extensions,
            ready.speculations,
            partial(self._template_for, info.name),
            ready.can_shift,
            ready.state_shape,
        )
        self.on_progress(None)
        self._supervisor.send([reply.submit for _, reply in self._live.values()])
