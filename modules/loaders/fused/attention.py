"""Attention over cache blocks, which are laid out as panels for the same tiles as the weights."""

import numpy as np

from modules.loaders.batch import BLOCK_SIZE
from modules.loaders.fused.layout import Inputs, Model, Scratch
from modules.loaders.fused.matmul import Floats, multiply_panel, row_address, store_activations
from modules.loaders.fused.tiles import ELEMENT_BYTES, FLOAT16, QUANT_BLOCK, WIDTH, store_float16
from modules.native import simd
from modules.native.compiler import shared_kernel
from modules.native.memory import floats_at

_LARGEST_FLOAT16 = np.float32(65504)


@shared_kernel
def inverse_rms(values: Floats, epsilon: float) -> np.float32:
    squares = simd.splat(0.0)
    for start in range(0, len(values), QUANT_BLOCK):
        block = simd.load(values, start)
        squares = squares + block * block
    return np.float32(1 / np.sqrt(simd.reduce_sum(squares) / len(values) + epsilon))


@shared_kernel
def _norm_and_rope(model: Model, inputs: Inputs, layer: int, is_key: int, token: int, head: Floats) -> None:
    if len(model.head_norms):
        factor, weights = inverse_rms(head, model.epsilon), model.head_norms[2 * layer + is_key]
        for start in range(0, len(head), QUANT_BLOCK):
            simd.store(head, start, simd.load(head, start) * factor * simd.load(weights, start))
    if model.uses_rope[layer]:
        half = len(head) // 2
        low, high, cosines, sines = (
            head[:half],
            head[half:],
            inputs.cos_sin[token, :half],
            inputs.cos_sin[token, half:],
        )
        for index in range(half):
            first, second = low[index], high[index]
            low[index] = first * cosines[index] - second * sines[index]
            high[index] = second * cosines[index] + first * sines[index]


@shared_kernel
def _keys_offset(model: Model, layer: int, kv_head: int) -> tuple[int, int]:
    """Where in a block a head's keys are, and how many bytes after them its values."""
    size = BLOCK_SIZE * model.head_size * ELEMENT_BYTES[model.cache_kind]
    return (layer * model.kv_heads + kv_head) * 2 * size, size


@shared_kernel
def _store(kind: int, address: int, index: int, value: np.float32) -> None:
    if kind == FLOAT16:
        store_float16(address + 2 * index, min(max(value, -_LARGEST_FLOAT16), _LARGEST_FLOAT16))
    else:
        floats_at(address)[index] = value


@shared_kernel
def store_kv(model: Model, inputs: Inputs, scratch: Scratch, layer: int, kv_head: int) -> None:
    """Writes one head's new keys and values into the cache."""
    size = model.head_size
    offset, values_offset = _keys_offset(model, layer, kv_head)
    for token in range(len(inputs.positions)):
        key = scratch.wide[token, (model.heads + kv_head) * size :][:size]
        value = scratch.wide[token, (model.heads + model.kv_heads + kv_head) * size :][:size]
        _norm_and_rope(model, inputs, layer, 1, token, key)
        block, slot = divmod(inputs.positions[token], BLOCK_SIZE)
        keys = inputs.blocks[inputs.feed_indices[token], block] + offset
        for index in range(size):
            _store(model.cache_kind, keys, (slot // WIDTH * size + index) * WIDTH + slot % WIDTH, key[index])
            place = (index // WIDTH * BLOCK_SIZE + slot) * WIDTH + index % WIDTH
            _store(model.cache_kind, keys + values_offset, place, value[index])


@shared_kernel
def _masked_softmax(scores: Floats, start: int, end: int, first_seen: int, last_seen: int) -> None:
    """Unseen positions get exactly 0, so they change no sum however many of them the group adds."""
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


@shared_kernel
def paged_attention(
    model: Model, inputs: Inputs, scratch: Scratch, layer: int, first_needed: int, item: int, thread: int
) -> None:
    """One group of tokens and one key head. The result becomes the input of the output projection."""
    group, kv_head = divmod(item, model.kv_heads)
    if inputs.groups[group, 0] + inputs.groups[group, 1] <= first_needed:
        return
    first_token, size, group_size = inputs.groups[group, 0], model.head_size, model.heads // model.kv_heads
    rows = inputs.groups[group, 1] * group_size
    heads, scores = scratch.heads[thread], scratch.scores[thread]
    for row in range(rows):
        token, head = first_token + row // group_size, kv_head * group_size + row % group_size
        query = scratch.wide[token, head * size :]
        for start in range(0, size, QUANT_BLOCK):
            simd.store(heads[row], start, simd.load(query, start))
        _norm_and_rope(model, inputs, layer, 0, token, heads[row])
        for start in range(0, size, QUANT_BLOCK):
            simd.store(heads[row], start, simd.load(heads[row], start) * model.attention_scale)

    first_position, window, kind = inputs.positions[first_token], model.windows[layer], model.cache_kind
    length = first_position + inputs.groups[group, 1]
    first_block, end_block = max(first_position + 1 - window, 0) // BLOCK_SIZE, (length + BLOCK_SIZE - 1) // BLOCK_SIZE
    blocks = inputs.blocks[inputs.feed_indices[first_token]]
    offset, values_offset = _keys_offset(model, layer, kv_head)
    heads_at, heads_stride = row_address(heads, 0), heads.strides[0]
    scores_at, scores_stride = row_address(scores, 0), scores.strides[0]

    for block in range(first_block, end_block):
        following = blocks[block + 1] if block + 1 < end_block else blocks[first_block] + values_offset
        for slot in range(0, min(BLOCK_SIZE, length - block * BLOCK_SIZE), WIDTH):
            panel, out = offset + slot * size * ELEMENT_BYTES[kind], scores_at + 4 * (block * BLOCK_SIZE + slot)
            multiply_panel(
                kind,
                rows,
                heads_at,
                heads_stride,
                blocks[block] + panel,
                size,
                following + panel,
                out,
                scores_stride,
                0,
            )
    for row in range(rows):
        position = first_position + row // group_size
        _masked_softmax(scores[row], first_block * BLOCK_SIZE, end_block * BLOCK_SIZE, position + 1 - window, position)
    for block in range(first_block, end_block):
        following = blocks[block + 1] if block + 1 < end_block else blocks[first_block] + values_offset
        weights, depth, adds = (
            scores_at + 4 * block * BLOCK_SIZE,
            min(BLOCK_SIZE, length - block * BLOCK_SIZE),
            int(block > first_block),
        )
        for column in range(0, size, WIDTH):
            panel, out = offset + values_offset + column * BLOCK_SIZE * ELEMENT_BYTES[kind], heads_at + 4 * column
            multiply_panel(
                kind,
                rows,
                weights,
                scores_stride,
                blocks[block] + panel,
                depth,
                following + panel,
                out,
                heads_stride,
                adds,
            )

    for row in range(rows):
        token, head = first_token + row // group_size, kv_head * group_size + row % group_size
        for start in range(0, size, QUANT_BLOCK):
            attended = simd.load(heads[row], start) / scores[row, -1]
            store_activations(
                scratch.activations, token, (head * size + start) // QUANT_BLOCK, attended, model.matrices[0].kind
            )
