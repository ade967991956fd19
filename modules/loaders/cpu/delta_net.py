"""The gated delta net: a short convolution, the delta rule, and a gated norm.

Tokens go through it one by one, in prompts too, so a result never depends on how a text was cut into feeds. A row of
`scratch.wide` holds the queries, the keys, the values, the gates, and then each head's beta and its time step.

A layer's state is the convolution's last inputs, [conv_size - 1, channels], then each value head's matrix. A matrix
is kept as strips of [key_size, 64]: its columns do not depend on each other, and a strip fits the first-level cache.
"""

import numpy as np

from modules.kernels.matmul import Floats
from modules.loaders.cpu.arguments import Inputs, Model, Scratch
from modules.loaders.cpu.norms import rms_norm, sum_of_squares, times_sigmoid
from modules.loaders.cpu.operations import Operation
from modules.native import simd
from modules.native.compiler import no_alloc_kernel
from modules.native.memory import floats_at
from modules.native.simd import LANES

_L2_EPSILON = 1e-6


@no_alloc_kernel
def delta_rule(model: Model, inputs: Inputs, scratch: Scratch, op: Operation, item: int) -> None:
    """Runs one feed through one key head and the value heads that belong to it. The result goes to `scratch.floats`."""
    feed, key_head = divmod(item, op.key_heads)
    rows, state = scratch.wide[inputs.feeds[feed, 0] : inputs.feeds[feed, 1]], inputs.feeds[feed, 2] + op.cache_offset
    results, group = scratch.floats[inputs.feeds[feed, 0] :], op.heads // op.key_heads
    query, key = key_head * op.key_size, (op.key_heads + key_head) * op.key_size
    for start, scale in ((query, op.scale), (key, 1.0)):
        _convolve(op, rows, state, start, op.key_size)
        for row in range(len(rows)):
            _normalise(rows[row, start : start + op.key_size], scale)
    for member in range(group):
        head = member * op.key_heads + key_head if op.tiles_heads else key_head * group + member
        first = head * op.head_size
        _convolve(op, rows, state, 2 * op.key_heads * op.key_size + first, op.head_size)
        for column in range(first, first + op.head_size, LANES):
            strip = state + 4 * ((op.conv_size - 1) * op.width + column * op.key_size)
            for row in range(len(rows)):
                _update_strip(op, rows[row], strip, query, key, head, column, results[row])
        for row in range(len(rows)):
            result, gates = results[row, first : first + op.head_size], rows[row, op.width + first :]
            rms_norm(result, op.weights, model.epsilon, result)
            for start in range(0, op.head_size, LANES):
                gate = simd.load(gates, start)
                simd.store(result, start, simd.load(result, start) * times_sigmoid(gate, gate))


@no_alloc_kernel
def _convolve(op: Operation, rows: Floats, state: int, first: int, count: int) -> None:
    """Replaces some channels with the SiLU of their causal convolution, and keeps their last inputs in the state."""
    weights, past, newest = floats_at(op.conv_weights), floats_at(state), (op.conv_size - 1) * op.width
    for row in range(len(rows)):
        for channel in range(first, first + count, LANES):
            value = simd.load(rows[row], channel)
            total = value * simd.load(weights, newest + channel)
            for place in range(newest - op.width + channel, -1, -op.width):
                older = simd.load(past, place)
                simd.store(past, place, value)
                total, value = total + older * simd.load(weights, place), older
            simd.store(rows[row], channel, times_sigmoid(total, total))


@no_alloc_kernel
def _normalise(values: Floats, length: float) -> None:
    factor = np.float32(length / np.sqrt(sum_of_squares(values) + _L2_EPSILON))
    for start in range(0, len(values), LANES):
        simd.store(values, start, simd.load(values, start) * factor)


@no_alloc_kernel
def _update_strip(
    op: Operation, row: Floats, strip: int, query: int, key: int, head: int, column: int, result: Floats
) -> None:
    """Applies the delta rule for one token: decays the state, writes the key and value, and reads it with the query."""
    matrix, decays, betas = floats_at(strip), floats_at(op.decay_weights), op.width + op.heads * op.head_size
    beta = 1 / (1 + np.exp(-row[betas + head]))
    step = row[betas + (op.heads + LANES - 1) // LANES * LANES + head] + decays[op.heads + head]
    # The inner term is softplus(step).
    decay = np.float32(np.exp(decays[head] * (step if step > 20 else np.log1p(np.exp(step)))))
    remembered, answer = simd.splat(0.0), simd.splat(0.0)
    for index in range(op.key_size):
        remembered = remembered + simd.load(matrix, index * LANES) * row[key + index]
    change = (simd.load(row, 2 * op.key_heads * op.key_size + column) - remembered * decay) * beta
    for index in range(op.key_size):
        updated = simd.load(matrix, index * LANES) * decay + change * row[key + index]
        simd.store(matrix, index * LANES, updated)
        answer = answer + updated * row[query + index]
    simd.store(result, column, answer)
