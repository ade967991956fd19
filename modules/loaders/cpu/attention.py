"""Attention over cache blocks, which are laid out as panels for the same tiles as the weights.

In an 8-bit cache a head's keys, and its values, are followed by a scale for each position. Heads of whole blocks are
rotated first, which spreads their outliers.
"""

import numpy as np

from modules.kernels.matmul import Floats, row_address
from modules.kernels.tile_functions import multiply_panel
from modules.kernels.tiles import QUANT_BLOCK, WIDTH, load_float16, store_float16
from modules.loaders.batch import BLOCK_SIZE, Ints
from modules.loaders.cpu.arguments import Inputs, Model, Scratch
from modules.loaders.cpu.norms import rms_norm, times_sigmoid
from modules.loaders.cpu.operations import STORE_KV, Operation
from modules.native import simd
from modules.native.compiler import kernel, no_alloc_kernel
from modules.native.memory import bytes_at, floats_at

_LARGEST_FLOAT16 = np.float32(65504)


@no_alloc_kernel
def _norm_and_rope(model: Model, inputs: Inputs, op: Operation, norm: int, token: int, head: Floats) -> None:
    if norm:
        rms_norm(head, norm, model.epsilon, head)
    if op.rope_table >= 0:
        _rope(op, inputs.cos_sin[token, op.rope_table], head)


@no_alloc_kernel
def _rope(op: Operation, cosines: Floats, head: Floats) -> None:
    half = len(cosines) // 2
    low, high, sines = head[:half], head[half:], cosines[half:]
    for index in range(half if op.pairs_neighbours else 0):
        first, second = head[2 * index], head[2 * index + 1]
        head[2 * index] = first * cosines[index] - second * sines[index]
        head[2 * index + 1] = second * cosines[index] + first * sines[index]
    for index in range(0 if op.pairs_neighbours else half):
        first, second = low[index], high[index]
        low[index] = first * cosines[index] - second * sines[index]
        high[index] = second * cosines[index] + first * sines[index]


@no_alloc_kernel
def _rotate(model: Model, head: Floats) -> None:
    """Applies the Hadamard rotation to a head, if the cache is 8-bit. The rotation is its own inverse."""
    if model.cache_element_bytes == 1 and len(head) % QUANT_BLOCK == 0:
        for start in range(0, len(head), QUANT_BLOCK):
            simd.store(head, start, simd.hadamard(simd.load(head, start)))


def head_bytes(head_size: int, element_bytes: int) -> int:
    """The bytes of one position's key in one head, or of its value."""
    return head_size * element_bytes + 4 * (element_bytes == 1)


_head_bytes = no_alloc_kernel(head_bytes)


@no_alloc_kernel
def _keys_offset(model: Model, op: Operation, kv_head: int) -> tuple[int, int]:
    """Where in a block a head's keys are, and how many bytes after them its values."""
    size = BLOCK_SIZE * _head_bytes(op.head_size, model.cache_element_bytes)
    return op.cache_offset + kv_head * 2 * size, size


