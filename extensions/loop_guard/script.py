"""Notices a reply that has fallen into a loop, and breaks out of it or ends the reply."""

from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field

from modules.extensions.interface import Candidates, Context, EndReply, Extension, Processor, Stage

LONGEST_CYCLE = 256  # tokens


class LoopGuardSettings(BaseModel):
    loop_guard: Literal["break", "end", "off"] = Field("break", description="What to do when the reply loops.")
    loop_repeats: int = Field(3, ge=2, le=20, description="A loop is a cycle written this many times in a row.")
    loop_min_tokens: int = Field(24, ge=2, le=500, description="And at least this long in all, so that rulers pass.")


class LoopGuard(Processor):
    def __init__(self, settings: Any, context: Context) -> None:
        self.context, self.ends = context, settings.loop_guard == "end"
        cycles = np.arange(1, LONGEST_CYCLE + 1)
        self.needed = np.maximum(cycles * settings.loop_repeats, settings.loop_min_tokens) - cycles
        # For each cycle length: how many of the last tokens equal the token that far before them.
        self.runs = np.zeros(LONGEST_CYCLE, int)

    def apply(self, candidates: Candidates) -> None:
        cycles = np.flatnonzero(self.runs >= self.needed) + 1
        if len(cycles) and self.ends:
            raise EndReply(f"loop_guard found a loop of {cycles[0]} tokens")
        if len(cycles):
            candidates.remove(self.context.tokens[-cycles])

    def accept(self, token: int) -> None:
        self.count(self.context.reply_length - 1)

    def rewind(self, reply_length: int) -> None:
        self.runs[:] = 0
        for position in range(max(reply_length - int(self.needed.max()), 0), reply_length):
            self.count(position)

    def count(self, position: int) -> None:
        reply = self.context.tokens[self.context.prompt_length :]
        earlier = reply[max(position - LONGEST_CYCLE, 0) : position][::-1]
        self.runs[: len(earlier)] = (self.runs[: len(earlier)] + 1) * (earlier == reply[position])


extension = Extension(
    settings=LoopGuardSettings,
    stages=[Stage(name="loop_guard", build=LoopGuard, is_on=lambda settings: settings.loop_guard != "off")],
)
