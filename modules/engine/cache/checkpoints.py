"""Where to keep copies of a recurrent model's state, which cannot be cut back as keys and values can."""

import math
from typing import NamedTuple

MAX_CHECKPOINTS = 8  # for each sequence
INTERVAL = 32  # tokens. The last two checkpoints serve a reply that loses its end to a stop string or a ban.
BEFORE_PROMPT_END = 16  # the next turn may not repeat the prompt's last tokens, such as those that open the thinking


class Checkpoint(NamedTuple):
    length: int
    state: object
    is_boundary: bool  # where a prompt's new part began or ended, which an edit or a regeneration goes back to
    block: int  # what counts it, in the pool of checkpoints


def latest(checkpoints: list[Checkpoint], limit: int) -> Checkpoint | None:
    return next((each for each in reversed(checkpoints) if each.length <= limit), None)


def least_useful(checkpoints: list[Checkpoint]) -> int:
    """The index of the one to drop. Those that stay lie the further apart, the further back they are."""
    lengths = [0, *(each.length for each in checkpoints)]
    latest_turn = [index for index, each in enumerate(checkpoints) if each.is_boundary][-2:]

    def worth(index: int) -> tuple[bool, float]:
        if index >= len(checkpoints) - 2:
            return index in latest_turn, math.inf
        gap = (lengths[index + 2] - lengths[index]) / (lengths[-1] - lengths[index + 1])
        return index in latest_turn, gap * (4 if checkpoints[index].is_boundary else 1)

    return min(range(len(checkpoints)), key=worth)
