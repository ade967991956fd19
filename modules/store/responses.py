"""Keeps the Responses API's latest responses and their conversations, in memory only."""

import json
import operator
import threading
from typing import Any, NamedTuple

from cachetools import LRUCache

Json = dict[str, Any]

MOST_BYTES, MOST_RESPONSES = 128 << 20, 4096


class _Entry(NamedTuple):
    response: bytes
    inputs: bytes

    def size(self) -> int:
        return max(len(self.response) + len(self.inputs), MOST_BYTES // MOST_RESPONSES)


class RecentResponses:
    def __init__(self) -> None:
        self._entries: LRUCache[str, _Entry] = LRUCache(MOST_BYTES, _Entry.size)
        self._lock = threading.Lock()

    def add(self, response: Json, inputs: list[Json]) -> None:
        entry = _Entry(json.dumps(response, default=operator.call).encode(), json.dumps(inputs).encode())
        if entry.size() <= MOST_BYTES:
            with self._lock:
                self._entries[response["id"]] = entry

    def delete(self, name: str) -> bool:
        with self._lock:
            return self._entries.pop(name, None) is not None

    def response(self, name: str) -> bytes | None:
        entry = self._entry(name)
        return entry.response if entry else None

    def conversation(self, name: str) -> list[Json] | None:
        entry = self._entry(name)
        return json.loads(entry.inputs) + json.loads(entry.response)["output"] if entry else None

    def item(self, name: str) -> Json | None:
        """Returns an output item. Its id is its kind, its response's id and its index, joined by underscores."""
        entry = self._entry(f"resp_{name.partition('_')[2].partition('_')[0]}")
        items = json.loads(entry.response)["output"] if entry else []
        return next((item for item in items if item["id"] == name), None)

    def _entry(self, name: str) -> _Entry | None:
        with self._lock:
            return self._entries.get(name)
