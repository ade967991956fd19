"""A whole forward pass in one call: every thread walks down the model's operations and takes a share of each."""

import numba

from modules.kernels.matmul import matmul_item, matmul_items, matmul_run, store_activations
from modules.loaders.cpu import attention, experts, norms
from modules.loaders.cpu import operations as ops
from modules.loaders.cpu.arguments import Inputs, Model, Scratch
from modules.loaders.cpu.delta_net import delta_rule
from modules.loaders.cpu.operations import Operation
from modules.native.compiler import no_alloc_kernel, parallel_kernel
from modules.native.work_queue import WorkQueue, new_work_queue, next_item

_ROWS_AN_ITEM = 4


@no_alloc_kernel
def _rows(inputs: Inputs, scratch: Scratch, op: Operation) -> tuple[int, int]:
    """The first row of the scratch space that the operation works on, and the end."""
    start, end = 0, len(inputs.positions)
    if op.tokens == ops.ONLY_LOGITS:
        return 0, len(inputs.logit_rows)
    if op.tokens == ops.FROM_FIRST_LOGITS:
        start = inputs.logit_rows[0] if len(inputs.logit_rows) else end
    if op.kind == ops.ACTIVATE and op.experts:
        return end, end + (end - start) * scratch.choices.shape[1]
    return start, end


@no_alloc_kernel
def _runs_a_piece(pieces: int, threads: int) -> int:
    """Returns how many runs an expert's piece is cut into. One long run streams best, but more balance the threads."""
    return 1 if pieces % threads == 0 or pieces >= 16 * threads else threads


@no_alloc_kernel
def _item_count(inputs: Inputs, scratch: Scratch, op: Operation, rows: int, threads: int) -> int:
    if op.kind == ops.PROJECT:
        return matmul_items(rows, threads)
    if op.kind == ops.PROJECT_EXPERTS:
        return scratch.piece_counts[op.layer] * _runs_a_piece(scratch.piece_counts[op.layer], threads)
    if op.kind == ops.STORE_KV:
        return op.key_heads
    if op.kind == ops.ATTEND:
        return len(inputs.groups) * op.key_heads
    if op.kind == ops.DELTA_RULE:
        return len(inputs.feeds) * op.key_heads
    return 1 if op.kind == ops.GROUP_BY_EXPERT else (rows + _ROWS_AN_ITEM - 1) // _ROWS_AN_ITEM


@no_alloc_kernel
def _project(
    model: Model, inputs: Inputs, scratch: Scratch, op: Operation, rows: tuple[int, int], threads: int, item: int
) -> None:
    out = scratch.wide if op.target == ops.TO_WIDE else scratch.delta if op.target == ops.TO_DELTA else inputs.logits
    if op.kind == ops.PROJECT:
        matrices = model.matrices[op.matrix :][: op.matrix_count]
        matmul_item(matrices, scratch.floats, scratch.quants, rows[0], rows[1], out, threads, item)
    else:
        runs = _runs_a_piece(scratch.piece_counts[op.layer], threads)
        piece = scratch.pieces[item // runs]
        matrices = model.matrices[op.matrix + 3 * piece[0] :][: op.matrix_count]  # Each expert has 3 matrices.
        matmul_run(matrices, scratch.floats, scratch.quants, piece[1], piece[2], out, runs, item % runs)


@no_alloc_kernel
def _run_row(model: Model, inputs: Inputs, scratch: Scratch, op: Operation, row: int) -> None:
    if op.kind == ops.ADD_AND_NORM:
        token = inputs.logit_rows[row] if op.tokens == ops.ONLY_LOGITS else row
        norms.add_and_norm(model, inputs, scratch, op, token, row)
    elif op.kind == ops.ACTIVATE:
        norms.activate(model, scratch, op, row)
    elif op.kind == ops.QUANTISE:
        if op.query_stride > op.head_size:
            attention.apply_gates(scratch, op, row)
        store_activations(scratch.floats[row, : op.heads * op.head_size], scratch.quants[row], model.input_form)
    elif op.kind == ops.CHOOSE_EXPERTS:
        experts.choose_experts(scratch, op, row)
    else:
        experts.copy_to_experts(scratch, op, row)


@no_alloc_kernel
def _thread_main(model: Model, inputs: Inputs, scratch: Scratch, queue: WorkQueue, threads: int, thread: int) -> None:
    for turn in range(len(model.operations)):
        op = model.operations[turn]
        start, end = _rows(inputs, scratch, op)
        items = _item_count(inputs, scratch, op, end - start, threads)
        item = next_item(queue, turn, items, False)
        while item >= 0:
            if op.kind == ops.PROJECT or op.kind == ops.PROJECT_EXPERTS:
                _project(model, inputs, scratch, op, (start, end), threads, item)
            elif op.kind == ops.STORE_KV:
                attention.store_kv(model, inputs, scratch, op, item)
            elif op.kind == ops.ATTEND:
                attention.paged_attention(model, inputs, scratch, op, start, item, thread)
            elif op.kind == ops.DELTA_RULE:
                delta_rule(model, inputs, scratch, op, item)
            elif op.kind == ops.GROUP_BY_EXPERT:
                experts.group_by_expert(scratch, op, start, end)
            else:
                for row in range(start + item * _ROWS_AN_ITEM, min(start + (item + 1) * _ROWS_AN_ITEM, end)):
                    _run_row(model, inputs, scratch, op, row)
            item = next_item(queue, turn, items, True)


@parallel_kernel
def _run(model: tuple, inputs: tuple, scratch: tuple, queue: WorkQueue, threads: int) -> None:  # type: ignore[type-arg]
    for thread in numba.prange(threads):
        _thread_main(Model(*model), Inputs(*inputs), Scratch(*scratch), queue, threads, numba.int64(thread))


def forward(model: Model, inputs: Inputs, scratch: Scratch, threads: int) -> None:
    """Fills `inputs.logits`, the cache's blocks and the recurrent states."""
    _run(tuple(model), tuple(inputs), tuple(scratch), new_work_queue(len(model.operations)), threads)
