"""A torch module with its weights packed for the kernels."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from modules.loaders.fused import matmul
from modules.loaders.fused.tiles import BFLOAT16, BLOCK, ELEMENT_BYTES, FLOAT16, FLOAT32, INT8, WIDTH
from modules.native.memory import aligned_bytes
from modules.native.work_queue import new_work_queue

_VALUES_AT_ONCE = 1 << 21
_ARENA_BYTES = 64 << 20


def padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


class Arena:
    """Large blocks get huge pages, and weights stream faster from those."""

    def __init__(self) -> None:
        self._free: NDArray[np.uint8] = np.empty(0, np.uint8)

    def take(self, count: int) -> NDArray[np.uint8]:
        if count > len(self._free):
            self._free = aligned_bytes(max(count, _ARENA_BYTES))
        taken, self._free = self._free[:count], self._free[count:]
        return taken


class PackedLinear(torch.nn.Module):
    """Rotated int8, or the weights exactly as they are stored. Sums are 32-bit either way."""

    weight = None  # some modules look at their layers' weights

    def __init__(self, read: Callable[[], torch.Tensor], bias: torch.Tensor | None, int8: bool, arena: Arena) -> None:
        """`read` gives [outputs, depth]. It is called for each slice, so that a mapped file can be let go."""
        super().__init__()
        self.out_features, self.in_features = read().shape
        kind = INT8 if int8 else {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}.get(read().dtype, FLOAT32)
        outputs, depth = padded(self.out_features), padded(self.in_features)
        self._panels = arena.take(outputs * depth * ELEMENT_BYTES[kind]).reshape(outputs, -1)
        self._scales, self._bias = np.zeros((2, outputs), np.float32)
        if bias is not None:
            self._bias[: len(bias)] = bias.detach().float().numpy()
        step = padded(_VALUES_AT_ONCE // depth)
        for start in range(0, outputs, step):
            rows = read().detach()[start : start + step]
            rows = torch.nn.functional.pad(rows, (0, depth - self.in_features, 0, padded(len(rows)) - len(rows)))
            self._panels[start : start + step] = self._pack(rows, kind, self._scales[start : start + step])
        scales, shifts = self._scales.ctypes.data if int8 else 0, 0 if bias is None else self._bias.ctypes.data
        self.matrix = np.array([(kind, outputs, depth, self._panels.ctypes.data, scales, shifts)], matmul.MATRIX)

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

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        rows = np.ascontiguousarray(inputs.float().numpy(force=True)).reshape(-1, self.in_features)
        shape = (*inputs.shape[:-1], self.out_features)
        activations = np.empty((len(rows), 4 * padded(self.in_features)), np.uint8)
        out = np.empty((len(rows), len(self._scales)), np.float32)
        matmul.linear(self.matrix, rows, activations, out, new_work_queue(2), torch.get_num_threads())
        return torch.from_numpy(np.ascontiguousarray(out[:, : self.out_features]).reshape(shape))


def kernels_are_right() -> bool:
    """Tries the inputs most likely to saturate: after the rotation, every value is at its largest."""
    generator = torch.Generator().manual_seed(0)
    weights, inputs = (torch.randn(rows, 4 * BLOCK, generator=generator) for rows in (BLOCK, 11))
    for values in (weights, inputs):
        values[:2] = 0
        values[0, ::BLOCK], values[1, ::BLOCK] = 8, -8
    expected = inputs @ weights.T
    errors = [PackedLinear(lambda: weights, None, int8, Arena())(inputs) - expected for int8 in (False, True)]
    return bool(errors[0].abs().max() < 1e-3 and errors[1].abs().max() < 4)  # saturating is off by 128
