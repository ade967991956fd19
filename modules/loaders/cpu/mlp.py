"""An MLP, and the activations that experts and the layers' embeddings use too."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from modules.kernels.matmul import store_activations
from modules.kernels.packing import padded
from modules.loaders.cpu import operations as ops
from modules.loaders.cpu.arguments import Step, Work
from modules.loaders.cpu.dispatch import operation_kernel
from modules.loaders.cpu.operations import Operation
from modules.loaders.cpu.program import Fields, Program
from modules.loaders.cpu.projections import project
from modules.loaders.cpu.vectors import times_sigmoid
from modules.models.layers.feed_forward import ClampedGate, Mlp
from modules.native import simd
from modules.native.compiler import no_alloc_kernel
from modules.native.simd import LANES

_SILU, _GELU, _CLAMPED, _SQUARED_RELU = range(4)
GATE_ACTIVATIONS: Mapping[str, int] = MappingProxyType({"silu": _SILU, "gelu_pytorch_tanh": _GELU})


def has_kernel(mlp: Mlp) -> bool:
    if not mlp.is_gated:
        return mlp.activation == "relu2"
    return isinstance(mlp.activation, ClampedGate) or mlp.activation in GATE_ACTIVATIONS


def lower_mlp(program: Program, mlp: Mlp, normed: Fields) -> None:
    *ups, down = mlp.linears(program.spec.hidden_size)
    project(program, normed, ups, ops.TO_PROJECTED)
    project(program, activate(program, mlp), [down], ops.TO_RESULT)


def activate(program: Program, mlp: Mlp, **fields: Any) -> Fields:
    if isinstance(mlp.activation, ClampedGate):
        fields |= {"activation": _CLAMPED, "scale": mlp.activation.slope, "limit": mlp.activation.limit}
    else:
        fields["activation"] = GATE_ACTIVATIONS[mlp.activation] if mlp.is_gated else _SQUARED_RELU
    return program.emit(_activate, ops.BY_ROWS, width=padded(mlp.size), **fields)


@no_alloc_kernel
def activated(activation: int, gate: Any) -> Any:
    """SiLU, or GELU in its tanh form. Both multiply the gate by a sigmoid."""
    return times_sigmoid(gate, gate * (gate * gate * 0.0713548163 + 1.5957691216) if activation == _GELU else gate)


@operation_kernel
def _activate(step: Step, op: Operation, work: Work) -> None:
    rows = step.routed if op.is_routed else step.tokens
    for row in range(work.start, work.end):
        projected, out = rows.projected[row], rows.floats[row, : op.width]
        for start in range(0, op.width, LANES):
            first = simd.load(projected, start)
            # The limits come first in each comparison, so that a NaN goes through.
            if op.activation == _SQUARED_RELU:
                simd.store(out, start, simd.maximum(0.0, first) * first)
            elif op.activation == _CLAMPED:
                gate = simd.minimum(op.limit, first)
                up = simd.maximum(-op.limit, simd.minimum(op.limit, simd.load(projected, op.width + start)))
                simd.store(out, start, times_sigmoid(gate, gate * op.scale) * (up + 1.0))
            else:
                simd.store(out, start, activated(op.activation, first) * simd.load(projected, op.width + start))
        store_activations(out, rows.quants[row], op.input_form)
