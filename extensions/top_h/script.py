"""Top-H sampling (arXiv 2509.02510): keeps the likeliest tokens, up to a share of the entropy."""

import numpy as np
from pydantic import BaseModel, Field

from modules.extensions.interface import Candidates, Extension, Processor, Stage

CONSIDERED = 100  # tokens, as in transformers


class TopHSettings(BaseModel):
    top_h: float = Field(0.4, ge=0, le=1, description="The share of the entropy to keep; 0 is off.")


class TopH(Processor):
    def __init__(self, share: float) -> None:
        self.share = share

    def apply(self, candidates: Candidates) -> None:
        tokens, logprobs = map(np.array, zip(*candidates.likeliest(CONSIDERED), strict=True))
        logprobs -= np.logaddexp.reduce(logprobs)
        entropies = np.cumsum(-np.exp(logprobs) * logprobs)
        count = max(np.count_nonzero(entropies <= self.share * entropies[-1]), 1)
        candidates.keep(np.isin(candidates.ids, tokens[:count]))


stage = Stage(
    name="top_h",
    build=lambda settings, context: TopH(settings.top_h),
    is_on=lambda settings: settings.top_h > 0,
    after="quadratic_sampling",
    in_greedy=False,
)
extension = Extension(settings=TopHSettings, stages=[stage])