@no_alloc_kernel
def _panel_start(size: int, first: int, slot: int, is_key: bool) -> int:
    """Where a head's element `first` lies. A key's next ones are WIDTH apart, and a value's side by side."""
    return (slot // WIDTH * size + first) * WIDTH + slot % WIDTH if is_key else first * BLOCK_SIZE + slot * WIDTH


@no_alloc_kernel
def _store_head(model: Model, head: Floats, address: int, slot: int, is_key: bool) -> None:
    size, factor = len(head), np.float32(1)
    if model.cache_element_bytes == 1:
        _rotate(model, head)
        largest, total = np.float32(1e-30), np.float32(0)
        for value in head:
            largest, total = max(largest, abs(value)), total + value
        # Adding 0 times the sum carries a NaN into the scale.
        floats_at(address + BLOCK_SIZE * size)[slot] = largest / np.float32(127) + 0 * total
        factor = np.float32(127) / largest
    for first in range(0, size, WIDTH):
        start = _panel_start(size, first, slot, is_key)
        for index in range(WIDTH):
            place, value = start + (index * WIDTH if is_key else index), head[first + index]
            if model.cache_element_bytes == 2:
                store_float16(address + 2 * place, min(max(value, -_LARGEST_FLOAT16), _LARGEST_FLOAT16))
            elif model.cache_element_bytes == 4:
                floats_at(address)[place] = value
            else:
                bytes_at(address)[place] = np.int32(np.rint(value * factor))


@no_alloc_kernel
def _load_head(model: Model, head: Floats, address: int, slot: int, is_key: bool) -> None:
    size = len(head)
    for first in range(0, size, WIDTH):
        start = _panel_start(size, first, slot, is_key)
        for index in range(WIDTH):
            place = start + (index * WIDTH if is_key else index)
            if model.cache_element_bytes == 2:
                head[first + index] = load_float16(address + 2 * place)
            elif model.cache_element_bytes == 4:
                head[first + index] = floats_at(address)[place]
            else:
                head[first + index] = bytes_at(address)[place] * floats_at(address + BLOCK_SIZE * size)[slot]
    _rotate(model, head)


@kernel
def move_kv(model: Model, turn: Floats, sources: Ints, source: int, targets: Ints, target: int, count: int) -> None:
    """Moves keys and values from position `source` on in some blocks to position `target` in others.

    The blocks are given by their addresses, with 0 for one that is gone. `turn` rotates the keys.
    """
    for op in model.operations:
        head = np.empty(op.head_size, np.float32)
        for kv_head in range(op.key_heads if op.kind == STORE_KV else 0):
            keys, values_offset = _keys_offset(model, op, kv_head)
            for step in range(count):
                block, slot = divmod(source + step, BLOCK_SIZE)
                new_block, new_slot = divmod(target + step, BLOCK_SIZE)
                old, new = sources[op.block_table, block], targets[op.block_table, new_block]
                if not (old and new):
                    continue
                for is_key, offset in ((True, keys), (False, keys + values_offset)):
                    _load_head(model, head, old + offset, slot, is_key)
                    if is_key and op.rope_table >= 0:
                        _rope(op, turn[op.rope_table], head)
                    _store_head(model, head, new + offset, new_slot, is_key)


@no_alloc_kernel
def store_kv(model: Model, inputs: Inputs, scratch: Scratch, op: Operation, kv_head: int) -> None:
    """Writes one head's new keys and values into the cache."""
    size, first_key = op.head_size, op.heads * op.query_stride
    offset, values_offset = _keys_offset(model, op, kv_head)
    for token in range(len(inputs.positions)):
        key = scratch.wide[token, first_key + kv_head * size :][:size]
        value = scratch.wide[token, first_key + (op.key_heads + kv_head) * size :][:size]
        _norm_and_rope(model, inputs, op, op.key_norm, token, key)
        block, slot = divmod(inputs.positions[token], BLOCK_SIZE)
        keys = inputs.blocks[op.block_table, inputs.feed_indices[token], block] + offset
        _store_head(model, key, keys, slot, True)
        _store_head(model, value, keys + values_offset, slot, False)


@no_alloc_kernel
def apply_gates(scratch: Scratch, op: Operation, token: int) -> None:
    """Multiplies what each head attended to by the sigmoid of the gate that follows its query."""
    for head in range(op.heads):
        attended = scratch.floats[token, head * op.head_size :]
        gates = scratch.wide[token, head * op.query_stride + op.head_size :]
        for start in range(0, op.head_size, QUANT_BLOCK):
            simd.store(attended, start, times_sigmoid(simd.load(attended, start), simd.load(gates, start)))


@no_alloc_kernel
def _apply_scales(model: Model, op: Operation, scores: Floats, rows: int, block: int, address: int) -> None:
    """Multiplies scores by an 8-bit cache's scales. `address` points to the block's keys or values."""
    for row in range(rows if model.cache_element_bytes == 1 else 0):
        scales = simd.load(floats_at(address + BLOCK_SIZE * op.head_size), 0)
        simd.store(scores[row], block * BLOCK_SIZE, simd.load(scores[row], block * BLOCK_SIZE) * scales)


@no_alloc_kernel
def _soft_cap(scores: Floats, start: int, end: int, cap: float) -> None:
    for position in range(start, end, BLOCK_SIZE):
        doubled = simd.exp(simd.minimum(simd.load(scores, position) * (2 / cap), 80.0))
        simd.store(scores, position, (doubled - 1.0) / (doubled + 1.0) * cap)


@no_alloc_kernel
def _masked_softmax(scores: Floats, start: int, end: int, first_seen: int, last_seen: int) -> None:
    """Masked positions get a weight of exactly 0, so a result does not depend on the other tokens in its group."""
    for position in range(start, first_seen):
        scores[position] = -np.inf
    for position in range(last_seen + 1, end):
        scores[position] = -np.inf
    tops = simd.splat(-np.inf)
    for position in range(start, end, BLOCK_SIZE):
        tops = simd.maximum(simd.load(scores, position), tops)
    top, sums = simd.reduce_max(tops), simd.splat(0.0)
    for position in range(start, end, BLOCK_SIZE):
        weights = simd.exp(simd.load(scores, position) - top)
        simd.store(scores, position, weights)
        sums = sums + weights
    scores[-1] = simd.reduce_sum(sums)


@no_alloc_kernel
def paged_attention(
    model: Model, inputs: Inputs, scratch: Scratch, op: Operation, first_needed: int, item: int, thread: int
) -> None:
    """Computes attention for one group of tokens and one key head. The result goes to `scratch.floats`."""
    group, kv_head = divmod(item, op.key_heads)
    if inputs.groups[group, 0] + inputs.groups[group, 1] <= first_needed:
        return
    first_token, size, group_size = inputs.groups[group, 0], op.head_size, op.heads // op.key_heads
    rows = inputs.groups[group, 1] * group_size
    heads, scores = scratch.heads[thread], scratch.scores[thread]
    for row in range(rows):
        token, head = first_token + row // group_size, kv_head * group_size + row % group_size
        query, own = scratch.wide[token, head * op.query_stride :], heads[row, :size]
        for index in range(size):
            own[index] = query[index]
        _norm_and_rope(model, inputs, op, op.query_norm, token, own)
        _rotate(model, own)
        for index in range(size):
            own[index] *= np.float32(op.scale)

    first_position, window, width = inputs.positions[first_token], op.window, model.cache_element_bytes
    length = inputs.last_seen[first_token + inputs.groups[group, 1] - 1] + 1
    first_block, end_block = max(first_position + 1 - window, 0) // BLOCK_SIZE, (length + BLOCK_SIZE - 1) // BLOCK_SIZE
    blocks, tile = inputs.blocks[op.block_table, inputs.feed_indices[first_token]], model.cache_tile
    keys, values_offset = _keys_offset(model, op, kv_head)
    heads_at, heads_stride = row_address(heads, 0), heads.strides[0]
    scores_at, scores_stride = row_address(scores, 0), scores.strides[0]

    for block in range(first_block, end_block):
        following = blocks[block + 1] if block + 1 < end_block else blocks[first_block] + values_offset
        for slot in range(0, min(BLOCK_SIZE, length - block * BLOCK_SIZE), WIDTH):
            offset, out = keys + slot * size * width, scores_at + 4 * (block * BLOCK_SIZE + slot)
            panel, ahead = blocks[block] + offset, following + offset
            multiply_panel(tile, (rows, heads_at, heads_stride, panel, size, ahead, out, scores_stride, 0))
        _apply_scales(model, op, scores, rows, block, blocks[block] + keys)
    for row in range(rows):
        position, last = first_position + row // group_size, inputs.last_seen[first_token + row // group_size]
        if op.score_cap:
            _soft_cap(scores[row], first_block * BLOCK_SIZE, end_block * BLOCK_SIZE, op.score_cap)
        _masked_softmax(scores[row], first_block * BLOCK_SIZE, end_block * BLOCK_SIZE, position + 1 - window, last)
    for block in range(first_block, end_block):
        following = blocks[block + 1] if block + 1 < end_block else blocks[first_block] + values_offset
        weights, depth = scores_at + 4 * block * BLOCK_SIZE, min(BLOCK_SIZE, length - block * BLOCK_SIZE)
        _apply_scales(model, op, scores, rows, block, blocks[block] + keys + values_offset)
        for column in range(0, size, WIDTH):
            offset, out = keys + values_offset + column * BLOCK_SIZE * width, heads_at + 4 * column
            panel, ahead, adds = blocks[block] + offset, following + offset, int(block > first_block)
            multiply_panel(tile, (rows, weights, scores_stride, panel, depth, ahead, out, heads_stride, adds))

    for row in range(rows):
        token, head = first_token + row // group_size, kv_head * group_size + row % group_size
        _rotate(model, heads[row, :size])
        own, attended, total = heads[row], scratch.floats[token, head * size :], scores[row, -1]
        for index in range(size):
            attended[index] = own[index] / total
