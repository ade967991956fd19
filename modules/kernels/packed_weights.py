"""Packs a model's matrices, and owns their memory."""

from collections.abc import Mapping

import numpy as np

from modules.kernels.packing import PackedMatrix, padded
from modules.kernels.tiles import INT8
from modules.models.quants import QUANT_TYPES, Bytes
from modules.models.slices import Slice
from modules.models.tensors import TensorSource
from modules.native.memory import aligned_bytes

_VALUES_AT_ONCE = 1 << 19
_ARENA_BYTES = 64 << 20


class _Arena:
    """Allocates from large blocks, because those get huge pages, from which weights stream faster."""

    def __init__(self) -> None:
        self._free: Bytes = np.empty(0, np.uint8)

    def take(self, count: int) -> Bytes:
        if count > len(self._free):
            self._free = aligned_bytes(max(count, _ARENA_BYTES))
        taken, self._free = self._free[:count], self._free[count:]
        return taken


class PackedWeights:
    """A source's matrices, each packed once however many ways of running the model are tried."""

    def __init__(
        self, source: TensorSource, int8: bool, threads: int = 1, ready: Mapping[str, Bytes] | None = None
    ) -> None:
        """`ready` holds matrices that are packed already: the `memory` of an earlier start."""
        self.source, self.int8, self._threads, self._ready = source, int8, threads, ready or {}
        self._arena, self._matrices = _Arena(), dict[str, PackedMatrix]()

    @property
    def memory(self) -> dict[str, Bytes]:
        return {key: matrix.memory for key, matrix in self._matrices.items()}

    @property
    def has_packed(self) -> bool:
        return not self._matrices.keys() <= self._ready.keys()

    def matrix(
        self, weight: Slice | str, bias: Slice | str | None = None, scale: Slice | None = None, is_exact: bool = False
    ) -> PackedMatrix:
        source = self.source
        part = weight if isinstance(weight, Slice) else Slice(weight, *source.shapes[weight])
        bias = Slice(bias, part.rows, 1) if isinstance(bias, str) else bias
        key, stored = f"{part} {bias}", part.kind(source)
        if key in self._matrices:
            return self._matrices[key]
        kind = (
            stored
            if stored in QUANT_TYPES
            else INT8
            if self.int8 and not is_exact
            else stored
            if stored in ("F16", "BF16")
            else "F32"
        )
        ready = self._ready.get(key)
        matrix = PackedMatrix(
            kind,
            (part.rows, part.inputs),
            bool(bias),
            self._arena.take if ready is None else lambda _: ready,
            bool(scale),
        )
        if ready is None:
            step = padded(max(_VALUES_AT_ONCE // matrix.shape[1], 1))
            for start in range(0, part.rows, step):
                matrix.fill(
                    start, part.read(source.read, start, start + step), scale.values(source).item() if scale else 1
                )
            if bias is not None:
                matrix.bias[: part.rows] = bias.values(source)
        self._matrices[key] = matrix
        return matrix
