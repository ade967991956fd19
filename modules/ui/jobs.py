"""Generations that belong to a chat or a notebook. They run and save whether or not a tab is watching."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi.responses import StreamingResponse

from modules.chat.folding import Folding
from modules.errors import Stale, TillerError
from modules.router.generation import Generation
from modules.router.request import Input, Request
from modules.router.router import Router
from modules.sampling.records import Reporting
from modules.settings import Settings
from modules.store.documents import Run

_SAVE_INTERVAL = 0.5
_REDRAW_INTERVAL = 0.1  # a browser that redraws for every token takes a CPU model's cores
_FINISHED_KEPT = 32


def page_request(router: Router, given: Input, settings: Settings) -> Request:
    limit = router.model.info.context_size
    return Request(
        [given], settings, reporting=Reporting(logprobs=0), truncation_length=limit, drops_in_steps=True, origin="page"
    )


@dataclass
class Completion:
    generation: Generation
    run: Run
    folding: Folding
    parts: list[str]

    @classmethod
    async def start(cls, router: Router, request: Request, lead: str = "") -> "Completion":
        """`lead` is the begun message that the reply goes on with."""
        generation = await router.start(request)
        settings = generation.request.settings.model_dump(mode="json", exclude_defaults=True)
        folding = Folding(generation.prepared[0].prompt.reply_format, lead)
        return cls(generation, Run(model=generation.info.name, settings=settings, lead=lead), folding, [lead])

    @property
    def text(self) -> str:
        return "".join(self.parts)


class Job:
    def __init__(
        self, completions: Sequence[Completion], targets: Sequence[int], save: Callable[["Job"], None]
    ) -> None:
        self.completions, self.targets, self._save = completions, targets, save  # a target is a message or a node
        self.done = False
        self.notice: str | None = None
        self._watchers: list[asyncio.Event] = []
        self._task = asyncio.create_task(self._run())

    async def stop(self) -> None:
        for completion in self.completions:
            completion.generation.cancel()
        await asyncio.shield(self._task)

    async def _run(self) -> None:
        writing = asyncio.gather(*map(self._write, self.completions))
        while not self.done:
            await asyncio.wait([writing], timeout=_SAVE_INTERVAL)
            self.done = writing.done()
            try:
                self._save(self)
            except TillerError as error:
                self.notice = str(error)
                for completion in self.completions:
                    completion.generation.cancel()
        self._wake()

    async def _write(self, completion: Completion) -> None:
        try:
            async for piece in completion.generation.pieces():
                completion.parts.append(completion.folding.feed(piece.text, piece.ending is not None))
                completion.run.tokens += [
                    (t.id, t.text, round(max(t.record.logprob, -99), 4)) for t in piece.tokens if t.record
                ]
                if piece.ending and piece.ending.detail:
                    self.notice = f"The reply ended because {piece.ending.detail}."
                self._wake()
        except TillerError as error:
            self.notice = str(error)

    def _wake(self) -> None:
        for watcher in self._watchers:
            watcher.set()

    def follow(self, view: Callable[[list[str]], Any]) -> StreamingResponse:
        """Lines of JSON: `view` of each completion's new text, from its start, and at last the ending."""

        async def lines() -> AsyncIterator[str]:
            news, seen = asyncio.Event(), [0] * len(self.completions)
            self._watchers.append(news)
            try:
                while True:
                    news.clear()
                    is_last = self.done
                    texts = [
                        "".join(completion.parts[count:])
                        for completion, count in zip(self.completions, seen, strict=True)
                    ]
                    seen = [len(completion.parts) for completion in self.completions]
                    if any(texts):
                        yield json.dumps({"add": view(texts)}, separators=(",", ":")) + "\n"
                    if is_last:
                        break
                    if any(texts):
                        await asyncio.wait([self._task], timeout=_REDRAW_INTERVAL)
                    await news.wait()
            finally:
                self._watchers.remove(news)
            yield json.dumps({"ended": True, "notice": self.notice}) + "\n"

        return StreamingResponse(lines(), media_type="application/x-ndjson")


class Jobs:
    """At most one for each document."""

    def __init__(self) -> None:
        self._jobs: dict[int, Job] = {}
        self._starting: set[int] = set()

    def running(self, document: int) -> Job | None:
        job = self._jobs.get(document)
        return job if job and not job.done else None

    def latest(self, document: int) -> Job:
        if document not in self._jobs:
            raise Stale("That reply is no longer being written.")
        return self._jobs[document]

    async def stop(self, document: int) -> None:
        if job := self.running(document):
            await job.stop()

    @contextlib.asynccontextmanager
    async def idle(self, document: int) -> AsyncIterator[None]:
        """Keeps other tabs away from the document while a change to it is being prepared."""
        if self.running(document) or document in self._starting:
            raise Stale("The model is still writing here. Stop it first.")
        self._starting.add(document)
        try:
            yield
        finally:
            self._starting.discard(document)

    def add(self, document: int, job: Job) -> None:
        self._jobs.pop(document, None)
        self._jobs[document] = job
        for old in [number for number, each in self._jobs.items() if each.done][:-_FINISHED_KEPT]:
            del self._jobs[old]
