"""The residual stream: adding a part's result to it, steering it, and norming it for the next part."""

from typing import Any

from modules.kernels.matmul import store_activations
from modules.loaders.cpu import operations as ops
from modules.loaders.cpu import vectors
from modules.loaders.cpu.arguments import Inputs, Step, Work
from modules.loaders.cpu.dispatch import operation_kernel
from modules.loaders.cpu.operations import Operation
from modules.loaders.cpu.program import Fields, Program
from modules.native import simd
from modules.native.compiler import no_alloc_kernel
from modules.native.simd import LANES


def read_residual(program: Program, weights: int, **last_part: Any) -> Fields:
    """Makes the residual stream the next projection's input, through a norm unless `weights` is 0.

    `last_part` says how the result of the part before is added to the stream first, if that is still to be done.
    """
    fields = {"width": program.spec.hidden_size, "residual_scale": program.spec.residual_scale, "scale": 1} | last_part
    return program.emit(_add_and_norm, ops.BY_ROWS, weights=weights, **fields)


@operation_kernel
def _add_and_norm(step: Step, op: Operation, work: Work) -> None:
    inputs, rows = step.inputs, step.tokens
    for row in range(work.start, work.end):
        token = inputs.logit_rows[row] if op.tokens == ops.ONLY_LOGITS else row
        hidden, result, normed = inputs.hidden[token], rows.result[token, : op.width], rows.floats[row, : op.width]
        if op.post_weights:
            vectors.rms_norm(result, op.post_weights, op.epsilon, result)
        for start in range(0, op.width if op.adds else 0, LANES):
            total = simd.load(hidden, start) + simd.load(result, start) * op.residual_scale
            simd.store(hidden, start, total * op.scale)
        if op.ends_layer:
            _steer_and_record(inputs, op.layer, token)
        if op.weights:
            vectors.rms_norm(hidden, op.weights, op.epsilon, normed)
        else:
            vectors.copy(hidden, normed)
        store_activations(normed, rows.quants[row], op.input_form)


@no_alloc_kernel
def _steer_and_record(inputs: Inputs, layer: int, token: int) -> None:
    hidden, control = inputs.hidden[token], inputs.controls[token]
    for start in range(0, len(hidden) if control >= 0 else 0, LANES):
        simd.store(hidden, start, simd.load(hidden, start) + simd.load(inputs.directions[control, layer], start))
    for start in range(0, len(hidden) if len(inputs.states) else 0, LANES):
        simd.store(inputs.states[token, layer], start, simd.load(hidden, start))
