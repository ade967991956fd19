"""Mamba-2: a short convolution, a selective scan, and a gated norm.

Tokens go through the scan one by one, in prompts too, so a result never depends on how a text was cut into feeds. A row
of `projected` holds the gates, the inputs, each group's B, each group's C, and each head's time step.

After the convolution's inputs, a layer's state is kept as strips of [state_size, 64]. A strip holds 64 neighbouring
channels of one group, which may belong to several heads.
"""

import numpy as np

from modules.kernels.matmul import Floats, store_activations
from modules.loaders.cpu import operations as ops
from modules.loaders.cpu import vectors
from modules.loaders.cpu.arguments import Step, Work
from modules.loaders.cpu.convolution import convolution_fields, convolve_in_place, feed_of
from modules.loaders.cpu.dispatch import operation_kernel
from modules.loaders.cpu.operations import Operation
from modules.loaders.cpu.program import Fields, Program
from modules.loaders.cpu.projections import project
from modules.models.layers.recurrent import Mamba2
from modules.native import simd
from modules.native.compiler import no_alloc_kernel
from modules.native.memory import floats_at
from modules.native.simd import LANES, fused_multiply_add

_STRIPS_AN_ITEM = 4


def lower_mamba(program: Program, mamba: Mamba2, normed: Fields) -> None:
    first, output = mamba.linears(program.spec.hidden_size)
    project(program, normed, [first], ops.TO_PROJECTED)
    fields = convolution_fields(program, mamba, "mamba.conv1d.weight") | {"column": mamba.inner_size}
    convolve_in_place(program, conv_bias=mamba.conv_bias and program.keep(program.read("mamba.conv1d.bias")), **fields)
    decays, step_biases, skips = (program.read(f"mamba.{name}").ravel() for name in ("A_log", "dt_bias", "D"))
    program.emit(
        _scan,
        ops.BY_FEEDS,
        parts=-(-mamba.inner_size // (_STRIPS_AN_ITEM * LANES)),
        heads=mamba.heads,
        key_heads=mamba.groups,
        head_size=mamba.head_size,
        key_size=mamba.state_size,
        decay_weights=program.keep(np.hstack([decays if mamba.is_converted else -np.exp(decays), step_biases, skips])),
        **fields,
    )
    program.finish_caching()
    weights = program.keep(program.read("mamba.norm.weight"))
    gated = program.emit(_gated_norm, ops.BY_ROWS, width=mamba.inner_size, key_heads=mamba.groups, weights=weights)
    project(program, gated, [output], ops.TO_RESULT)


@operation_kernel
def _scan(step: Step, op: Operation, work: Work) -> None:
    (start, end, state), first = feed_of(step, op, work), work.item % work.parts * _STRIPS_AN_ITEM * LANES
    inner, lanes = op.heads * op.head_size, step.scratch.spare[work.thread]
    for channel in range(first, min(first + _STRIPS_AN_ITEM * LANES, inner), LANES):
        strip = floats_at(state + 4 * ((op.conv_size - 1) * op.width + channel * op.key_size))
        group = channel // (inner // op.key_heads)
        for token in range(start, end):
            row = step.tokens.projected[token, op.column :]
            writes, reads = row[inner + group * op.key_size :], row[inner + (op.key_heads + group) * op.key_size :]
            _spread_heads(op, row[op.width :], channel, lanes)
            value, decay = simd.load(row, channel), simd.load(lanes, LANES)
            change, answer = value * simd.load(lanes, 0), value * simd.load(lanes, 2 * LANES)
            for index in range(op.key_size):
                updated = fused_multiply_add(change, writes[index], simd.load(strip, index * LANES) * decay)
                simd.store(strip, index * LANES, updated)
                answer = fused_multiply_add(updated, reads[index], answer)
            simd.store(step.tokens.floats[token], channel, answer)


@no_alloc_kernel
def _spread_heads(op: Operation, time_steps: Floats, channel: int, lanes: Floats) -> None:
    """Fills three vectors with the time step, the decay and the D of the head that each of 64 channels belongs to."""
    weights = floats_at(op.decay_weights)
    for head in range(channel // op.head_size, (channel + LANES - 1) // op.head_size + 1):
        time_step = np.float32(vectors.softplus(time_steps[head] + weights[op.heads + head]))
        decay, skip = np.exp(weights[head] * time_step), weights[2 * op.heads + head]
        first, end = max(head * op.head_size - channel, 0), min((head + 1) * op.head_size - channel, LANES)
        for vector, value in enumerate((time_step, decay, skip)):
            own = lanes[vector * LANES + first : vector * LANES + end]
            for lane in range(len(own)):
                own[lane] = value


@operation_kernel
def _gated_norm(step: Step, op: Operation, work: Work) -> None:
    rows, size = step.tokens, op.width // op.key_heads
    for token in range(work.start, work.end):
        out = rows.floats[token, : op.width]
        for start in range(0, op.width, LANES):
            gate = simd.load(rows.projected[token], start)
            simd.store(out, start, simd.load(out, start) * vectors.times_sigmoid(gate, gate))
        for start in range(0, op.width, size):
            group = out[start : start + size]
            vectors.rms_norm(group, op.weights + 4 * start, op.epsilon, group)
        store_activations(out, rows.quants[token], op.input_form)
