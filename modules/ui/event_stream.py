"""The stream of server-sent events. A browser opens it once and shares it between its tabs."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable

from fastapi import Response
from pydantic_core import to_json
from sse_starlette import EventSourceResponse

from modules.workspace.events import Events, Json

_HEARTBEAT = 10  # Seconds between heartbeats, which let a browser notice a dead connection after sleep.
_MAX_QUEUED = 1000


class EventStream:
    def __init__(self, events: Events, present: Callable[[Json], Json]) -> None:
        self._present = present
        self._queues: set[asyncio.Queue[bytes]] = set()
        events.listeners.append(self._send)

    def _send(self, event: Json) -> None:
        """Queues an event for every browser. One that falls behind is dropped, and catches up when it reconnects."""
        line = b"data: " + to_json(self._present(event)) + b"\n\n"
        for queue in list(self._queues):
            if event["topic"] == "closing" or queue.qsize() > _MAX_QUEUED:
                self._queues.remove(queue)
            queue.put_nowait(line)

    async def response(self) -> Response:
        return EventSourceResponse(self._lines(), ping=0, shutdown_grace_period=math.inf, send_timeout=60)

    async def _lines(self) -> AsyncIterator[bytes]:
        self._queues.add(queue := asyncio.Queue[bytes]())
        try:
            yield b'data: {"topic":"online"}\n\n'
            while queue in self._queues or not queue.empty():
                try:
                    async with asyncio.timeout(_HEARTBEAT):
                        line = await queue.get()
                except TimeoutError:
                    line = b'data: {"topic":"heartbeat"}\n\n'
                yield line + b"".join(queue.get_nowait() for _ in range(queue.qsize()))
        finally:
            self._queues.discard(queue)
