"""RoPE's cosines and sines.

They are computed in 32 bits and in this order, because that is how the models were trained. For safetensors the
library is torch, because a last bit that moves changes the text of a seed; GGUF files need only numpy.
"""

import math
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from modules.models.layers.attention import Rope
from modules.models.spec import ModelSpec


def cos_sin_tables(spec: ModelSpec, context_size: int, library: ModuleType) -> NDArray[np.float32]:
    """[positions, ropes, twice the most pairs that any of them turns]: the cosines, then the sines."""
    pairs = max((rope.turning_pairs for rope in spec.ropes), default=0)
    tables, positions = [], library.arange(context_size + 1, dtype=library.float32)
    for rope in spec.ropes:
        frequencies = library.zeros(pairs, dtype=library.float32)
        frequencies[: rope.turning_pairs] = _frequencies(rope, rope.size, context_size, library)[: rope.turning_pairs]
        angles = library.outer(positions, frequencies)
        tables.append(np.asarray(library.hstack([library.cos(angles), library.sin(angles)]) * rope.amplitude))
    return np.stack(tables, axis=1) if tables else np.ones((context_size + 1, 0, 2), np.float32)


def cos_sin_at(spec: ModelSpec, cos_sin: NDArray[np.float32], positions: NDArray[np.int64]) -> NDArray[np.float32]:
    """The tables' rows for some tokens. With M-RoPE, `positions` has three rows: the times, rows and columns."""
    if positions.ndim == 1:
        return cos_sin[positions]
    found = cos_sin[positions[0]]
    for table, rope in enumerate(spec.ropes):
        for axis, count in enumerate(rope.mrope_sections[1:], 1):
            pairs = np.arange(axis, min(3 * count, rope.size // 2), 3)  # The three axes take turns.
            columns = np.concatenate([pairs, pairs + rope.size // 2])
            found[:, table, columns] = cos_sin[positions[axis], table][:, columns]
    return found


def turn_by(cos_sin: NDArray[np.float32], distance: int) -> NDArray[np.float32]:
    """Returns the cosines and sines that move a cached key by `distance`, without scaling it by the amplitude again."""
    turn = cos_sin[abs(distance)] / cos_sin[0, :, :1]
    turn[:, turn.shape[1] // 2 :] *= np.sign(distance)
    return turn


def _frequencies(rope: Rope, size: int, context_size: int, library: ModuleType) -> Any:
    pairs = library.arange(size // 2, dtype=library.float32)
    periods = rope.theta ** (2 * pairs / size)  # in positions for each radian
    # LongRoPE's set is chosen once, since keys that were cached with one set are wrong with the other.
    if divisors := (context_size > rope.original_context and rope.long_divisors) or rope.divisors:
        periods = library.asarray(divisors, dtype=library.float32) * periods
    plain = 1 / periods
    if rope.scaling == "linear":
        return plain / rope.factor
    if rope.scaling == "llama3":
        turns = rope.original_context / (math.tau / plain)
        kept = ((turns - rope.slow_turns) / (rope.fast_turns - rope.slow_turns)).clip(0, 1)
        return (1 - kept) * plain / rope.factor + kept * plain
    if rope.scaling == "yarn":
        start, end = _yarn_ramp(rope, size)
        kept = 1 - ((pairs - start) / (end - start or 1e-3)).clip(0, 1)
        return 1 / (rope.factor * periods) * (1 - kept) + plain * kept
    return plain


def _yarn_ramp(rope: Rope, head_size: int) -> tuple[float, float]:
    """The pairs that make `fast_turns` and `slow_turns` within the original context."""
    start, end = (
        head_size * math.log(rope.original_context / (turns * math.tau)) / (2 * math.log(rope.theta))
        for turns in (rope.fast_turns, rope.slow_turns)
    )
    if rope.rounds_ramp:
        start, end = math.floor(start), math.ceil(end)
    return max(start, 0), min(end, head_size - 1)
