"""Notifies listeners of changes. An event names what has changed, and the listener fetches it again."""

import asyncio
from collections.abc import Callable
from typing import Any

from modules.store.database import Database

Json = dict[str, Any]


class Events:
    def __init__(self, database: Database) -> None:
        self._loop, self._database = asyncio.get_running_loop(), database
        self.listeners: list[Callable[[Json], None]] = []

    def publish(self, topic: str, **facts: Any) -> None:
        """Publishes an event from any thread. Listeners are called on the event loop, in the order of the events.

        In a transaction the event waits for the commit, or a listener would read the state from before the change.
        """
        self._database.after_commit(lambda: self._send({"topic": topic, **facts}))

    def _send(self, event: Json) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._deliver, event)

    def _deliver(self, event: Json) -> None:
        for listener in self.listeners:
            listener(event)
