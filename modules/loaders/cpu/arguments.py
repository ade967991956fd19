"""The arguments of the fused step. T is the number of tokens fed, D the size of a head, K a token's experts."""

from typing import Any, NamedTuple

from modules.kernels.matmul import Floats
from modules.loaders.batch import Ints
from modules.models.quants import Bytes

# A layer's first matrices. Then come each expert's gate, up and down; a dense layer has no router, and one of each.
QUERY, KEY, VALUE, ATTENTION_OUT, ROUTER = range(5)


class Model(NamedTuple):
    matrices: Any  # each layer's, then the head
    norms: Floats  # [2 * layers + 1, hidden]
    post_norms: Floats  # [2 * layers, hidden] for what each block adds; empty if the model has none, like the next
    head_norms: Floats  # [2 * layers, D] for queries and keys
    windows: Ints  # [layers] how many positions a layer sees
    rope_tables: Ints  # [layers] which table a layer uses, or -1
    heads: int
    kv_heads: int
    head_size: int
    mlp_size: int  # padded
    experts: int
    normalises_shares: bool
    experts_take_floats: bool
    uses_gelu: bool
    rotates_neighbours: bool
    epsilon: float
    attention_scale: float
    attention_cap: float  # or 0
    residual_scale: float
    input_form: int  # that of the matrices which take no floats
    cache_element_bytes: int
    cache_tile: int


class Inputs(NamedTuple):
    hidden: Floats  # [T, hidden] embeddings at first
    positions: Ints  # [T]
    last_seen: Ints  # [T] the last position that a token attends to
    cos_sin: Floats  # [T, tables, the rotated part of D] cosines, then sines
    feed_indices: Ints  # [T]
    blocks: Ints  # [feeds, ...] addresses; a block is [layers, kv_heads, keys then values, ...]
    groups: Ints  # [groups, 2] first token and count of neighbours that attend together
    logit_rows: Ints  # the tokens whose logits are needed
    logits: Floats
    controls: Ints  # [T] which of the directions is added to a token, or -1
    directions: Floats  # [..., layers, hidden]
    states: Floats  # [T, layers, hidden] gets `hidden` after each layer, unless it is empty


class Scratch(NamedTuple):
    """The first four have a row for each token, and then K rows for each token, grouped by expert."""

    floats: Floats  # inputs of the next product
    quants: Bytes  # the same, quantised
    wide: Floats  # queries, keys and values; the router's logits; or gate and up
    delta: Floats  # what the last block adds to `hidden`
    heads: Floats  # [threads, rows of a group, D] queries, then what they attended to
    scores: Floats  # [threads, rows of a group, ...] the last column holds the row's sum
    choices: Ints  # [T, K] experts, then their rows
    shares: Floats  # [T, K]
    expert_rows: Ints  # [experts]
    pieces: Ints  # [..., 3] expert, first row and count
    piece_counts: Ints  # [layers], because a thread that is late must count the items that the others counted
