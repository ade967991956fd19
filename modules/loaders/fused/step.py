"""A whole forward pass of a Llama-like model, in one call."""

import numba

from modules.loaders.fused.attention import attend, inverse_rms, remember
from modules.loaders.fused.layout import ATTENTION_OUT, DOWN, GATE, MATRICES_PER_LAYER, QUERY, Batch, Model, Scratch
from modules.loaders.fused.products import product_item, product_items, put_block
from modules.loaders.fused.tiles import BLOCK
from modules.native import simd
from modules.native.compiler import parallel_kernel, shared_kernel
from modules.native.teamwork import Tickets, next_item

# The phases of a layer. After the last layer come the first two again, for the logits.
_NORM, _PROJECT, _REMEMBER, _ATTEND, _MIX_HEADS, _NORM_AGAIN, _EXPAND, _ACTIVATE, _CONTRACT, _PHASES = range(10)
_TOKENS_AN_ITEM = 4


def phase_count(layers: int) -> int:
    return layers * _PHASES + 2


@shared_kernel
def _normalise(model: Model, batch: Batch, scratch: Scratch, norm: int, token: int, row: int) -> None:
    hidden = batch.hidden[token]
    if norm > 0:
        for start in range(0, len(hidden), BLOCK):
            simd.store(hidden, start, simd.load(hidden, start) + simd.load(scratch.delta[token], start))
    factor = inverse_rms(hidden, model.epsilon)
    for start in range(0, len(hidden), BLOCK):
        values = simd.load(hidden, start) * factor * simd.load(model.norms[norm], start)
        put_block(scratch.operand, row, start // BLOCK, values, model.matrices[0].kind)


@shared_kernel
def _activate(model: Model, scratch: Scratch, layer: int, token: int) -> None:
    width = model.matrices[layer * MATRICES_PER_LAYER + GATE].outputs
    for start in range(0, width, BLOCK):
        gate, up = simd.load(scratch.wide[token], start), simd.load(scratch.wide[token], width + start)
        activated = gate / (simd.exp(simd.minimum(0.0 - gate, 80.0)) + 1.0) * up
        put_block(scratch.operand, token, start // BLOCK, activated, model.matrices[0].kind)


@shared_kernel
def _items(model: Model, batch: Batch, phase: int, rows: int, threads: int) -> int:
    if phase == _REMEMBER:
        return model.kv_heads
    if phase == _ATTEND:
        return len(batch.groups) * model.kv_heads
    if phase == _NORM or phase == _NORM_AGAIN or phase == _ACTIVATE:
        return (rows + _TOKENS_AN_ITEM - 1) // _TOKENS_AN_ITEM
    return product_items(rows, threads)


@shared_kernel
def _needed_rows(model: Model, batch: Batch, layer: int, phase: int) -> tuple[int, int]:
    """The first and the end. Once the last layer has its keys and values, only the logits are left to serve."""
    tokens = len(batch.positions)
    if layer == len(model.windows):
        return 0, len(batch.wanted)
    if layer == len(model.windows) - 1 and phase > _REMEMBER:
        return batch.wanted[0] if len(batch.wanted) else tokens, tokens
    return 0, tokens


@shared_kernel
def _project(
    model: Model, batch: Batch, scratch: Scratch, layer: int, phase: int, start: int, end: int, threads: int, item: int
) -> None:
    if layer == len(model.windows):
        first, count, out = 0, 1, batch.logits
    elif phase == _PROJECT:
        first, count, out = QUERY, 3, scratch.wide
    elif phase == _MIX_HEADS:
        first, count, out = ATTENTION_OUT, 1, scratch.delta
    elif phase == _EXPAND:
        first, count, out = GATE, 2, scratch.wide
    else:
        first, count, out = DOWN, 1, scratch.delta
    first += layer * MATRICES_PER_LAYER
    product_item(
        model.matrices[first : first + count], scratch.operand[start:], end - start, out[start:], threads, item
    )


@shared_kernel
def _share(model: Model, batch: Batch, scratch: Scratch, tickets: Tickets, threads: int, thread: int) -> None:
    for turn in range(len(tickets)):
        layer, phase = divmod(turn, _PHASES)
        is_head = layer == len(model.windows)
        start, end = _needed_rows(model, batch, layer, phase)
        items = _items(model, batch, phase, end - start, threads)
        item = next_item(tickets, turn, items, False)
        while item >= 0:
            tokens = range(start + item * _TOKENS_AN_ITEM, min(start + (item + 1) * _TOKENS_AN_ITEM, end))
            if phase == _NORM or phase == _NORM_AGAIN:
                for row in tokens:
                    norm = 2 * layer + (phase == _NORM_AGAIN)
                    _normalise(model, batch, scratch, norm, batch.wanted[row] if is_head else row, row)
            elif phase == _ACTIVATE:
                for row in tokens:
                    _activate(model, scratch, layer, row)
            elif phase == _REMEMBER:
                remember(model, batch, scratch, layer, item)
            elif phase == _ATTEND:
                attend(model, batch, scratch, layer, start, item, thread)
            else:
                _project(model, batch, scratch, layer, phase, start, end, threads, item)
            item = next_item(tickets, turn, items, True)


@parallel_kernel
def _run(model: tuple, batch: tuple, scratch: tuple, tickets: Tickets, threads: int) -> None:  # type: ignore[type-arg]
    for thread in numba.prange(threads):
        _share(Model(*model), Batch(*batch), Scratch(*scratch), tickets, threads, numba.int64(thread))


def forward(model: Model, batch: Batch, scratch: Scratch, tickets: Tickets, threads: int) -> None:
    """Fills `batch.logits`, and the cache's pages."""
    _run(tuple(model), tuple(batch), tuple(scratch), tickets, threads)
