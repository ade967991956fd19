"""The stage that holds a reply to its grammar."""

import llguidance
import numpy as np

from modules.errors import GenerationFailed
from modules.sampling import kernels
from modules.sampling.candidates import SamplerCandidates
from modules.sampling.processor import DeadEnd, LogitsProcessor


class Grammar(LogitsProcessor):
    """Comes first, while the candidates are still the whole vocabulary."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher
        self._consumed = 0
        self._check()

    def apply(self, candidates: SamplerCandidates) -> None:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)
        self._check()
        kernels.apply_bitmask(candidates.logits, mask)
        candidates.invalidate()
        if candidates.max_logit() == -np.inf:
            raise DeadEnd("the model has no token that the grammar allows here")

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._consumed += 1

    def rewind(self, reply_length: int) -> None:
        self._matcher.rollback(self._consumed - reply_length)
        self._consumed = reply_length

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GenerationFailed(f"The grammar could not be followed: {self._matcher.get_error()[:500]}")
