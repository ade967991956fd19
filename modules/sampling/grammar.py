"""The stage that holds a reply to its grammar."""

import llguidance
import numpy as np

from modules.errors import GenerationFailed
from modules.sampling import kernels
from modules.sampling.candidates import SamplerCandidates
from modules.sampling.processor import DeadEnd, LogitsProcessor


def apply_mask(matcher: llguidance.LLMatcher, candidates: SamplerCandidates) -> None:
    """The candidates must still be the whole vocabulary."""
    mask = np.frombuffer(matcher.compute_bitmask(), np.uint32)
    _check(matcher)
    kernels.apply_bitmask(candidates.logits, mask)
    candidates.invalidate()
    if candidates.max_logit() == -np.inf:
        raise DeadEnd("the model has no token that the grammar allows here")


def _check(matcher: llguidance.LLMatcher) -> None:
    if matcher.is_error():
        raise GenerationFailed(f"The grammar could not be followed: {matcher.get_error()[:500]}")


class Grammar(LogitsProcessor):
    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher
        self._consumed = 0
        _check(matcher)

    def apply(self, candidates: SamplerCandidates) -> None:
        apply_mask(self._matcher, candidates)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._consumed += 1

    def rewind(self, reply_length: int) -> None:
        self._matcher.rollback(self._consumed - reply_length)
        self._consumed = reply_length
