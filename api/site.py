"""Serves an ASGI application that can be replaced while the server runs, as happens when extensions change."""

import asyncio

from fastapi import FastAPI
from starlette.types import Receive, Scope, Send


class Site:
    """A request that is in progress finishes in the application that it began in."""

    def __init__(self) -> None:
        self._app = FastAPI()
        self._life: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    async def replace(self, app: FastAPI) -> None:
        async def live() -> None:
            async with app.router.lifespan_context(app):
                started.set_result(None)
                await asyncio.Future()

        started: asyncio.Future[None] = asyncio.Future()
        life = asyncio.create_task(live())
        await next(asyncio.as_completed([started, life]))
        earlier, self._app, self._life = self._life, app, life
        if earlier is not None:
            earlier.cancel()
