"""GGUF's quantised types, against the gguf package."""

import gguf
import numpy as np
import pytest

from modules.kernels.matmul import multiply
from modules.kernels.packing import PackedMatrix
from modules.kernels.self_check import random_blocks, whole_inputs
from modules.models.quants import QUANT_TYPES
from modules.native.memory import aligned_bytes


@pytest.mark.parametrize("kind", QUANT_TYPES)
def test_a_type(kind):
    """70 outputs are no whole panel, and 96 inputs no whole vector."""
    depth = 3 * QUANT_TYPES[kind].block
    weights, inputs = random_blocks(kind, 70, depth), whole_inputs(19, depth)
    expected = gguf.dequantize(weights.data, gguf.GGMLQuantizationType[kind])
    np.testing.assert_allclose(weights.floats(), expected, rtol=1e-6, atol=1e-4)
    matrix = PackedMatrix(kind, (70, depth), False, aligned_bytes)
    matrix.fill(0, weights)
    products = multiply(matrix.record, inputs, 2)[:, :70]
    errors = np.abs(products - inputs.astype(np.float64) @ expected.T)
    assert (errors <= 1e-5 * (np.abs(inputs) @ np.abs(expected).T)).all()
    for rows in range(1, 9):
        assert multiply(matrix.record, inputs[:rows], 1)[:, :70].tobytes() == products[:rows].tobytes()
