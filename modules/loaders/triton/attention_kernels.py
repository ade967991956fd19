"""Triton's kernels for the paged cache. Keys and values are [heads, positions, size]; capitals are compile-time."""

from collections.abc import Iterator
from typing import TypeAlias

import triton
import triton.language as tl

from modules.loaders.batch import BLOCK_SIZE

_BLOCK = tl.constexpr(BLOCK_SIZE)
_LOWEST = tl.constexpr(-1e30)  # This is finite, so that a row which sees no key subtracts no infinities.
Pointer: TypeAlias = tl.tensor


def _counting(start: tl.tensor, end: tl.tensor) -> Iterator[tl.tensor]:
    """Triton 3.6's interpreter cannot hand a tensor to `range` under NumPy 2.4."""
    while start < end:
        yield start
        start += 1


_range = _counting if triton.knobs.runtime.interpret else tl.range


@triton.jit
def _store_rows(
    new: Pointer,
    token_stride: int,
    head_stride: int,
    stored: Pointer,
    capacity: int,
    slot: int,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None].to(tl.int64)
    columns = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    mask = (heads < HEADS) & (columns < SIZE) & (slot >= 0)
    rows = tl.load(new + tl.program_id(0) * token_stride + heads * head_stride + columns, mask)
    tl.store(stored + (heads * capacity + slot) * SIZE + columns, rows, mask)


@triton.jit
def store_kv(
    key: Pointer,
    key_token_stride: int,
    key_head_stride: int,
    value: Pointer,
    value_token_stride: int,
    value_head_stride: int,
    keys: Pointer,
    values: Pointer,
    capacity: int,  # positions
    slots: Pointer,  # negative for padding
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
) -> None:
    """Writes new keys and values into the cache, with one program for each token."""
    slot = tl.load(slots + tl.program_id(0))
    _store_rows(key, key_token_stride, key_head_stride, keys, capacity, slot, HEADS, KEY_SIZE)
    _store_rows(value, value_token_stride, value_head_stride, values, capacity, slot, HEADS, VALUE_SIZE)


@triton.jit(do_not_specialize=["table_width", "splits", "window"])
def paged_attention(
    query: Pointer,
    token_stride: int,
    head_stride: int,
    keys: Pointer,
    values: Pointer,
    capacity: int,
    starts: Pointer,  # each feed's first token, then the end of the last
    positions: Pointer,
    tables: Pointer,
    table_width: int,
    out: Pointer,  # [tokens, heads, splits, value size]
    log_sums: Pointer,  # [tokens, heads, splits], if the keys are split
    splits: int,
    scale: float,
    window: int,
    CAP: tl.constexpr,  # 0 if the scores have no soft cap
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    IS_SPLIT: tl.constexpr,
) -> None:
    """A program takes some rows of one feed, one key head and one split of the keys.

    A row is a token's query head, so heads that share keys read them once.
    """
    feed, first_row = tl.program_id(2), tl.program_id(1) * ROWS
    key_head, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    start = tl.load(starts + feed)
    count = tl.load(starts + feed + 1) - start
    if first_row >= count * GROUP:
        return
    rows = first_row + tl.arange(0, ROWS)
    tokens, heads, is_row = start + rows // GROUP, key_head * GROUP + rows % GROUP, rows < count * GROUP
    key_columns = tl.arange(0, max(triton.next_power_of_2(KEY_SIZE), 16))[None, :]
    value_columns = tl.arange(0, max(triton.next_power_of_2(VALUE_SIZE), 16))[None, :]
    own = query + (tokens * token_stride + heads * head_stride)[:, None] + key_columns
    queries = tl.load(own, is_row[:, None] & (key_columns < KEY_SIZE), 0.0)

    first_position = tl.load(positions + start)
    latest = (first_position + rows // GROUP)[:, None]
    end = first_position + tl.minimum(count, (first_row + ROWS - 1) // GROUP + 1)
    first_tile = tl.maximum(first_position + first_row // GROUP + 1 - window, 0) // KEYS
    last_tile = (end - 1) // KEYS
    share = (last_tile - first_tile) // splits + 1
    first_tile += split * share

    top = tl.full([ROWS], _LOWEST, tl.float32)
    total = tl.full([ROWS], 0.0, tl.float32)
    result = tl.full([ROWS, value_columns.shape[1]], 0.0, tl.float32)
    for tile in _range(first_tile, tl.minimum(first_tile + share, last_tile + 1)):
        seen = tile * KEYS + tl.arange(0, KEYS)
        block = tl.load(tables + feed * table_width + tile * KEYS // _BLOCK)
        places = (key_head.to(tl.int64) * capacity + block * _BLOCK + seen % _BLOCK)[:, None]
        is_written = (seen < end)[:, None]  # The rest of a block may hold anything, even NaN.
        own_keys = tl.load(keys + places * KEY_SIZE + key_columns, is_written & (key_columns < KEY_SIZE), 0.0)
        scores = tl.dot(queries, tl.trans(own_keys)) * scale
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
        scores = tl.where((seen[None, :] <= latest) & (latest - seen[None, :] < window), scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        own_values = tl.load(
            values + places * VALUE_SIZE + value_columns, is_written & (value_columns < VALUE_SIZE), 0.0
        )
        result = result * decay[:, None] + tl.dot(weights.to(own_values.dtype), own_values)
        top, total = new_top, total * decay + tl.sum(weights, 1)

    total = tl.maximum(total, 1.0)  # The total is below 1 only if the row saw no key.
    at = (tokens * HEADS + heads) * splits + split
    mask = is_row[:, None] & (value_columns < VALUE_SIZE)
    tl.store(out + at[:, None] * VALUE_SIZE + value_columns, result / total[:, None], mask)
    if IS_SPLIT:
        tl.store(log_sums + at, top + tl.log(total), is_row)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    parts: Pointer,
    log_sums: Pointer,
    splits: int,
    slots: Pointer,
    out: Pointer,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """Merges the splits' results, with one program for each head of each token. Padding comes out as zeros."""
    row, numbers = tl.program_id(0), tl.arange(0, MAX_SPLITS)
    columns = tl.arange(0, triton.next_power_of_2(SIZE))
    at, is_there = row * splits + numbers, (numbers < splits) & (tl.load(slots + row // HEADS) >= 0)
    logs = tl.load(log_sums + at, is_there, _LOWEST)
    weights = tl.exp(logs - tl.max(logs, 0))
    own = tl.load(parts + at[:, None] * SIZE + columns[None, :], is_there[:, None] & (columns < SIZE)[None, :], 0.0)
    tl.store(out + row * SIZE + columns, tl.sum(own * weights[:, None], 0) / tl.sum(weights, 0), columns < SIZE)
