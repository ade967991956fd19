"""Tells whoever listens what has changed. An event names the thing, and the listener reads it again."""

import asyncio
from collections.abc import Callable
from typing import Any

Json = dict[str, Any]


class Events:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.listeners: list[Callable[[Json], None]] = []

    def publish(self, topic: str, **facts: Any) -> None:
        """From any thread. Listeners are called on the event loop, in the order of the events."""
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._deliver, {"topic": topic, **facts})

    def _deliver(self, event: Json) -> None:
        for listener in self.listeners:
            listener(event)
