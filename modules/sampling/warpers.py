"""The stages that depend only on the current logits: truncation and temperature."""

import math
from dataclasses import dataclass

import numpy as np

from modules.sampling import kernels
from modules.sampling.candidates import SamplerCandidates
from modules.sampling.processor import LogitsProcessor, SamplerContext

_MIN_TEMPERATURE = 1e-6


@dataclass
class TopNSigma(LogitsProcessor):
    sigmas: float

    def apply(self, candidates: SamplerCandidates) -> None:
        candidates.keep_from(candidates.max_logit() - self.sigmas * kernels.deviation(candidates.logits))


@dataclass
class Temperature(LogitsProcessor):
    temperature: float

    def apply(self, candidates: SamplerCandidates) -> None:
        kernels.divide(candidates.logits, max(self.temperature, _MIN_TEMPERATURE))
        candidates.invalidate()


@dataclass
class DynamicTemperature(LogitsProcessor):
    low: float
    high: float
    exponent: float

    def apply(self, candidates: SamplerCandidates) -> None:
        count = candidates.count()
        if count > 1:
            normalised_entropy = min(candidates.entropy() / math.log(count), 1.0)
            Temperature(self.low + (self.high - self.low) * normalised_entropy**self.exponent).apply(candidates)


@dataclass
class Quadratic(LogitsProcessor):
    factor: float
    curve: float

    def apply(self, candidates: SamplerCandidates) -> None:
        kernels.smooth(candidates.logits, candidates.max_logit(), self.factor, self.curve)
        candidates.invalidate()


@dataclass
class TopK(LogitsProcessor):
    count: int

    def apply(self, candidates: SamplerCandidates) -> None:
        if self.count < len(candidates.ids):
            _, logits = kernels.top_k(candidates.ids, candidates.logits, self.count)
            candidates.keep_from(float(logits.min()))


@dataclass
class TopP(LogitsProcessor):
    mass: float
    deepest: float = math.inf  # If min-p comes next, the tokens that it will remove need not be ranked here.

    def apply(self, candidates: SamplerCandidates) -> None:
        top = candidates.max_logit()
        ids, logits = kernels.top_p(
            candidates.ids, candidates.logits, top, candidates.log_sum_exp(), self.mass, self.deepest
        )
        candidates.replace(ids, logits, top)


@dataclass
class TypicalP(LogitsProcessor):
    mass: float

    def apply(self, candidates: SamplerCandidates) -> None:
        top, log_sum = candidates.max_logit(), candidates.log_sum_exp()
        candidates.replace(*kernels.typical(candidates.ids, candidates.logits, top, log_sum, self.mass))


@dataclass
class EpsilonCutoff(LogitsProcessor):
    units: float

    def apply(self, candidates: SamplerCandidates) -> None:
        candidates.keep_from_logprob(math.log(self.units) + math.log(1e-4))


@dataclass
class EtaCutoff(LogitsProcessor):
    units: float

    def apply(self, candidates: SamplerCandidates) -> None:
        log_eta = math.log(self.units) + math.log(1e-4)
        candidates.keep_from_logprob(min(log_eta, log_eta / 2 - candidates.entropy()))


@dataclass
class TailFree(LogitsProcessor):
    """Tail-free sampling is the only stage that has to sort all the probabilities."""

    mass: float
    vocabulary_size: int

    def apply(self, candidates: SamplerCandidates) -> None:
        # Zeros beyond the first two add no curvature.
        ranked = np.zeros(min(len(candidates.ids) + 2, self.vocabulary_size))
        ranked[: len(candidates.ids)] = np.sort(candidates.probabilities())[::-1]
        curvature = np.cumsum(np.abs(np.diff(ranked, 2)))
        count = 1 + int(np.searchsorted(curvature, self.mass * curvature[-1], "right")) if len(curvature) else 1
        candidates.replace(*kernels.top_k(candidates.ids, candidates.logits, count))


@dataclass
class TopA(LogitsProcessor):
    factor: float

    def apply(self, candidates: SamplerCandidates) -> None:
        log_share = math.log(self.factor) - candidates.log_sum_exp()
        if log_share <= 0:  # A larger share would remove even the top token.
            candidates.keep_from(candidates.max_logit() + log_share)


@dataclass
class MinP(LogitsProcessor):
    share: float

    def apply(self, candidates: SamplerCandidates) -> None:
        candidates.keep_from(candidates.max_logit() + math.log(self.share))


@dataclass
class ExcludeTopChoices(LogitsProcessor):
    threshold: float
    probability: float
    protected: frozenset[int]
    context: SamplerContext

    def apply(self, candidates: SamplerCandidates) -> None:
        if self.context.random("xtc") >= self.probability:
            return
        log_threshold = math.log(self.threshold) if self.threshold else -math.inf
        bound = candidates.max_logit() + candidates.log_sum_exp() + log_threshold
        ids, logits = kernels.at_least(candidates.ids, candidates.logits, bound)
        if len(ids) > 1:
            removed, values = ids.tolist(), logits.tolist()
            del removed[-1 - values[::-1].index(min(values))]
            if self.protected.isdisjoint(removed):
                candidates.remove(removed)
