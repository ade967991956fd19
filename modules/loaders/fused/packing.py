"""Lays weights out as the panels that the kernels read."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from modules.loaders.fused import matmul
from modules.loaders.fused.tiles import BFLOAT16, ELEMENT_BYTES, FLOAT16, FLOAT32, INT8, QUANT_BLOCK, WIDTH
from modules.loaders.tensors import TensorSource
from modules.native.memory import aligned_bytes

_VALUES_AT_ONCE = 1 << 21
_ARENA_BYTES = 64 << 20


def padded(size: int) -> int:
    return -(-size // QUANT_BLOCK) * QUANT_BLOCK


class _Arena:
    """Large blocks get huge pages, and weights stream faster from those."""

    def __init__(self) -> None:
        self._free: NDArray[np.uint8] = np.empty(0, np.uint8)

    def take(self, count: int) -> NDArray[np.uint8]:
        if count > len(self._free):
            self._free = aligned_bytes(max(count, _ARENA_BYTES))
        taken, self._free = self._free[:count], self._free[count:]
        return taken


class PackedMatrix:
    """Rotated int8, or the weights exactly as they are stored. Sums are 32-bit either way."""

    def __init__(self, read: Callable[[], torch.Tensor], bias: torch.Tensor | None, int8: bool, arena: _Arena) -> None:
        """`read` gives [outputs, depth]. It is called for each slice, so that a mapped file can be let go."""
        self.shape: tuple[int, ...] = tuple(read().shape)
        kind = INT8 if int8 else {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}.get(read().dtype, FLOAT32)
        outputs, depth = map(padded, self.shape)
        self._panels = arena.take(outputs * depth * ELEMENT_BYTES[kind]).reshape(outputs, -1)
        self._scales, self._bias = np.zeros((2, outputs), np.float32)
        if bias is not None:
            self._bias[: len(bias)] = bias.detach().float().numpy()
        step = padded(_VALUES_AT_ONCE // depth)
        for start in range(0, outputs, step):
            rows = read().detach()[start : start + step]
            rows = torch.nn.functional.pad(rows, (0, depth - self.shape[1], 0, padded(len(rows)) - len(rows)))
            self._panels[start : start + step] = self._pack(rows, kind, self._scales[start : start + step])
        scales, shifts = self._scales.ctypes.data if int8 else 0, 0 if bias is None else self._bias.ctypes.data
        self.record = np.array([(kind, outputs, depth, self._panels.ctypes.data, scales, shifts)], matmul.MATRIX)

    @staticmethod
    def _pack(rows: torch.Tensor, kind: int, scales: matmul.Floats) -> NDArray[np.uint8]:
        if kind == INT8:
            quants = np.empty(rows.shape, np.int8)
            matmul.quantise_rows(np.array(rows.float().numpy(), order="C"), quants, scales)
            rows = torch.from_numpy((quants.view(np.uint8) ^ np.uint8(128)).view(np.int32))
        elif kind == FLOAT32:
            rows = rows.float()
        panels = rows.reshape(-1, WIDTH, rows.shape[1]).transpose(1, 2).contiguous()
        return panels.view(torch.uint8).numpy().reshape(len(rows), -1)


class PackedWeights:
    """A source's matrices, each packed once however many ways of running the model are tried."""

    def __init__(self, source: TensorSource, int8: bool) -> None:
        self.source, self._int8, self._arena = source, int8, _Arena()
        self._matrices: dict[tuple[str, str | None], PackedMatrix] = {}

    def matrix(self, weight: str, bias: str | None = None, is_transposed: bool = False) -> PackedMatrix:
        def read() -> torch.Tensor:
            return self.source.read(weight).T if is_transposed else self.source.read(weight)

        if (weight, bias) not in self._matrices:
            shifts = None if bias is None else self.source.read(bias)
            self._matrices[weight, bias] = PackedMatrix(read, shifts, self._int8, self._arena)
            self.source.discard(weight)
        return self._matrices[weight, bias]
