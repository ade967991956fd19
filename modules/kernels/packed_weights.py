"""Packs a model's matrices, and owns their memory."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from modules.kernels.packing import PackedMatrix, padded
from modules.kernels.tiles import INT8
from modules.models.quants import QUANT_TYPES, Bytes
from modules.models.tensor_names import Part
from modules.models.tensors import Tensor, TensorSource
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
        self, weight: Part | str, bias: str | None = None, is_transposed: bool = False, is_exact: bool = False
    ) -> PackedMatrix:
        """With `is_exact` the matrix keeps its stored precision, even if the others are int8."""
        source = self.source
        part = weight if isinstance(weight, Part) else Part(weight, 0, source.shapes[weight][0])
        key, stored = f"{part.name} {part.first_row} {bias}", source.kinds[part.name]
        if key in self._matrices:
            return self._matrices[key]
        kind = INT8 if self.int8 and not is_exact else stored if stored in (*QUANT_TYPES, "F16", "BF16") else "F32"
        rows, inputs = part.rows, source.shapes[part.name][-1]
        shape = (inputs, rows) if is_transposed else (rows, inputs)
        ready = self._ready.get(key)
        matrix = PackedMatrix(kind, shape, bias is not None, self._arena.take if ready is None else lambda _: ready)
        if ready is None:
            self._fill(matrix, part, is_transposed)
            if bias is not None:
                matrix.bias[: shape[0]] = source.read(bias).floats()[0]
        self._matrices[key] = matrix
        return matrix

    def _fill(self, matrix: PackedMatrix, part: Part, is_transposed: bool) -> None:
        step = padded(max(_VALUES_AT_ONCE // matrix.shape[1], 1))

        def fill(start: int) -> None:
            kind, data = self.source.read(part.name)  # Mapping each slice anew lets its pages be released.
            data = data[part.first_row :][: part.rows]
            if is_transposed:
                data = data.reshape(part.rows, matrix.shape[0], -1).swapaxes(0, 1)
            matrix.fill(start, Tensor(kind, data[start : start + step].reshape(len(data[start : start + step]), -1)))

        with ThreadPoolExecutor(self._threads) as pool:
            list(pool.map(fill, range(0, matrix.shape[0], step)))
        if len(self.source.shapes[part.name]) == 2 and part.rows == self.source.shapes[part.name][0]:
            self.source.discard(part.name)
