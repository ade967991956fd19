"""Loads the model that a request names, once the earlier requests have finished with theirs."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from modules.errors import Overloaded
from modules.router.loaded_model import LoadedModel
from modules.router.router import MOST_WAITING, Router

_POLL_SECONDS = 0.02


@dataclass(eq=False)
class _Turn:
    """All the requests that wait for one model."""

    requests: int = 0
    ready: asyncio.Task[None] = field(init=False)


class AutoLoad:
    """Switches models in the order in which they were first asked for, so that no client starves another."""

    def __init__(
        self, router: Router, listed: Callable[[], Awaitable[list[str]]], load: Callable[[str], Awaitable[object]]
    ) -> None:
        self.is_on = False
        self._router, self._listed, self._load = router, listed, load
        self._waiting: dict[str | None, _Turn] = {}  # The key None stands for whichever model is loaded.
        self._begun: list[_Turn] = []  # These turns' requests are on their way to the router.
        self._in_order = asyncio.Lock()

    async def names(self) -> list[str]:
        return await self._listed() if self.is_on else []

    @asynccontextmanager
    async def turn(self, wanted: object) -> AsyncIterator[LoadedModel]:
        """Gives the wanted model's handle. The model stays until the block and its replies have ended."""
        if not self.is_on:
            yield self._router.require_model()
            return
        name = wanted if isinstance(wanted, str) and (self._has(wanted) or wanted in await self.names()) else None
        if sum(turn.requests for turn in self._waiting.values()) >= MOST_WAITING:
            raise Overloaded(
                f"The limit of {MOST_WAITING} requests that wait for a model is reached; try again shortly."
            )
        if (turn := self._waiting.get(name)) is None:
            turn = self._waiting[name] = _Turn()
            turn.ready = asyncio.create_task(self._wait_and_load(name, turn))
            # Retrieving the exception avoids asyncio's warning when every waiting request has left.
            turn.ready.add_done_callback(lambda task: task.cancelled() or task.exception())
        turn.requests += 1
        try:
            await asyncio.shield(turn.ready)
            yield self._router.require_model()
        finally:
            turn.requests -= 1

    def _has(self, name: str) -> bool:
        return (model := self._router.loaded_model) is not None and model.info.name == name

    def _must_wait(self, name: str | None) -> bool:
        self._begun = [turn for turn in self._begun if turn.requests]
        is_in_use = bool(self._begun) or self._router.is_answering
        return self._router.state == "loading" or (is_in_use and name is not None and not self._has(name))

    async def _wait_and_load(self, name: str | None, turn: _Turn) -> None:
        async with self._in_order:
            try:
                while self._must_wait(name) and turn.requests:
                    await asyncio.sleep(_POLL_SECONDS)
                if name is not None and turn.requests and not self._has(name):
                    await self._load(name)
            finally:
                self._begun.append(self._waiting.pop(name))
