"""Encodes images in a background thread, so that running replies do not wait, and caches the latest features."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from modules.chat.images import Size
from modules.engine.messages import Ending, Output
from modules.engine.sequence import Sequence
from modules.loaders.vision import Features, ImageLayout, ImageSpan, Vision

_REMEMBERED_TOKENS = 8192


class ImageEncoder:
    def __init__(self, vision: Vision) -> None:
        self._vision, self._thread = vision, ThreadPoolExecutor(1, "images")
        self._tiles: dict[tuple[str, ImageSpan], Future[Features]] = {}  # by cache salt, least recently used first
        self.layouts: dict[int, Future[ImageLayout]] = {}  # by request
        self._started: list[Future[Any]] = []

    def lay_out(self, request: int, size: Size) -> None:
        self.layouts[request] = self._start(self._vision.layout, size)

    def finished_layouts(self) -> list[Output]:
        outputs = []
        for request in [request for request, future in self.layouts.items() if future.done()]:
            try:
                outputs.append(Output(request, layout=self.layouts.pop(request).result(), ending=Ending("stop")))
            except Exception as error:
                outputs.append(Output(request, ending=Ending.from_error(error)))
        return outputs

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        """Adjusts a chunk's end for images.

        The chunk stops before a tile that is still being encoded, and extends to the end of a tile that must be fed
        whole.
        """
        start, held, sequence.features = sequence.num_computed, sequence.features, {}
        for span in sequence.images:
            if span.end > start and max(span.start, start) < end:
                future = sequence.features[span] = held.get(span) or self._features(span, sequence.cache_salt)
                if not future.done():
                    return max(span.start, start)
                end = max(end, span.end) if span.tile.is_whole else end
        return end

    @property
    def unfinished(self) -> list[Future[Any]]:
        return [future for future in self._started if not future.done()]

    def _features(self, span: ImageSpan, cache_salt: str) -> Future[Features]:
        key = cache_salt, replace(span, start=0)
        future = self._tiles.pop(key, None)
        if future is None or (future.done() and future.exception()):
            future = self._start(self._vision.encode, span.image, span.index)
        self._tiles[key] = future
        while sum(each.tile.length for _, each in self._tiles) > _REMEMBERED_TOKENS:
            del self._tiles[next(iter(self._tiles))]
        return future

    def _start(self, *call: Any) -> Future[Any]:
        self._started = [*self.unfinished, self._thread.submit(*call)]
        return self._started[-1]
