"""A torch module that multiplies with Tiller's kernels."""

import numpy as np
import torch

from modules.kernels.matmul import multiply
from modules.kernels.packing import PackedMatrix


class PackedLinear(torch.nn.Module):
    weight = None  # Some modules read their layers' `weight`, so the attribute must exist.

    def __init__(self, matrix: PackedMatrix) -> None:
        super().__init__()
        self._matrix = matrix
        self.out_features, self.in_features = matrix.shape

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        rows = np.ascontiguousarray(inputs.float().numpy(force=True)).reshape(-1, self.in_features)
        out = multiply(self._matrix.record, rows, torch.get_num_threads())[:, : self.out_features]
        return torch.from_numpy(np.ascontiguousarray(out).reshape(*inputs.shape[:-1], self.out_features))
