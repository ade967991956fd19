"""A whole forward pass of a decoder, in one call."""

import numba

from modules.kernels.matmul import matmul_item, matmul_items, matmul_run, store_activations
from modules.kernels.tiles import QUANT_BLOCK
from modules.loaders.cpu import experts
from modules.loaders.cpu.arguments import ATTENTION_OUT, QUERY, ROUTER, Inputs, Model, Scratch
from modules.loaders.cpu.attention import inverse_rms, paged_attention, store_kv
from modules.native import simd
from modules.native.compiler import parallel_kernel, shared_kernel
from modules.native.work_queue import WorkQueue, next_item

# The phases of a layer. After the last layer come the first two again, for the logits.
_ATTENTION_NORM, _QKV_PROJ, _STORE_KV, _ATTENTION, _ATTENDED, _O_PROJ, _MLP_NORM = range(7)
_ROUTER, _CHOOSE, _GROUP, _COPY, _GATE_UP_PROJ, _ACTIVATION, _DOWN_PROJ, _PHASES = range(7, 15)
_ROWS_AN_ITEM = 4


def phase_count(layers: int) -> int:
    return layers * _PHASES + 2


@shared_kernel
def _tap(inputs: Inputs, layer: int, token: int) -> None:
    hidden, control = inputs.hidden[token], inputs.controls[token]
    for start in range(0, len(hidden) if control >= 0 else 0, QUANT_BLOCK):
        simd.store(hidden, start, simd.load(hidden, start) + simd.load(inputs.directions[control, layer], start))
    for start in range(0, len(hidden) if len(inputs.states) else 0, QUANT_BLOCK):
        simd.store(inputs.states[token, layer], start, simd.load(hidden, start))


