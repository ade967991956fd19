"""Lays weights out as the panels that the kernels read."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from modules.kernels import matmul, quant_tiles
from modules.kernels.quant_tiles import CHUNK
from modules.kernels.tile_functions import tile_address
from modules.kernels.tiles import ELEMENT_BYTES, INT8, QUANT_BLOCK, WIDTH
from modules.models.quants import QUANT_TYPES, Bytes, QuantType
from modules.models.tensor_names import Part
from modules.models.tensors import Tensor, TensorSource
from modules.native.memory import aligned_bytes

_VALUES_AT_ONCE = 1 << 19
_ARENA_BYTES = 64 << 20


def padded(size: int) -> int:
    return -(-size // QUANT_BLOCK) * QUANT_BLOCK


class _Arena:
    """Allocates from large blocks, because those get huge pages, from which weights stream faster."""

    def __init__(self) -> None:
        self._free: Bytes = np.empty(0, np.uint8)

    def take(self, count: int) -> Bytes:
        if count > len(self._free):
            self._free = aligned_bytes(max(count, _ARENA_BYTES))
        taken, self._free = self._free[:count], self._free[count:]
        return taken


class PackedMatrix:
    """A matrix laid out in panels, either as Hadamard-rotated int8 or in its stored type. Sums are 32-bit in both."""

    def __init__(self, kind: str, shape: tuple[int, int], has_bias: bool, allocate: Callable[[int], Bytes]) -> None:
        self.kind, self.shape, self._quant = kind, shape, QUANT_TYPES.get(kind)
        outputs, self._depth = padded(shape[0]), shape[1] if self._quant else padded(shape[1])
        if self._quant:
            row_bytes, form = self._depth // self._quant.block * quant_tiles.block_bytes(self._quant), matmul.CHUNKS
        else:
            row_bytes, form = self._depth * ELEMENT_BYTES[kind], matmul.ROTATED if kind == INT8 else matmul.FLOATS
        self.memory = allocate(outputs * (row_bytes + 4 * (kind == INT8) + 4 * has_bias))
        self._panels = self.memory[: outputs * row_bytes].reshape(outputs, -1)
        numbers = self.memory[outputs * row_bytes :].view(np.float32)
        self._scales, self.bias = numbers[:outputs], numbers[-outputs:]
        addresses = self.memory.ctypes.data, self._scales.ctypes.data * (kind == INT8), self.bias.ctypes.data * has_bias
        self.record = np.array([(tile_address(kind), form, outputs, self._depth, row_bytes, *addresses)], matmul.MATRIX)

    def fill(self, first_row: int, rows: Tensor) -> None:
        """Packs `rows` from `first_row` on, which must begin a panel."""
        missing = -len(rows.data) % WIDTH
        if self._quant:
            panels = _quant_panels(self._quant, np.pad(rows.data, ((0, missing), (0, 0))) if missing else rows.data)
        else:
            values: Any = (
                rows.floats() if self.kind in (INT8, "F32") else np.ascontiguousarray(rows.data).view(np.uint16)
            )
            values = np.pad(values, ((0, missing), (0, self._depth - self.shape[1])))
            if self.kind == INT8:
                quants = np.empty(values.shape, np.int8)
                matmul.quantise_rows(values, quants, self._scales[first_row:])
                values = (quants.view(np.uint8) ^ np.uint8(128)).view(np.uint32)
            panels = np.ascontiguousarray(values.reshape(-1, WIDTH, values.shape[1]).swapaxes(1, 2)).view(np.uint8)
        self._panels[first_row:][: len(rows.data) + missing] = panels.reshape(len(rows.data) + missing, -1)


def _quant_panels(kind: QuantType, rows: Bytes) -> Bytes:
    """Rearranges GGUF blocks into the layout that quant_tiles.py describes."""
    fields = kind.decode(rows.reshape(-1, kind.block_bytes))
    panels, blocks, chunks = len(rows) // WIDTH, rows.shape[1] // kind.block_bytes, kind.block // CHUNK

    def side_by_side(values: Bytes, unit: str, parts: int) -> Bytes:
        units = np.ascontiguousarray(values).view(unit).reshape(panels, WIDTH, blocks, parts, -1)
        return np.ascontiguousarray(np.moveaxis(units, 1, -1)).view(np.uint8).reshape(panels, blocks, parts, -1)

    in_chunks = [side_by_side(each, "u1", chunks) for each in (fields.scales, fields.mins) if each is not None]
    fours, low = np.ascontiguousarray(fields.quants).view(np.uint32), 0
    for bits in kind.planes:
        own = ((fours >> low) & ((2**bits - 1) * 0x01010101) if len(kind.planes) > 1 else fours).reshape(-1, 8 // bits)
        plane = own[:, 0].copy()
        for place in range(1, 8 // bits):
            plane |= own[:, place] << (place * bits)
        in_chunks.append(side_by_side(plane.view(np.uint8), "u4", chunks))
        low += bits
    header = [side_by_side(each, "u2", 1) for each in (fields.d, fields.dmin) if each is not None]
    return np.concatenate([*header, np.concatenate(in_chunks, axis=-1).reshape(panels, blocks, 1, -1)], axis=-1)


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
