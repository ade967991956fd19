"""The arguments of the fused step. T is the number of tokens fed, D the size of a head, and K a token's experts."""

from typing import Any, NamedTuple

from modules.kernels.matmul import Floats
from modules.loaders.batch import Ints
from modules.models.quants import Bytes


class Model(NamedTuple):
    operations: Any  # records of `OPERATION`
    matrices: Any  # records of `MATRIX`
    epsilon: float
    residual_scale: float
    input_form: int  # the form of quantised inputs that the matrices take
    cache_element_bytes: int
    cache_tile: int


class Inputs(NamedTuple):
    hidden: Floats  # [T, hidden] The residual stream, which starts as the embeddings.
    positions: Ints  # [T]
    last_seen: Ints  # [T] The last position that each token attends to.
    cos_sin: Floats  # [T, tables, the rotated part of D] Cosines, then sines.
    feed_indices: Ints  # [T]
    feeds: Ints  # [feeds, 3] Each feed's first token, its end, and the address of its recurrent state.
    blocks: Ints  # [2, feeds, blocks] The addresses of the full layers' blocks, and of the sliding windows'.
    groups: Ints  # [groups, 2] The first token and the count of neighbours that attend together.
    logit_rows: Ints  # The tokens whose logits are needed.
    logits: Floats
    controls: Ints  # [T] Which of the directions is added to each token, or -1.
    directions: Floats  # [controls, layers, hidden]
    states: Floats  # [T, layers, hidden] This gets `hidden` after each layer, unless it is empty.


class Scratch(NamedTuple):
    """The first four have a row for each token, and then K rows for each token, grouped by expert."""

    floats: Floats  # The inputs of the next projection.
    quants: Bytes  # The same inputs, quantised.
    wide: Floats  # A mixer's projections, the router's logits, or gate and up.
    delta: Floats  # The latest mixer or feed-forward result, which is added to `hidden`.
    heads: Floats  # [threads, rows of a group, D] Queries, and then what they attended to.
    scores: Floats  # [threads, rows of a group, positions] The last column holds the row's sum.
    choices: Ints  # [T, K] Each token's experts, which `group_by_expert` replaces with their rows.
    shares: Floats  # [T, K]
    expert_rows: Ints  # [experts]
    pieces: Ints  # [pieces, 3] An expert, its first row and their count.
    piece_counts: Ints  # [layers] Each layer has its own count, since a late thread may still read an earlier one.
