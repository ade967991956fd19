"""RoPE's cosines and sines.

They are computed with torch, in 32 bits and in this order, because that is how the models were trained, and
because a last bit that moves changes the text of a seed.
"""

import math

import torch

from modules.loaders.fused.matmul import Floats
from modules.loaders.spec import Rope


def cos_sin_table(rope: Rope, head_size: int, positions: int) -> Floats:
    """[positions, head_size]: the cosines, then the sines."""
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), _frequencies(rope, head_size))
    return (torch.cat([angles.cos(), angles.sin()], dim=1) * rope.amplitude).numpy()


def _frequencies(rope: Rope, head_size: int) -> torch.Tensor:
    pairs = torch.arange(head_size // 2, dtype=torch.float32)
    periods = rope.theta ** (2 * pairs / head_size)  # in positions for each radian
    plain = 1 / periods
    if rope.scaling == "linear":
        return plain / rope.factor
    if rope.scaling == "llama3":
        turns = rope.original_context / (math.tau / plain)
        kept = ((turns - rope.slow_turns) / (rope.fast_turns - rope.slow_turns)).clamp(0, 1)
        return (1 - kept) * plain / rope.factor + kept * plain
    if rope.scaling == "yarn":
        start, end = _yarn_ramp(rope, head_size)
        kept = 1 - ((pairs - start) / (end - start or 1e-3)).clamp(0, 1)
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
