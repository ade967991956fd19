"""What a cache records about one sequence, while it runs and while it is remembered afterwards."""

from dataclasses import dataclass, field
from typing import NamedTuple

from modules.engine.sequence import Sequence


class Checkpoint(NamedTuple):
    """A copy of the recurrent state after `length` tokens."""

    length: int
    state: object
    is_boundary: bool  # An edit or a regeneration goes back to where a prompt's new part began or ended.
    block: int  # The pool of checkpoints counts it under this number.


@dataclass(eq=False)
class Entry:
    sequence: Sequence
    slot: int = 0
    blocks: list[int] = field(default_factory=list)
    checkpoints: list[Checkpoint] = field(default_factory=list)
    checkpoint_due: int = 0  # The checkpoint near the prompt's end is still to be saved at this length.
    before_draft: tuple[int, object] = (0, None)  # This length and its state are kept until the next commit.
