"""Mirostat and adaptive-p, which run last and adapt to the tokens that were drawn."""

import math
from abc import ABC, abstractmethod
from typing import Generic, TypeVar

import numpy as np

from modules.sampling.candidates import SamplerCandidates
from modules.sampling.processor import LogitsProcessor

State = TypeVar("State")


class Steering(LogitsProcessor, ABC, Generic[State]):
    def __init__(self, initial: State) -> None:
        self._states = [initial]

    @abstractmethod
    def _next(self, token: int, before: SamplerCandidates, after: SamplerCandidates) -> State: ...

    def learn(self, token: int, before: SamplerCandidates, after: SamplerCandidates) -> None:
        """Updates the state after `accept`, from the candidates as they were before and after this stage."""
        self._states[-1] = self._next(token, before, after)

    def accept(self, token: int) -> None:
        self._states.append(self._states[-1])

    def rewind(self, reply_length: int) -> None:
        del self._states[reply_length + 1 :]


class Mirostat(Steering[float]):
    def __init__(self, tau: float, eta: float) -> None:
        super().__init__(2 * tau)
        self._tau, self._eta = tau, eta

    def apply(self, candidates: SamplerCandidates) -> None:
        candidates.keep_from_logprob(-self._states[-1] * math.log(2))

    def _next(self, token: int, before: SamplerCandidates, after: SamplerCandidates) -> float:
        surprise = -after.logprob(token) / math.log(2)
        return self._states[-1] - self._eta * (surprise - self._tau)


class AdaptiveP(Steering[tuple[float, float]]):
    def __init__(self, target: float, decay: float) -> None:
        super().__init__((target / (1 - decay), 1 / (1 - decay)))
        self._target, self._decay = target, decay

    def apply(self, candidates: SamplerCandidates) -> None:
        weighted, weight = self._states[-1]
        aim = min(max(2 * self._target - weighted / weight, 0.0), 1.0)
        distance = np.abs(candidates.probabilities() - aim) / 0.3
        candidates.set_logits(5 - 10 * distance**2 / (1 + distance))

    def _next(self, token: int, before: SamplerCandidates, after: SamplerCandidates) -> tuple[float, float]:
        weighted, weight = self._states[-1]
        return math.exp(before.logprob(token)) + self._decay * weighted, 1 + self._decay * weight