@shared_kernel
def _add_and_rms_norm(model: Model, inputs: Inputs, scratch: Scratch, norm: int, token: int, row: int) -> None:
    hidden, delta = inputs.hidden[token], scratch.delta[token, : model.norms.shape[1]]
    if norm > 0:
        if model.experts and norm % 2 == 0:
            experts.mix_experts(model, scratch, token)
        if len(model.post_norms):
            factor = inverse_rms(delta, model.epsilon)
            for start in range(0, len(hidden), QUANT_BLOCK):
                simd.store(
                    delta, start, simd.load(delta, start) * factor * simd.load(model.post_norms[norm - 1], start)
                )
        for start in range(0, len(hidden), QUANT_BLOCK):
            simd.store(hidden, start, simd.load(hidden, start) + simd.load(delta, start) * model.residual_scale)
        if norm % 2 == 0:
            _tap(inputs, norm // 2 - 1, token)
    factor = inverse_rms(hidden, model.epsilon)
    for start in range(0, len(hidden), QUANT_BLOCK):
        simd.store(scratch.floats[row], start, simd.load(hidden, start) * factor * simd.load(model.norms[norm], start))
    store_activations(scratch.floats[row, : len(hidden)], scratch.quants[row], model.input_form)


@shared_kernel
def _gated_activation(model: Model, scratch: Scratch, row: int) -> None:
    """SiLU, or GELU in its tanh form. Both are the gate times a sigmoid."""
    for start in range(0, model.mlp_size, QUANT_BLOCK):
        gate, up = simd.load(scratch.wide[row], start), simd.load(scratch.wide[row], model.mlp_size + start)
        power = gate * (gate * gate * 0.0713548163 + 1.5957691216) if model.uses_gelu else gate
        simd.store(scratch.floats[row], start, gate / (simd.exp(simd.minimum(0.0 - power, 80.0)) + 1.0) * up)
    store_activations(scratch.floats[row, : model.mlp_size], scratch.quants[row], model.input_form)


@shared_kernel
def _needed_rows(model: Model, inputs: Inputs, scratch: Scratch, layer: int, phase: int) -> tuple[int, int]:
    """The first and the end. Once the last layer has its keys and values, only the logits are left to serve."""
    start, end = 0, len(inputs.positions)
    if layer == len(model.windows):
        return 0, len(inputs.logit_rows)
    if layer == len(model.windows) - 1 and phase > _STORE_KV:
        start = inputs.logit_rows[0] if len(inputs.logit_rows) else end
    if model.experts and phase == _ACTIVATION:
        return end, end + (end - start) * scratch.choices.shape[1]
    return start, end


@shared_kernel
def _runs_a_piece(pieces: int, threads: int) -> int:
    """Long runs stream best, but the threads must end together."""
    return 1 if pieces % threads == 0 or pieces >= 16 * threads else threads


@shared_kernel
def _items(model: Model, inputs: Inputs, scratch: Scratch, layer: int, phase: int, rows: int, threads: int) -> int:
    if phase == _STORE_KV:
        return model.kv_heads
    if phase == _ATTENTION:
        return len(inputs.groups) * model.kv_heads
    if phase == _GROUP:
        return 1
    if model.experts and (phase == _GATE_UP_PROJ or phase == _DOWN_PROJ):
        return scratch.piece_counts[layer] * _runs_a_piece(scratch.piece_counts[layer], threads)
    return matmul_items(rows, threads) if _is_product(phase) else (rows + _ROWS_AN_ITEM - 1) // _ROWS_AN_ITEM


@shared_kernel
def _is_product(phase: int) -> bool:
    return phase == _QKV_PROJ or phase == _O_PROJ or phase == _ROUTER or phase == _GATE_UP_PROJ or phase == _DOWN_PROJ


@shared_kernel
def _matmul(
    model: Model,
    inputs: Inputs,
    scratch: Scratch,
    layer: int,
    phase: int,
    rows: tuple[int, int],
    threads: int,
    item: int,
) -> None:
    gate = ROUTER + (model.experts > 0)
    if layer == len(model.windows):
        first, count, out = 0, 1, inputs.logits
    elif phase == _QKV_PROJ:
        first, count, out = QUERY, 3, scratch.wide
    elif phase == _O_PROJ:
        first, count, out = ATTENTION_OUT, 1, scratch.delta
    elif phase == _ROUTER:
        first, count, out = ROUTER, 1, scratch.wide
    elif phase == _GATE_UP_PROJ:
        first, count, out = gate, 2, scratch.wide
    else:
        first, count, out = gate + 2, 1, scratch.delta
    first += layer * (gate + 3 * max(model.experts, 1))
    if model.experts and phase > _ROUTER:
        runs = _runs_a_piece(scratch.piece_counts[layer], threads)
        piece = scratch.pieces[item // runs]
        matrices = model.matrices[first + 3 * piece[0] :][:count]
        matmul_run(matrices, scratch.floats, scratch.quants, piece[1], piece[2], out, runs, item % runs)
    else:
        matmul_item(
            model.matrices[first:][:count], scratch.floats, scratch.quants, rows[0], rows[1], out, threads, item
        )


@shared_kernel
def _row(model: Model, inputs: Inputs, scratch: Scratch, layer: int, phase: int, row: int) -> None:
    if phase == _ATTENDED:
        store_activations(scratch.floats[row, : model.heads * model.head_size], scratch.quants[row], model.input_form)
    elif phase == _CHOOSE:
        experts.choose_experts(model, scratch, row)
    elif phase == _COPY:
        experts.copy_to_experts(model, scratch, row)
    elif phase == _ACTIVATION:
        _gated_activation(model, scratch, row)
    else:
        token = inputs.logit_rows[row] if layer == len(model.windows) else row
        _add_and_rms_norm(model, inputs, scratch, 2 * layer + (phase == _MLP_NORM), token, row)


@shared_kernel
def _thread_main(model: Model, inputs: Inputs, scratch: Scratch, queue: WorkQueue, threads: int, thread: int) -> None:
    for turn in range(len(queue)):
        layer, phase = divmod(turn, _PHASES)
        if _ROUTER <= phase <= _COPY and not model.experts:
            continue
        start, end = _needed_rows(model, inputs, scratch, layer, phase)
        items = _items(model, inputs, scratch, layer, phase, end - start, threads)
        item = next_item(queue, turn, items, False)
        while item >= 0:
            if phase == _STORE_KV:
                store_kv(model, inputs, scratch, layer, item)
            elif phase == _ATTENTION:
                paged_attention(model, inputs, scratch, layer, start, item, thread)
            elif phase == _GROUP:
                experts.group_by_expert(model, scratch, layer, start, end)
            elif _is_product(phase):
                _matmul(model, inputs, scratch, layer, phase, (start, end), threads, item)
            else:
                for row in range(start + item * _ROWS_AN_ITEM, min(start + (item + 1) * _ROWS_AN_ITEM, end)):
                    _row(model, inputs, scratch, layer, phase, row)
            item = next_item(queue, turn, items, True)


@parallel_kernel
def _run(model: tuple, inputs: tuple, scratch: tuple, queue: WorkQueue, threads: int) -> None:  # type: ignore[type-arg]
    for thread in numba.prange(threads):
        _thread_main(Model(*model), Inputs(*inputs), Scratch(*scratch), queue, threads, numba.int64(thread))


def forward(model: Model, inputs: Inputs, scratch: Scratch, queue: WorkQueue, threads: int) -> None:
    """Fills `inputs.logits`, and the cache's blocks."""
    _run(tuple(model), tuple(inputs), tuple(scratch), queue, threads)
