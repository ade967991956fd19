"""The arguments of the fused step. T is the number of tokens fed, D the size of a head."""

from typing import Any, NamedTuple

from modules.loaders.batch import Ints
from modules.loaders.fused.matmul import Activations, Floats

QUERY, KEY, VALUE, ATTENTION_OUT, GATE, UP, DOWN, MATRICES_PER_LAYER = range(8)


class Model(NamedTuple):
    matrices: Any  # each layer's seven, then the head
    norms: Floats  # [2 * layers + 1, hidden]
    head_norms: Floats  # [2 * layers, D] for queries and keys; empty if the model has none
    windows: Ints  # [layers] how many positions a layer sees
    uses_rope: Ints  # [layers] whether a layer uses RoPE
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float
    attention_scale: float
    residual_scale: float
    cache_kind: int


class Inputs(NamedTuple):
    hidden: Floats  # [T, hidden] embeddings at first
    positions: Ints  # [T]
    cos_sin: Floats  # [T, D] cosines, then sines
    feed_indices: Ints  # [T]
    blocks: Ints  # [feeds, ...] addresses; a block is [layers, kv_heads, keys then values, BLOCK_SIZE * D]
    groups: Ints  # [groups, 2] first token and count of neighbours that attend together
    logit_rows: Ints  # the tokens whose logits are needed
    logits: Floats


class Scratch(NamedTuple):
    activations: Activations  # [T, ...] inputs of the next product
    wide: Floats  # [T, ...] queries, keys and values; or gate and up
    delta: Floats  # [T, hidden] what the last block adds to `hidden`
    heads: Floats  # [threads, rows of a group, D] queries, then what they attended to
    scores: Floats  # [threads, rows of a group, ...] the last column holds the row's sum
