"""Notes what each stage did to the leading candidates."""

import math

from modules.sampling.candidates import Candidates
from modules.sampling.dry import Dry
from modules.sampling.processor import Context, Processor
from modules.sampling.records import Repeat, StageTrace

SHOWN = 10
_LONGEST_PASSAGE = 64
_ROUNDING = 1e-4


class Tracer:
    def __init__(self, context: Context, candidates: Candidates, shown: int = SHOWN) -> None:
        self._context, self._shown = context, shown
        self.stages = [StageTrace("model", candidates._count(), candidates.likeliest(self._shown), [], [], [])]

    def after(self, name: str, processor: Processor, candidates: Candidates) -> None:
        moves = [(token, before, candidates.logprob(token)) for token, before in self.stages[-1].top]
        removed = [token for token, _, after in moves if after == -math.inf]
        lowered = [(token, before, after) for token, before, after in moves if -math.inf < after < before - _ROUNDING]
        repeats = self._repeats(processor) if isinstance(processor, Dry) else []
        self.stages.append(
            StageTrace(name, candidates._count(), candidates.likeliest(self._shown), removed, lowered, repeats)
        )

    def _repeats(self, dry: Dry) -> list[Repeat]:
        leading = {token for token, _ in self.stages[-1].top}
        tokens = self._context.tokens
        return [
            Repeat(token, length, position, tokens[position - min(length, _LONGEST_PASSAGE) : position].tolist())
            for token, length, position in dry.matches()
            if token in leading
        ]
