"""Packs a model's matrices, and owns their memory."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from modules.kernels.packing import PackedMatrix, padded
from modules.kernels.tiles import INT8, QUANT_BLOCK
from modules.models.quants import QUANT_TYPES, Bytes
from modules.models.slices import Slice
from modules.models.tensors import FileSource, Tensor, TensorSource
from modules.native.memory import aligned_bytes

_VALUES_AT_ONCE = 1 << 20
_SLICES_PER_MAP = 16
_ARENA_BYTES = 64 << 20
_SLICES_PER_THREAD = 4  # This many slices may wait to be packed, each with its part of a file mapped.


class _Arena:
    """Allocates from large blocks, because those get huge pages, from which weights stream faster."""

    def __init__(self) -> None:
        self._free: Bytes = np.empty(0, np.uint8)

    def take(self, count: int) -> Bytes:
        if count > len(self._free):
            self._free = aligned_bytes(max(count, _ARENA_BYTES))
        taken, self._free = self._free[:count], self._free[count:]
        return taken


class _Request(NamedTuple):
    weight: Slice
    bias: Slice | None
    scale: Slice | None
    is_exact: bool


class PackedWeights:
    """A source's matrices, each packed once however many ways of running the model are tried."""

    def __init__(
        self, source: TensorSource, int8: bool, threads: int = 1, ready: Mapping[str, Bytes] | None = None
    ) -> None:
        """`ready` holds matrices that are packed already: the `memory` of an earlier start."""
        self.source, self.int8, self._threads, self._ready = source, int8, threads, ready or {}
        self._arena, self._matrices = _Arena(), dict[str, PackedMatrix]()
        self._pool: ThreadPoolExecutor | None = None
        self._unfinished = deque[Future[None]]()
        self._mapped, self._slices = dict[str, Tensor](), 0

    @property
    def memory(self) -> dict[str, Bytes]:
        return {key: matrix.memory for key, matrix in self._matrices.items()}

    @property
    def has_packed(self) -> bool:
        return not self._matrices.keys() <= self._ready.keys()

    @contextmanager
    def packing(self) -> Iterator[ThreadPoolExecutor]:
        """Within this block, `matrix` returns before its weights are packed, so small matrices keep all threads busy.

        No matrix may be multiplied until the block has ended.
        """
        if self._pool:
            yield self._pool
            return
        with ThreadPoolExecutor(self._threads) as self._pool:
            try:
                yield self._pool
                self._wait(0)
            finally:
                self._pool = None
                self._mapped.clear()

    def matrix(
        self, weight: Slice | str, bias: Slice | str | None = None, scale: Slice | None = None, is_exact: bool = False
    ) -> PackedMatrix:
        """With `is_exact` the matrix keeps its stored precision, even if the others are int8."""
        weight = weight if isinstance(weight, Slice) else Slice(weight, *self.source.shapes[weight])
        bias = Slice(bias, weight.rows, 1) if isinstance(bias, str) else bias
        if (key := f"{weight} {bias}") not in self._matrices:
            self._matrices[key] = self._new_matrix(key, _Request(weight, bias, scale, is_exact))
        return self._matrices[key]

    def _new_matrix(self, key: str, request: _Request) -> PackedMatrix:
        if (ready := self._ready.get(key)) is not None:
            return self._laid_out(request, lambda _: ready)
        matrix = self._laid_out(request, self._arena.take)
        self._fill(matrix, request.weight, request.scale.values(self.source).item() if request.scale else 1)
        if request.bias:
            matrix.bias[: request.weight.rows] = request.bias.values(self.source)
        return matrix

    def _laid_out(self, request: _Request, allocate: Callable[[int], Bytes]) -> PackedMatrix:
        weight, bias, scale, is_exact = request
        if (kind := weight.kind(self.source)) not in QUANT_TYPES:
            kind = INT8 if self.int8 and not is_exact else kind if kind in ("F16", "BF16") else "F32"
        return PackedMatrix(kind, (weight.rows, weight.inputs), bool(bias), allocate, bool(scale))

    def _fill(self, matrix: PackedMatrix, weight: Slice, scale: float) -> None:
        step = padded(max(_VALUES_AT_ONCE // weight.inputs, 1))

        def fill(start: int, tensors: Mapping[str, Tensor]) -> None:
            matrix.fill(start, weight.read(tensors.__getitem__, start, start + step), scale)

        with self.packing() as pool:
            for start in range(0, weight.rows, step):
                tensors = {name: self._read_for_slice(name) for name in weight.names()}
                self._unfinished.append(pool.submit(fill, start, tensors))
                self._wait(_SLICES_PER_THREAD * self._threads)
        if self.source.shapes.get(weight.name) in (matrix.shape, matrix.shape[::-1]):
            self.source.discard(weight.name)

    def _read_for_slice(self, name: str) -> Tensor:
        """Mapping a tensor takes time, but only dropping the map releases its pages. So a map serves a few slices."""
        self._slices += 1
        if self._slices % _SLICES_PER_MAP == 0:
            self._mapped.clear()
        if name not in self._mapped:
            self._mapped[name] = self.source.read(name)
        return self._mapped[name]

    def _wait(self, most_unfinished: int) -> None:
        while len(self._unfinished) > most_unfinished:
            self._unfinished.popleft().result()


class MatrixList(PackedWeights):
    """Only notes which matrices a model asks for, so that they can then be packed without all being in memory.

    The matrices that it hands out hold no weights.
    """

    def __init__(self, source: TensorSource, int8: bool, threads: int) -> None:
        super().__init__(source, int8, threads)
        self._requests: list[_Request] = []
        self._unused: Bytes = np.empty(0, np.uint8)

    def _new_matrix(self, key: str, request: _Request) -> PackedMatrix:
        self._requests.append(request)
        return self._laid_out(request, self._placeholder)

    def _placeholder(self, count: int) -> Bytes:
        if count > len(self._unused):
            self._unused = np.empty(count, np.uint8)
        return self._unused[:count]

    def packed_in_turn(self) -> Iterator[Bytes]:
        """Yields each matrix's packed bytes, in the order of `memory`. Only a few are held at a time."""
        waiting = deque(zip(self._requests, map(len, self.memory.values()), strict=True))
        while waiting:
            batch, room = PackedWeights(self.source, self.int8, self._threads), _ARENA_BYTES
            with batch.packing():
                while waiting and (waiting[0][1] <= room or room == _ARENA_BYTES):
                    request, size = waiting.popleft()
                    batch.matrix(*request)
                    room -= size
            yield from batch.memory.values()


def packed_bytes(source: FileSource) -> int:
    """The size of all tensors if they were packed in their stored types. Some types grow, as their scales unfold."""
    shape = QUANT_BLOCK, math.lcm(*(quant.block for quant in QUANT_TYPES.values()))
    bytes_per_weight = {
        kind: len(PackedMatrix(kind, shape, False, aligned_bytes).memory) / math.prod(shape)
        for kind in QUANT_TYPES.keys() & source.kinds.values()
    }
    return sum(
        int(math.prod(place.shape) * bytes_per_weight[place.kind]) if place.kind in QUANT_TYPES else place.size
        for place in source.places.values()
    )
