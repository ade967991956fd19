"""Triton's kernels for what lies between a dense layer's matrices. They compute in 32 bits."""

from typing import TypeAlias

import triton
import triton.language as tl

Pointer: TypeAlias = tl.tensor


@triton.jit
def _normed(rows: tl.tensor, weights: tl.tensor, epsilon: float, SIZE: tl.constexpr, OFFSET: tl.constexpr) -> tl.tensor:
    scale = tl.rsqrt(tl.sum(rows * rows, -1, keep_dims=True) / SIZE + epsilon)
    return rows * scale * (weights.to(tl.float32) + OFFSET)


@triton.jit
def add_rms_norm(
    hidden: Pointer,
    addition: Pointer,  # None if there is nothing to add
    addition_weights: Pointer,  # the weights of a norm that the addition goes through first, or None
    addition_scale: float,
    weights: Pointer,
    epsilon: float,
    out: Pointer,
    SIZE: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    """Adds `addition` to `hidden` in place and writes the norm to `out`, with one program for each token."""
    columns = tl.arange(0, triton.next_power_of_2(SIZE))
    at, mask = tl.program_id(0) * SIZE + columns, columns < SIZE
    row = tl.load(hidden + at, mask, 0.0)
    if addition is not None:
        more = tl.load(addition + at, mask, 0.0).to(tl.float32)
        if addition_weights is not None:
            more = _normed(more, tl.load(addition_weights + columns, mask, 0.0), epsilon, SIZE, OFFSET)
        row = (row.to(tl.float32) + more * addition_scale).to(row.dtype)
        tl.store(hidden + at, row, mask)
    tl.store(out + at, _normed(row.to(tl.float32), tl.load(weights + columns, mask, 0.0), epsilon, SIZE, OFFSET), mask)


@triton.jit
def _norm_and_rotate(
    source: Pointer,
    weights: Pointer,
    epsilon: float,
    angles: Pointer,
    out: Pointer,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    columns = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    mask, is_low, is_turned = (heads < HEADS) & (columns < SIZE), columns < PAIRS, columns < 2 * PAIRS
    partners = tl.where(is_low, columns + PAIRS, columns - PAIRS)
    own = tl.load(source + heads * SIZE + columns, mask, 0.0).to(tl.float32)
    other = tl.load(source + heads * SIZE + partners, mask, 0.0).to(tl.float32)
    if weights is not None:
        scale = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / SIZE + epsilon)
        own *= scale * (tl.load(weights + columns, columns < SIZE, 0.0).to(tl.float32) + OFFSET)
        other *= scale * (tl.load(weights + partners, columns < SIZE, 0.0).to(tl.float32) + OFFSET)
    pairs = tl.minimum(columns, partners)
    cosines, sines = tl.load(angles + pairs, is_turned, 1.0), tl.load(angles + PAIRS + pairs, is_turned, 0.0)
    tl.store(out + heads * SIZE + columns, own * cosines + other * tl.where(is_low, -sines, sines), mask)


@triton.jit
def rope(
    query: Pointer,
    query_stride: int,
    key: Pointer,
    key_stride: int,
    query_weights: Pointer,  # the weights of the query norm, or None
    key_weights: Pointer,
    epsilon: float,
    positions: Pointer,
    cos_sin: Pointer,  # [positions, 2 * PAIRS]
    query_out: Pointer,
    key_out: Pointer,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,  # 0 in a layer without RoPE
    OFFSET: tl.constexpr,
) -> None:
    """Norms and rotates one token's heads. The result is a copy, since each value is read by two threads."""
    token = tl.program_id(0)
    angles = cos_sin + tl.load(positions + token) * 2 * PAIRS
    source, out = query + token * query_stride, query_out + token * HEADS * SIZE
    _norm_and_rotate(source, query_weights, epsilon, angles, out, HEADS, SIZE, PAIRS, OFFSET)
    source, out = key + token * key_stride, key_out + token * KEY_HEADS * SIZE
    _norm_and_rotate(source, key_weights, epsilon, angles, out, KEY_HEADS, SIZE, PAIRS, OFFSET)


@triton.jit
def gated_activation(
    gate: Pointer,
    up: Pointer,
    stride: int,
    out: Pointer,
    SIZE: tl.constexpr,
    IS_GELU: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Multiplies `up` by the activated gate. Each program takes some columns of one token."""
    token, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    at, mask = token * stride + columns, columns < SIZE
    gates = tl.load(gate + at, mask, 0.0).to(tl.float32)
    inner = gates
    if IS_GELU:  # (1 + tanh(x)) / 2 is sigmoid(2x)
        inner = 1.5957691216057308 * (gates + 0.044715 * gates * gates * gates)
    tl.store(out + token * SIZE + columns, gates * tl.sigmoid(inner) * tl.load(up + at, mask, 0.0), mask)
