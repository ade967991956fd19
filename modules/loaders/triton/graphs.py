"""Decoding and verifying as CUDA graphs: one launch a step, on buffers that never move."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from modules.loaders.batch import BLOCK_SIZE, Batch, Feed
from modules.loaders.contract import Logits
from modules.loaders.triton.attention import LONGEST_SPLIT_FEED
from modules.loaders.triton.inputs import Shape

Action = Callable[[], object]
Capture = Callable[[Action], Action]  # records a step, and returns what replays it

WIDTHS = (1, 2, 4, 8, 16, 24, 32, 48, 64)  # tokens


class CudaCapture:
    """Captures CUDA graphs. They share their working memory, since only one runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def __call__(self, step: Action) -> Action:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self._stream.device)
        # The outer block also puts the usual stream back after a capture that fails, which torch's own does not.
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            step()  # This warm-up compiles the kernels, and allocates the cache and cuBLAS's workspace.
            with torch.cuda.graph(graph, self._pool, self._stream):
                step()
        return graph.replay


class _Graph(NamedTuple):
    shape: Shape
    pinned: torch.Tensor
    array: torch.Tensor
    replay: Action


def _places(feeds: Sequence[Feed]) -> list[tuple[int, int, tuple[int, ...]]]:
    return [(feed.start, feed.end, tuple(feed.blocks)) for feed in feeds]


class Graphs:
    def __init__(
        self,
        step: Callable[[Shape, torch.Tensor], torch.Tensor],
        capture: Capture,
        device: torch.device,
        table_width: int,
        vocabulary_size: int,
        widths: Sequence[int],
    ) -> None:
        """`step` gives a row of logits for each token of an array of that shape."""
        self._device, is_cuda = device, device.type == "cuda"
        self._logits = torch.empty(widths[-1], vocabulary_size, device=device)
        self._pinned_logits = torch.empty(widths[-1], vocabulary_size, pin_memory=is_cuda)
        self._expected: tuple[object, NDArray[np.int32]] | None = None
        self._graphs: list[_Graph] = []

        def run(shape: Shape, array: torch.Tensor) -> None:
            self._logits[: shape.tokens].copy_(step(shape, array)[:, :vocabulary_size])

        for width in reversed(widths):  # The widest goes first, so that the others fit in its memory.
            shape = Shape(width, width, min(width, LONGEST_SPLIT_FEED), table_width)
            padding = torch.from_numpy(shape.placed([]))
            pinned, array = padding.pin_memory() if is_cuda else padding, padding.to(device, copy=True)
            self._graphs.insert(0, _Graph(shape, pinned, array, capture(partial(run, shape, array))))

    def run(self, batch: Batch, meanwhile: Action) -> Logits | None:
        """Replays a graph and returns the logits, or None if no graph is large enough."""
        graph, count = self._graph_for(batch.feeds), len(batch.tokens)
        if graph is None:
            return None
        expected, host = self._expected, graph.pinned.numpy()
        host[:] = expected[1] if expected and expected[0] == _places(batch.feeds) else graph.shape.placed(batch.feeds)
        host[:count] = batch.tokens
        graph.array.copy_(graph.pinned, non_blocking=True)
        graph.replay()
        logits = self._pinned_logits[:count].copy_(self._logits[:count], non_blocking=True)
        try:
            meanwhile()
            self._prepare_next(batch.feeds)
        finally:
            if self._device.type == "cuda":
                torch.cuda.current_stream(self._device).synchronize()
        return logits.numpy() if len(batch.logit_rows) == count else logits.numpy()[batch.logit_rows]

    def _graph_for(self, feeds: Sequence[Feed]) -> _Graph | None:
        needed = Shape.of(feeds)
        return next((graph for graph in self._graphs if graph.shape.holds(needed)), None)

    def _prepare_next(self, feeds: Sequence[Feed]) -> None:
        """Prepares the next step's inputs while the GPU works, assuming that each sequence goes on by one token."""
        following = [feed._replace(tokens=[0], start=feed.end) for feed in feeds]
        has_room = all(feed.end <= len(feed.blocks) * BLOCK_SIZE for feed in following)
        graph = self._graph_for(following) if has_room else None
        self._expected = (_places(following), graph.shape.placed(following)) if graph else None
