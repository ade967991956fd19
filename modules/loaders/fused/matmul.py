"""Matrix products on packed weights, and the preparing of their inputs."""

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from modules.loaders.fused import tiles
from modules.loaders.fused.tiles import (
    BFLOAT16,
    ELEMENT_BYTES,
    FLOAT16,
    INT8,
    QUANT_BLOCK,
    QUANT_BLOCK_BYTES,
    ROWS,
    WIDTH,
)
from modules.native import simd
from modules.native.compiler import kernel, parallel_kernel, shared_kernel
from modules.native.memory import bytes_at, floats_at, ints_at
from modules.native.work_queue import WorkQueue, next_item

Floats = NDArray[np.float32]
Activations = NDArray[np.uint8]  # rows of inputs: float32, or int8 blocks

# Sizes are padded to whole blocks; `scales` and `bias` are addresses, or 0.
MATRIX = np.dtype([(name, np.int64) for name in ("kind", "outputs", "depth", "panels", "scales", "bias")])

_PREFETCH_BYTES = 4096
_ROWS_AT_ONCE = 64  # their inputs stay in the second-level cache while the weights stream past


@shared_kernel
def row_address(array: NDArray[Any], row: int) -> int:
    return np.int64(array.ctypes.data) + row * array.strides[0]  # type: ignore[return-value]


@shared_kernel
def store_activations(activations: Activations, row: int, block: int, values: Any, kind: int) -> None:
    """Writes 64 inputs in the form that weights of this kind take."""
    if kind != INT8:
        simd.store(floats_at(row_address(activations, row)), block * QUANT_BLOCK, values)
        return
    values = simd.hadamard(values)
    # Bounding each pair's sum as well keeps CPUs without VNNI from saturating: 255 * 128 < 2**15.
    bound = simd.reduce_max(simd.maximum(simd.absolute(values), simd.absolute(values + simd.swap_pairs(values))))
    scale = max(bound, np.float32(1e-30)) / np.float32(127)
    quants = simd.rint(values * (np.float32(1) / scale))
    address = row_address(activations, row) + block * QUANT_BLOCK_BYTES
    simd.store(bytes_at(address), 0, quants)
    floats_at(address + QUANT_BLOCK)[0] = scale + np.float32(0) * simd.reduce_sum(values)  # so that NaN is not lost
    ints_at(address + QUANT_BLOCK + 4)[0] = -128 * np.int32(simd.reduce_sum(quants))


@shared_kernel
def multiply_panel(
    kind: int,
    rows: int,
    inputs: int,
    stride: int,
    panel: int,
    depth: int,
    ahead: int,
    out: int,
    out_stride: int,
    adds: int,
) -> None:
    for row in range(0, rows, ROWS):
        count, source, target = min(ROWS, rows - row), inputs + row * stride, out + row * out_stride
        if kind == INT8:
            tiles.int8_tile(count, source, stride, panel, depth, ahead, target, out_stride, adds)
        elif kind == BFLOAT16:
            tiles.bfloat16_tile(count, source, stride, panel, depth, ahead, target, out_stride, adds)
        elif kind == FLOAT16:
            tiles.float16_tile(count, source, stride, panel, depth, ahead, target, out_stride, adds)
        else:
            tiles.float32_tile(count, source, stride, panel, depth, ahead, target, out_stride, adds)


@shared_kernel
def _runs(rows: int, threads: int) -> int:
    """Into how many runs the panels are cut: long ones stream best, short ones share out best."""
    return threads if rows <= ROWS else 4 * threads


@shared_kernel
def matmul_items(rows: int, threads: int) -> int:
    return _runs(rows, threads) * ((rows + _ROWS_AT_ONCE - 1) // _ROWS_AT_ONCE)


@shared_kernel
def matmul_item(matrices: Any, activations: Activations, rows: int, out: Floats, threads: int, item: int) -> None:
    """One share of `out = activations @ matrices`, the matrices' outputs side by side."""
    runs = _runs(rows, threads)
    first_row = item // runs * _ROWS_AT_ONCE
    count = min(_ROWS_AT_ONCE, rows - first_row)
    panels = 0
    for index in range(len(matrices)):
        panels += matrices[index].outputs // WIDTH
    index, first_column = 0, 0
    for column in range(item % runs * panels // runs * WIDTH, (item % runs + 1) * panels // runs * WIDTH, WIDTH):
        while column >= first_column + matrices[index].outputs:
            first_column += matrices[index].outputs
            index += 1
        matrix, output = matrices[index], column - first_column
        panel = matrix.panels + output * matrix.depth * ELEMENT_BYTES[matrix.kind]
        inputs, target = row_address(activations, first_row), row_address(out, first_row) + 4 * column
        ahead = panel + _PREFETCH_BYTES
        multiply_panel(
            matrix.kind, count, inputs, activations.strides[0], panel, matrix.depth, ahead, target, out.strides[0], 0
        )
        for row in range(count):
            results = target + row * out.strides[0]
            if matrix.scales:
                tiles.scale_outputs(results, matrix.scales + 4 * output)
            if matrix.bias:
                tiles.shift_outputs(results, matrix.bias + 4 * output)


@shared_kernel
def _linear_thread(
    matrices: Any, inputs: Floats, activations: Activations, out: Floats, queue: WorkQueue, threads: int
) -> None:
    rows = len(inputs)
    row = next_item(queue, 0, rows, False)
    while row >= 0:
        for block in range(matrices[0].depth // QUANT_BLOCK):
            store_activations(
                activations, row, block, simd.load_padded(inputs[row], block * QUANT_BLOCK, 0.0), matrices[0].kind
            )
        row = next_item(queue, 0, rows, True)
    item = next_item(queue, 1, matmul_items(rows, threads), False)
    while item >= 0:
        matmul_item(matrices, activations, rows, out, threads, item)
        item = next_item(queue, 1, matmul_items(rows, threads), True)


@parallel_kernel
def linear(
    matrices: Any, inputs: Floats, activations: Activations, out: Floats, queue: WorkQueue, threads: int
) -> None:
    for _ in numba.prange(threads):
        _linear_thread(matrices, inputs, activations, out, queue, threads)


@kernel
def quantise_rows(weights: Floats, quants: NDArray[np.int8], scales: Floats) -> None:
    """Rotates each row in place, as `store_activations` will rotate the inputs, and gives it one scale."""
    for row in range(len(weights)):
        values, largest = weights[row], simd.splat(1e-30)
        for start in range(0, len(values), QUANT_BLOCK):
            rotated = simd.hadamard(simd.load(values, start))
            simd.store(values, start, rotated)
            largest = simd.maximum(largest, simd.absolute(rotated))
        scales[row] = simd.reduce_max(largest) / 127
        for start in range(0, len(values), QUANT_BLOCK):
            simd.store(quants[row], start, simd.rint(simd.load(values, start) / scales[row]))
