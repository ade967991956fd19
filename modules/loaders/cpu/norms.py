"""RMS norms and activations, which all kinds of layer share."""

from typing import Any

import numpy as np

from modules.kernels.matmul import Floats, store_activations
from modules.loaders.cpu import experts
from modules.loaders.cpu.arguments import Inputs, Model, Scratch
from modules.loaders.cpu.operations import Operation
from modules.native import simd
from modules.native.compiler import no_alloc_kernel
from modules.native.memory import floats_at
from modules.native.simd import LANES


@no_alloc_kernel
def sum_of_squares(values: Floats) -> np.float32:
    squares = simd.splat(0.0)
    for start in range(0, len(values), LANES):
        vector = simd.load(values, start)
        squares = squares + vector * vector
    return simd.reduce_sum(squares)


@no_alloc_kernel
def rms_norm(values: Floats, weights: int, epsilon: float, out: Floats) -> None:
    """`weights` is an address. `out` may be `values` itself."""
    factor = np.float32(1 / np.sqrt(sum_of_squares(values) / len(values) + epsilon))
    for start in range(0, len(values), LANES):
        simd.store(out, start, simd.load(values, start) * factor * simd.load(floats_at(weights), start))


@no_alloc_kernel
def times_sigmoid(values: Any, powers: Any) -> Any:
    return values / (simd.exp(simd.minimum(0.0 - powers, 80.0)) + 1.0)


@no_alloc_kernel
def add_and_norm(model: Model, inputs: Inputs, scratch: Scratch, op: Operation, token: int, row: int) -> None:
    hidden, delta = inputs.hidden[token], scratch.delta[token, : op.width]
    if op.experts:
        experts.mix_experts(scratch, op, token)
    if op.post_weights:
        rms_norm(delta, op.post_weights, model.epsilon, delta)
    for start in range(0, op.width if op.adds else 0, LANES):
        simd.store(hidden, start, simd.load(hidden, start) + simd.load(delta, start) * model.residual_scale)
    if op.ends_layer:
        _steer_and_record(inputs, op.layer, token)
    rms_norm(hidden, op.weights, model.epsilon, scratch.floats[row])
    store_activations(scratch.floats[row, : op.width], scratch.quants[row], model.input_form)


@no_alloc_kernel
def _steer_and_record(inputs: Inputs, layer: int, token: int) -> None:
    hidden, control = inputs.hidden[token], inputs.controls[token]
    for start in range(0, len(hidden) if control >= 0 else 0, LANES):
        simd.store(hidden, start, simd.load(hidden, start) + simd.load(inputs.directions[control, layer], start))
    for start in range(0, len(hidden) if len(inputs.states) else 0, LANES):
        simd.store(inputs.states[token, layer], start, simd.load(hidden, start))


@no_alloc_kernel
def activate(model: Model, scratch: Scratch, op: Operation, row: int) -> None:
    """SiLU, or GELU in its tanh form. Both multiply the gate by a sigmoid."""
    for start in range(0, op.width, LANES):
        gate, up = simd.load(scratch.wide[row], start), simd.load(scratch.wide[row], op.width + start)
        power = gate * (gate * gate * 0.0713548163 + 1.5957691216) if op.uses_gelu else gate
        simd.store(scratch.floats[row], start, times_sigmoid(gate, power) * up)
    store_activations(scratch.floats[row, : op.width], scratch.quants[row], model.input_form)
