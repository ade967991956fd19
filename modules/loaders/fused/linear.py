"""A torch module that multiplies with Tiller's kernels."""

import numpy as np
import torch

from modules.loaders.fused import matmul
from modules.loaders.fused.packing import PackedMatrix, PackedWeights, padded
from modules.loaders.fused.tiles import QUANT_BLOCK
from modules.loaders.tensors import MemorySource
from modules.native.work_queue import new_work_queue


class PackedLinear(torch.nn.Module):
    weight = None  # some modules look at their layers' weights

    def __init__(self, matrix: PackedMatrix) -> None:
        super().__init__()
        self._matrix = matrix
        self.out_features, self.in_features = matrix.shape

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        rows = np.ascontiguousarray(inputs.float().numpy(force=True)).reshape(-1, self.in_features)
        shape = (*inputs.shape[:-1], self.out_features)
        activations = np.empty((len(rows), 4 * padded(self.in_features)), np.uint8)
        out = np.empty((len(rows), padded(self.out_features)), np.float32)
        matmul.linear(self._matrix.record, rows, activations, out, new_work_queue(2), torch.get_num_threads())
        return torch.from_numpy(np.ascontiguousarray(out[:, : self.out_features]).reshape(shape))


def kernels_are_right() -> bool:
    """Tries the inputs most likely to saturate: after the rotation, every value is at its largest."""
    generator = torch.Generator().manual_seed(0)
    weights, inputs = (torch.randn(rows, 4 * QUANT_BLOCK, generator=generator) for rows in (QUANT_BLOCK, 11))
    for values in (weights, inputs):
        values[:2] = 0
        values[0, ::QUANT_BLOCK], values[1, ::QUANT_BLOCK] = 8, -8
    expected = inputs @ weights.T
    matrices = (PackedWeights(MemorySource({"trial": weights}), int8).matrix("trial") for int8 in (False, True))
    errors = [PackedLinear(matrix)(inputs) - expected for matrix in matrices]
    return bool(errors[0].abs().max() < 1e-3 and errors[1].abs().max() < 4)  # saturating is off by 128
