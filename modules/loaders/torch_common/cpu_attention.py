"""Attention for a few tokens on a CPU. It reads the cache's blocks where they lie; torch would first copy them."""

import math

import numba
import numpy as np

from modules.kernels.matmul import Floats
from modules.loaders.batch import BLOCK_SIZE, Ints
from modules.native import simd
from modules.native.compiler import inner_kernel, no_alloc_kernel, parallel_kernel, reduction_kernel


@reduction_kernel
def _score(queries: Floats, keys: Floats, scores: Floats, at: int) -> None:
    for position in range(len(keys)):
        for head in range(len(queries)):
            total = np.float32(0)
            for index in range(keys.shape[1]):
                total += queries[head, index] * keys[position, index]
            scores[head, at + position] = total


@reduction_kernel
def _add_values(weights: Floats, values: Floats, out: Floats, at: int) -> None:
    for head in range(len(out)):
        for position in range(0, len(values) - 3, 4):  # four at a time, so that the sums are stored less often
            a, b = weights[head, at + position], weights[head, at + position + 1]
            c, d = weights[head, at + position + 2], weights[head, at + position + 3]
            for index in range(out.shape[1]):
                pair = a * values[position, index] + b * values[position + 1, index]
                out[head, index] += pair + c * values[position + 2, index] + d * values[position + 3, index]
        for position in range(len(values) // 4 * 4, len(values)):
            for index in range(out.shape[1]):
                out[head, index] += weights[head, at + position] * values[position, index]


@no_alloc_kernel
def _softmax(scores: Floats, length: int, scale: float, cap: float) -> None:
    """`scores` has room for whole vectors."""
    for position in range(length if cap else 0):
        scores[position] = math.tanh(scores[position] * scale / cap) * cap / scale
    for position in range(length, len(scores)):
        scores[position] = -np.inf
    tops, sums = simd.splat(-np.inf), simd.splat(0.0)
    for start in range(0, len(scores), simd.LANES):
        tops = simd.maximum(simd.load(scores, start), tops)
    top = simd.reduce_max(tops)
    for start in range(0, len(scores), simd.LANES):
        weights = simd.exp((simd.load(scores, start) - top) * scale)
        simd.store(scores, start, weights)
        sums = sums + weights
    total = simd.reduce_sum(sums)
    for start in range(0, len(scores), simd.LANES):
        simd.store(scores, start, simd.load(scores, start) / total)


@inner_kernel
def _attend(
    queries: Floats,
    keys: Floats,
    values: Floats,
    table: Ints,
    first: int,
    end: int,
    scale: float,
    cap: float,
    out: Floats,
) -> None:
    """Computes attention for one token and one key head, over the positions from `first` up to `end`."""
    scores = np.empty((len(queries), -(-(end - first) // simd.LANES) * simd.LANES), np.float32)
    out[:] = 0
    for is_adding in (False, True):
        for index in range(first // BLOCK_SIZE, -(-end // BLOCK_SIZE)):
            low, high = max(first, index * BLOCK_SIZE), min(end, (index + 1) * BLOCK_SIZE)
            shift = (table[index] - index) * BLOCK_SIZE
            if is_adding:
                _add_values(scores, values[low + shift : high + shift], out, low - first)
            else:
                _score(queries, keys[low + shift : high + shift], scores, low - first)
        for head in range(0 if is_adding else len(queries)):
            _softmax(scores[head], end - first, scale, cap)


@parallel_kernel
def paged_attention(
    queries: Floats,  # [tokens, heads, size]
    keys: Floats,  # [key heads, positions, size], like the values
    values: Floats,
    tokens: Ints,  # the indices of the tokens to compute
    positions: Ints,
    tables: Ints,  # a block table for each of `tokens`
    window: int,
    scale: float,
    cap: float,  # 0 if the scores have no soft cap
    out: Floats,
) -> None:
    group = queries.shape[1] // len(keys)
    for item in numba.prange(len(keys) * len(tokens)):  # Ordering by head gives the threads equal shares.
        key_head, row = divmod(np.int64(item), len(tokens))
        token, low, high = tokens[row], key_head * group, (key_head + 1) * group
        end = positions[token] + 1
        own, first, result = queries[token, low:high], max(end - window, 0), out[token, low:high]
        _attend(own, keys[key_head], values[key_head], tables[row], first, end, scale, cap, result)
