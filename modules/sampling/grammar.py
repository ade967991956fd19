"""The stage that constrains a reply to a grammar."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import llguidance
import numpy as np

from modules.errors import TooCostly
from modules.sampling import kernels
from modules.sampling.candidates import SamplerCandidates
from modules.sampling.processor import DeadEnd, LogitsProcessor

_INITIAL_SECONDS, _SECONDS_PER_TOKEN = 0.15, 0.01
_SMALL_VOCABULARY = 50_000  # A larger vocabulary gets proportionally more time per token.


@dataclass
class GrammarBudget:
    """Limits the CPU time of one request's grammar, because all other replies wait for it."""

    field: str = "grammar_string"
    seconds: float = _INITIAL_SECONDS

    @contextmanager
    def spending(self, earned: float = 0) -> Iterator[None]:
        if self.seconds < 0:
            allowed = f"about {1000 * _SECONDS_PER_TOKEN:g} ms a token"
            raise TooCostly(self.field, f"following it takes more than a request's budget of {allowed}; simplify it")
        started = time.thread_time()
        yield
        self.seconds += earned - (time.thread_time() - started)


def apply_mask(matcher: llguidance.LLMatcher, candidates: SamplerCandidates, budget: GrammarBudget) -> None:
    """Removes the tokens that the grammar forbids. The candidates must still be the whole vocabulary."""
    with budget.spending(earned=_SECONDS_PER_TOKEN * max(len(candidates.logits) / _SMALL_VOCABULARY, 1)):
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint32)
    if matcher.is_error():
        raise TooCostly(budget.field, f"it could not be followed within a step's budget: {matcher.get_error()[:300]}")
    kernels.apply_bitmask(candidates.logits, mask)
    candidates.invalidate()
    if candidates.max_logit() == -np.inf:
        raise DeadEnd("the model has no token that the grammar allows here")


class Grammar(LogitsProcessor):
    def __init__(self, matcher: llguidance.LLMatcher, budget: GrammarBudget) -> None:
        self._matcher, self._budget = matcher, budget
        self._consumed = 0

    def apply(self, candidates: SamplerCandidates) -> None:
        apply_mask(self._matcher, candidates, self._budget)

    def accept(self, token: int) -> None:
        with self._budget.spending():
            self._matcher.consume_token(token)
        self._consumed += 1

    def rewind(self, reply_length: int) -> None:
        self._matcher.rollback(self._consumed - reply_length)
        self._consumed = reply_length
