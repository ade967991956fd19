"""The gated delta net: a short convolution, the delta rule, and a gated norm.

Tokens go through it one by one, in prompts too, so a result never depends on how a text was cut into feeds. A row of
`projected` holds the queries, the keys, the values, the gates, and then each head's beta and its time step.

After the convolution's inputs, a layer's state holds each value head's matrix. A matrix is kept as strips of
[key_size, 64]: its columns do not depend on each other, and a strip fits the first-level cache.
"""

import numpy as np

from modules.kernels.matmul import Floats
from modules.loaders.cpu import operations as ops
from modules.loaders.cpu import vectors
from modules.loaders.cpu.arguments import Step, Work
from modules.loaders.cpu.convolution import convolution_fields, convolve_in_place, feed_of
from modules.loaders.cpu.dispatch import operation_kernel
from modules.loaders.cpu.operations import Operation
from modules.loaders.cpu.program import Fields, Program
from modules.loaders.cpu.projections import project, project_output
from modules.models.layers.recurrent import GatedDeltaNet
from modules.native import simd
from modules.native.compiler import no_alloc_kernel
from modules.native.memory import floats_at
from modules.native.simd import LANES, fused_multiply_add

_L2_EPSILON = 1e-6


def lower_delta_net(program: Program, net: GatedDeltaNet, normed: Fields) -> None:
    *first, output = net.linears(program.spec.hidden_size)
    project(program, normed, first, ops.TO_PROJECTED)
    fields = convolution_fields(program, net, "linear_attn.conv1d.weight")
    convolve_in_place(program, **fields)
    decays, step_biases = program.read("linear_attn.A_log"), program.read("linear_attn.dt_bias")
    program.emit(
        _delta_rule,
        ops.BY_FEEDS,
        parts=net.key_heads,
        heads=net.value_heads,
        key_heads=net.key_heads,
        head_size=net.value_size,
        key_size=net.key_size,
        decay_weights=program.keep(np.concatenate([decays if net.is_converted else -np.exp(decays), step_biases])),
        weights=program.keep(program.read("linear_attn.norm.weight")),
        tiles_heads=net.is_converted,
        scale=net.key_size**-0.5,
        **fields,
    )
    program.finish_caching()
    project_output(program, output)


@operation_kernel
def _delta_rule(step: Step, op: Operation, work: Work) -> None:
    """Runs one feed through one key head and the value heads that belong to it."""
    (start, end, state), key_head = feed_of(step, op, work), work.item % work.parts
    rows, results, group = step.tokens.projected[start:end], step.tokens.floats[start:end], op.heads // op.key_heads
    query, key = key_head * op.key_size, (op.key_heads + key_head) * op.key_size
    for row in range(len(rows)):
        for first, length in ((query, op.scale), (key, 1.0)):
            values = rows[row, first : first + op.key_size]
            vectors.scale(values, length / np.sqrt(vectors.sum_of_squares(values) + _L2_EPSILON))
    for member in range(group):
        head = member * op.key_heads + key_head if op.tiles_heads else key_head * group + member
        first = head * op.head_size
        for column in range(first, first + op.head_size, LANES):
            strip = state + 4 * ((op.conv_size - 1) * op.width + column * op.key_size)
            for row in range(len(rows)):
                _update_strip(op, rows[row], strip, query, key, head, column, results[row])
        for row in range(len(rows)):
            result, gates = results[row, first : first + op.head_size], rows[row, op.width + first :]
            vectors.rms_norm(result, op.weights, op.epsilon, result)
            for at in range(0, op.head_size, LANES):
                gate = simd.load(gates, at)
                simd.store(result, at, simd.load(result, at) * vectors.times_sigmoid(gate, gate))


@no_alloc_kernel
def _update_strip(
    op: Operation, row: Floats, strip: int, query: int, key: int, head: int, column: int, result: Floats
) -> None:
    """Applies the delta rule for one token: decays the state, writes the key and value, and reads it with the query."""
    matrix, decays, betas = floats_at(strip), floats_at(op.decay_weights), op.width + op.heads * op.head_size
    beta = 1 / (1 + np.exp(-row[betas + head]))
    time_step = row[betas + (op.heads + LANES - 1) // LANES * LANES + head] + decays[op.heads + head]
    decay = np.float32(np.exp(decays[head] * vectors.softplus(time_step)))
    keys, queries, remembered, answer = row[key:], row[query:], simd.splat(0.0), simd.splat(0.0)
    for index in range(op.key_size):
        remembered = fused_multiply_add(simd.load(matrix, index * LANES), keys[index], remembered)
    change = (simd.load(row, 2 * op.key_heads * op.key_size + column) - remembered * decay) * beta
    for index in range(op.key_size):
        updated = fused_multiply_add(change, keys[index], simd.load(matrix, index * LANES) * decay)
        simd.store(matrix, index * LANES, updated)
        answer = fused_multiply_add(updated, queries[index], answer)
    simd.store(result, column, answer)
