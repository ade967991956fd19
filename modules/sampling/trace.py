"""Records what each stage did to the top candidates."""

import math

from modules.sampling.candidates import SamplerCandidates
from modules.sampling.dry import Dry
from modules.sampling.processor import LogitsProcessor, SamplerContext
from modules.sampling.records import Repeat, StageTrace

SHOWN = 10
_MAX_PASSAGE = 64
_ROUNDING = 1e-4


class Tracer:
    def __init__(self, context: SamplerContext, candidates: SamplerCandidates, shown: int = SHOWN) -> None:
        self._context, self._shown = context, shown
        self.stages = [StageTrace("model", candidates.count(), candidates.likeliest(self._shown), [], [], [])]

    def after(self, name: str, processor: LogitsProcessor | None, candidates: SamplerCandidates) -> None:
        moves = [(token, before, candidates.logprob(token)) for token, before in self.stages[-1].top]
        removed = [token for token, _, after in moves if after == -math.inf]
        lowered = [(token, before, after) for token, before, after in moves if -math.inf < after < before - _ROUNDING]
        repeats = self._repeats(processor) if isinstance(processor, Dry) else []
        self.stages.append(
            StageTrace(name, candidates.count(), candidates.likeliest(self._shown), removed, lowered, repeats)
        )

    def _repeats(self, dry: Dry) -> list[Repeat]:
        leading = {token for token, _ in self.stages[-1].top}
        tokens = self._context.tokens
        return [
            Repeat(token, length, position, tokens[position - min(length, _MAX_PASSAGE) : position].tolist())
            for token, length, position in dry.matches()
            if token in leading
        ]
