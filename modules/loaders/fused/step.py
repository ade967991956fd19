"""A whole forward pass of a Llama-like model, in one call."""

import numba

from modules.loaders.fused.attention import inverse_rms, paged_attention, store_kv
from modules.loaders.fused.layout import ATTENTION_OUT, DOWN, GATE, MATRICES_PER_LAYER, QUERY, Inputs, Model, Scratch
from modules.loaders.fused.matmul import matmul_item, matmul_items, store_activations
from modules.loaders.fused.tiles import QUANT_BLOCK
from modules.native import simd
from modules.native.compiler import parallel_kernel, shared_kernel
from modules.native.work_queue import WorkQueue, next_item

# The phases of a layer. After the last layer come the first two again, for the logits.
_ATTENTION_NORM, _QKV_PROJ, _STORE_KV, _ATTENTION, _O_PROJ, _MLP_NORM, _GATE_UP_PROJ, _SWIGLU, _DOWN_PROJ, _PHASES = (
    range(10)
)
_TOKENS_AN_ITEM = 4


def phase_count(layers: int) -> int:
    return layers * _PHASES + 2


@shared_kernel
def _add_and_rms_norm(model: Model, inputs: Inputs, scratch: Scratch, norm: int, token: int, row: int) -> None:
    hidden = inputs.hidden[token]
    if norm > 0:
        for start in range(0, len(hidden), QUANT_BLOCK):
            delta = simd.load(scratch.delta[token], start) * model.residual_scale
            simd.store(hidden, start, simd.load(hidden, start) + delta)
    factor = inverse_rms(hidden, model.epsilon)
    for start in range(0, len(hidden), QUANT_BLOCK):
        values = simd.load(hidden, start) * factor * simd.load(model.norms[norm], start)
        store_activations(scratch.activations, row, start // QUANT_BLOCK, values, model.matrices[0].kind)


@shared_kernel
def _swiglu(model: Model, scratch: Scratch, layer: int, token: int) -> None:
    width = model.matrices[layer * MATRICES_PER_LAYER + GATE].outputs
    for start in range(0, width, QUANT_BLOCK):
        gate, up = simd.load(scratch.wide[token], start), simd.load(scratch.wide[token], width + start)
        activated = gate / (simd.exp(simd.minimum(0.0 - gate, 80.0)) + 1.0) * up
        store_activations(scratch.activations, token, start // QUANT_BLOCK, activated, model.matrices[0].kind)


@shared_kernel
def _items(model: Model, inputs: Inputs, phase: int, rows: int, threads: int) -> int:
    if phase == _STORE_KV:
        return model.kv_heads
    if phase == _ATTENTION:
        return len(inputs.groups) * model.kv_heads
    if phase == _ATTENTION_NORM or phase == _MLP_NORM or phase == _SWIGLU:
        return (rows + _TOKENS_AN_ITEM - 1) // _TOKENS_AN_ITEM
    return matmul_items(rows, threads)


@shared_kernel
def _needed_rows(model: Model, inputs: Inputs, layer: int, phase: int) -> tuple[int, int]:
    """The first and the end. Once the last layer has its keys and values, only the logits are left to serve."""
    tokens = len(inputs.positions)
    if layer == len(model.windows):
        return 0, len(inputs.logit_rows)
    if layer == len(model.windows) - 1 and phase > _STORE_KV:
        return inputs.logit_rows[0] if len(inputs.logit_rows) else tokens, tokens
    return 0, tokens


@shared_kernel
def _matmul(
    model: Model,
    inputs: Inputs,
    scratch: Scratch,
    layer: int,
    phase: int,
    start: int,
    end: int,
    threads: int,
    item: int,
) -> None:
    if layer == len(model.windows):
        first, count, out = 0, 1, inputs.logits
    elif phase == _QKV_PROJ:
        first, count, out = QUERY, 3, scratch.wide
    elif phase == _O_PROJ:
        first, count, out = ATTENTION_OUT, 1, scratch.delta
    elif phase == _GATE_UP_PROJ:
        first, count, out = GATE, 2, scratch.wide
    else:
        first, count, out = DOWN, 1, scratch.delta
    first += layer * MATRICES_PER_LAYER
    matmul_item(
        model.matrices[first : first + count], scratch.activations[start:], end - start, out[start:], threads, item
    )


@shared_kernel
def _thread_main(model: Model, inputs: Inputs, scratch: Scratch, queue: WorkQueue, threads: int, thread: int) -> None:
    for turn in range(len(queue)):
        layer, phase = divmod(turn, _PHASES)
        is_head = layer == len(model.windows)
        start, end = _needed_rows(model, inputs, layer, phase)
        items = _items(model, inputs, phase, end - start, threads)
        item = next_item(queue, turn, items, False)
        while item >= 0:
            tokens = range(start + item * _TOKENS_AN_ITEM, min(start + (item + 1) * _TOKENS_AN_ITEM, end))
            if phase == _ATTENTION_NORM or phase == _MLP_NORM:
                for row in tokens:
                    norm = 2 * layer + (phase == _MLP_NORM)
                    _add_and_rms_norm(model, inputs, scratch, norm, inputs.logit_rows[row] if is_head else row, row)
            elif phase == _SWIGLU:
                for row in tokens:
                    _swiglu(model, scratch, layer, row)
            elif phase == _STORE_KV:
                store_kv(model, inputs, scratch, layer, item)
            elif phase == _ATTENTION:
                paged_attention(model, inputs, scratch, layer, start, item, thread)
            else:
                _matmul(model, inputs, scratch, layer, phase, start, end, threads, item)
            item = next_item(queue, turn, items, True)


@parallel_kernel
def _run(model: tuple, inputs: tuple, scratch: tuple, queue: WorkQueue, threads: int) -> None:  # type: ignore[type-arg]
    for thread in numba.prange(threads):
        _thread_main(Model(*model), Inputs(*inputs), Scratch(*scratch), queue, threads, numba.int64(thread))


def forward(model: Model, inputs: Inputs, scratch: Scratch, queue: WorkQueue, threads: int) -> None:
    """Fills `inputs.logits`, and the cache's blocks."""
    _run(tuple(model), tuple(inputs), tuple(scratch), queue, threads)
