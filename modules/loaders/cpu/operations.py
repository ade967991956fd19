"""The operations to which a model is lowered. The step runs a flat list of them, and knows no family of models."""

from typing import Any

import numpy as np

# The kinds of operation. Each ends before the next begins, and its work is shared among the threads.
(
    ADD_AND_NORM,  # adds the last part's result to the residual stream, and norms that for the next part
    PROJECT,  # multiplies by some matrices
    STORE_KV,
    ATTEND,
    DELTA_RULE,
    QUANTISE,  # prepares a mixer's result for its output projection
    CHOOSE_EXPERTS,
    GROUP_BY_EXPERT,
    COPY_TO_EXPERTS,
    PROJECT_EXPERTS,
    ACTIVATE,
) = range(11)

# Which of a batch's tokens an operation serves. Once the last layer has cached what it must, only the logits matter.
ALL_TOKENS, FROM_FIRST_LOGITS, ONLY_LOGITS = range(3)

# Where a projection writes.
TO_WIDE, TO_DELTA, TO_LOGITS = range(3)

NO_WINDOW = 2**31

# An operation uses only some of these, and the rest are 0. Weights are given by their addresses.
_WHOLE_NUMBERS = (
    "kind",
    "tokens",
    "layer",
    "width",  # the width of the rows that the operation works on
    # Norms
    "weights",
    "post_weights",  # the weights of the post-norm on the previous part's result, if there is one
    "adds",  # 0 only before the first layer
    "ends_layer",  # Control vectors are added here, and hidden states are read.
    # Projections
    "matrix",
    "matrix_count",
    "target",
    # Feed-forward parts
    "experts",
    "normalises_shares",
    "takes_floats",  # Some of the experts' matrices take floats, so those must be copied as well as the quants.
    "uses_gelu",
    # Both kinds of mixer
    "heads",  # the query heads, or a delta net's value heads
    "key_heads",
    "head_size",
    "cache_offset",  # Where this layer's part of a block, or of a recurrent state, begins.
    # Attention
    "query_stride",  # from one head's query to the next, which is further if gates lie between them
    "query_norm",
    "key_norm",
    "rope_table",  # -1 in a layer without RoPE
    "pairs_neighbours",
    "window",
    "block_table",  # 1 for the sliding windows' table
    # Delta nets
    "key_size",
    "conv_size",
    "conv_weights",  # [conv_size, channels]
    "decay_weights",  # [2, heads]: -exp(A_log), and the bias of the time step
    "tiles_heads",
)
OPERATION = np.dtype([*((name, np.int64) for name in _WHOLE_NUMBERS), ("scale", np.float64), ("score_cap", np.float64)])

Operation = Any  # one record of that type
