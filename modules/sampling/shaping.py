"""The stages that depend on this step's logits alone: cuts and temperatures."""

import math
from dataclasses import dataclass

import numpy as np

from modules.sampling import kernels
from modules.sampling.candidates import Candidates
from modules.sampling.processor import Context, Processor

_COLDEST = 1e-6


@dataclass
class TopNSigma(Processor):
    sigmas: float

    def apply(self, candidates: Candidates) -> None:
        candidates._keep_from(candidates._highest() - self.sigmas * kernels.deviation(candidates.logits))


@dataclass
class Temperature(Processor):
    temperature: float

    def apply(self, candidates: Candidates) -> None:
        kernels.divide(candidates.logits, max(self.temperature, _COLDEST))
        candidates._changed()


@dataclass
class DynamicTemperature(Processor):
    low: float
    high: float
    exponent: float

    def apply(self, candidates: Candidates) -> None:
        count = candidates._count()
        if count > 1:
            doubt = min(candidates._entropy() / math.log(count), 1.0)
            Temperature(self.low + (self.high - self.low) * doubt**self.exponent).apply(candidates)


@dataclass
class Quadratic(Processor):
    factor: float
    curve: float

    def apply(self, candidates: Candidates) -> None:
        kernels.smooth(candidates.logits, candidates._highest(), self.factor, self.curve)
        candidates._changed()


@dataclass
class TopK(Processor):
    count: int

    def apply(self, candidates: Candidates) -> None:
        if self.count < len(candidates.ids):
            _, logits = kernels.likeliest(candidates.ids, candidates.logits, self.count)
            candidates._keep_from(float(logits.min()))


@dataclass
class TopP(Processor):
    mass: float
    deepest: float = math.inf  # if min-p comes next, what it will remove need not be ranked here

    def apply(self, candidates: Candidates) -> None:
        top = candidates._highest()
        ids, logits = kernels.nucleus(
            candidates.ids, candidates.logits, top, candidates._log_sum(), self.mass, self.deepest
        )
        candidates._replace(ids, logits, top)


@dataclass
class TypicalP(Processor):
    mass: float

    def apply(self, candidates: Candidates) -> None:
        top, log_sum = candidates._highest(), candidates._log_sum()
        candidates._replace(*kernels.typical(candidates.ids, candidates.logits, top, log_sum, self.mass))


@dataclass
class EpsilonCutoff(Processor):
    units: float

    def apply(self, candidates: Candidates) -> None:
        candidates._keep_from_logprob(math.log(self.units) + math.log(1e-4))


@dataclass
class EtaCutoff(Processor):
    units: float

    def apply(self, candidates: Candidates) -> None:
        log_eta = math.log(self.units) + math.log(1e-4)
        candidates._keep_from_logprob(min(log_eta, log_eta / 2 - candidates._entropy()))


@dataclass
class TailFree(Processor):
    """The one stage whose definition needs every probability in order."""

    mass: float
    vocabulary_size: int

    def apply(self, candidates: Candidates) -> None:
        ranked = np.zeros(min(len(candidates.ids) + 2, self.vocabulary_size))  # later zeros add no curvature
        ranked[: len(candidates.ids)] = np.sort(candidates.probabilities())[::-1]
        curvature = np.cumsum(np.abs(np.diff(ranked, 2)))
        count = 1 + int(np.searchsorted(curvature, self.mass * curvature[-1], "right")) if len(curvature) else 1
        candidates._replace(*kernels.likeliest(candidates.ids, candidates.logits, count))


@dataclass
class TopA(Processor):
    factor: float

    def apply(self, candidates: Candidates) -> None:
        log_share = math.log(self.factor) - candidates._log_sum()
        if log_share <= 0:  # otherwise even the top token would go
            candidates._keep_from(candidates._highest() + log_share)


@dataclass
class MinP(Processor):
    share: float

    def apply(self, candidates: Candidates) -> None:
        candidates._keep_from(candidates._highest() + math.log(self.share))


@dataclass
class ExcludeTopChoices(Processor):
    threshold: float
    probability: float
    protected: frozenset[int]
    context: Context

    def apply(self, candidates: Candidates) -> None:
        if self.context.random("xtc") >= self.probability:
            return
        log_threshold = math.log(self.threshold) if self.threshold else -math.inf
        bound = candidates._highest() + candidates._log_sum() + log_threshold
        ids, logits = kernels.at_least(candidates.ids, candidates.logits, bound)
        if len(ids) > 1:
            removed, values = ids.tolist(), logits.tolist()
            del removed[-1 - values[::-1].index(min(values))]
            if self.protected.isdisjoint(removed):
                candidates.remove(removed)
