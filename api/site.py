"""Serves an ASGI application that can be replaced while the server runs, as happens when extensions change."""

import asyncio

from fastapi import FastAPI
from starlette.types import Receive, Scope, Send


class Site:
    """A request that is in progress finishes in the application that it began in."""

    def __init__(self) -> None:
        self._app = FastAPI()
        self._lifespan: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    async def replace(self, app: FastAPI) -> None:
        async def run_lifespan() -> None:
            async with app.router.lifespan_context(app):
                started.set_result(None)
                await asyncio.Future()

        started: asyncio.Future[None] = asyncio.Future()
        lifespan = asyncio.create_task(run_lifespan())
        await next(asyncio.as_completed([started, lifespan]))
        earlier, self._app, self._lifespan = self._lifespan, app, lifespan
        if earlier is not None:
            earlier.cancel()
