"""The causal convolution that all recurrent mixers begin with, and LFM2's mixer, which is little more than that.

A layer's state begins with the convolution's last inputs, as [conv_size - 1, channels].
"""

from typing import Any

from modules.loaders.cpu import operations as ops
from modules.loaders.cpu.arguments import Step, Work
from modules.loaders.cpu.dispatch import operation_kernel
from modules.loaders.cpu.operations import Operation
from modules.loaders.cpu.program import Fields, Program
from modules.loaders.cpu.projections import project, project_output
from modules.loaders.cpu.vectors import times_sigmoid
from modules.models.layers.recurrent import GatedDeltaNet, Mamba2, ShortConvolution
from modules.native import simd
from modules.native.compiler import no_alloc_kernel
from modules.native.memory import floats_at
from modules.native.simd import LANES

_CHANNELS_AN_ITEM = 512


def convolution_fields(program: Program, mixer: GatedDeltaNet | Mamba2 | ShortConvolution, weights: str) -> Fields:
    """Also reserves the mixer's whole state."""
    return {
        "width": mixer.channels,
        "conv_size": mixer.conv_size,
        "conv_weights": program.keep(program.read(weights).T),
        "cache_offset": program.reserve_state(mixer.state_floats),
    }


def convolve_in_place(program: Program, **fields: Any) -> None:
    """Replaces the channels, which lie in `projected` from `column` on, with the SiLU of their convolution."""
    program.emit(_convolve_in_place, ops.BY_FEEDS, parts=-(-fields["width"] // _CHANNELS_AN_ITEM), **fields)


def lower_short_convolution(program: Program, mixer: ShortConvolution, normed: Fields) -> None:
    first, output = mixer.linears(program.spec.hidden_size)
    project(program, normed, [first], ops.TO_PROJECTED)
    fields = convolution_fields(program, mixer, "conv.conv.weight")
    program.emit(_convolve_between_gates, ops.BY_FEEDS, parts=-(-mixer.channels // _CHANNELS_AN_ITEM), **fields)
    program.finish_caching()
    project_output(program, output)


@no_alloc_kernel
def feed_of(step: Step, op: Operation, work: Work) -> tuple[int, int, int]:
    """Returns the first token of an item's feed, its end, and the address of this layer's part of its state."""
    feed = step.inputs.feeds[work.item // work.parts]
    return feed[0], feed[1], feed[2] + op.cache_offset


@no_alloc_kernel
def _convolved(op: Operation, state: int, channel: int, value: Any) -> Any:
    """Returns the convolution of a vector of channels whose newest input is `value`, and moves their state on."""
    weights, past, newest = floats_at(op.conv_weights), floats_at(state), (op.conv_size - 1) * op.width
    total = value * simd.load(weights, newest + channel)
    for place in range(newest - op.width + channel, -1, -op.width):
        older = simd.load(past, place)
        simd.store(past, place, value)
        total, value = simd.fused_multiply_add(older, simd.load(weights, place), total), older
    return total + simd.load(floats_at(op.conv_bias), channel) if op.conv_bias else total


@operation_kernel
def _convolve_in_place(step: Step, op: Operation, work: Work) -> None:
    (start, end, state), first = feed_of(step, op, work), work.item % work.parts * _CHANNELS_AN_ITEM
    for token in range(start, end):
        channels = step.tokens.projected[token, op.column :]
        for channel in range(first, min(first + _CHANNELS_AN_ITEM, op.width), LANES):
            total = _convolved(op, state, channel, simd.load(channels, channel))
            simd.store(channels, channel, times_sigmoid(total, total))


@operation_kernel
def _convolve_between_gates(step: Step, op: Operation, work: Work) -> None:
    """A row of `projected` holds the first gate, the second gate and the channels."""
    (start, end, state), first = feed_of(step, op, work), work.item % work.parts * _CHANNELS_AN_ITEM
    for token in range(start, end):
        row, out = step.tokens.projected[token], step.tokens.floats[token]
        for channel in range(first, min(first + _CHANNELS_AN_ITEM, op.width), LANES):
            gated = simd.load(row, channel) * simd.load(row, 2 * op.width + channel)
            simd.store(out, channel, _convolved(op, state, channel, gated) * simd.load(row, op.width + channel))
