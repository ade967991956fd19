"""The tokens still in play at one step."""

import numpy as np
from numpy.typing import ArrayLike

from modules.sampling import kernels
from modules.sampling.kernels import Floats, Ids


class Candidates:
    """`ids` ascend and `logits` belong to them; a logit of -inf marks a removed token.

    The list starts as the whole vocabulary and shrinks with each cut. It remembers its maximum and
    its sum until it changes, so change it only through its methods.
    """

    __slots__ = ("_log_total", "_top", "ids", "logits")

    def __init__(self, ids: Ids, logits: Floats) -> None:
        self._replace(ids, logits)

    def add(self, tokens: ArrayLike, amounts: ArrayLike) -> None:
        """Adds to the logits of those of the tokens that are in play: one amount, or one each."""
        ids = _token_array(tokens)
        each = np.empty(len(ids), np.float32)
        each[:] = amounts
        kernels.add(self.ids, self.logits, ids, each)
        self._changed()

    def remove(self, tokens: ArrayLike) -> bool:
        """Does nothing, and returns False, if no token would be left."""
        self._changed()
        return kernels.remove(self.ids, self.logits, _token_array(tokens))

    def set_logits(self, logits: ArrayLike) -> None:
        """One new logit for each of `ids`. Removed tokens stay removed, and one always stays."""
        given = np.asarray(logits, np.float32).reshape(self.logits.shape)
        if np.isnan(given).any():
            raise ValueError("a logit is NaN")
        in_play = (self.logits > -np.inf) & (given > -np.inf)
        if in_play.any():
            self._replace(self.ids, np.where(in_play, given.clip(-kernels.LIMIT, kernels.LIMIT), np.float32(-np.inf)))

    def probabilities(self) -> Floats:
        """One for each of `ids`."""
        return kernels.probabilities(self.logits, self._highest(), self._log_sum())

    def logprob(self, token: int) -> float:
        return kernels.logit_of(self.ids, self.logits, token) - self._highest() - self._log_sum()

    def likeliest(self, count: int) -> list[tuple[int, float]]:
        """Tokens with their log-probabilities, highest first."""
        if count <= 0:
            return []
        ids, logits = kernels.likeliest(self.ids, self.logits, count)
        top, log_sum = self._highest(), self._log_sum()
        pairs = [(token, logit - top - log_sum) for token, logit in zip(ids.tolist(), logits.tolist(), strict=True)]
        return sorted(pairs, key=lambda pair: -pair[1])

    # The rest is for the built-in stages, not for extensions.

    def _replace(self, ids: Ids, logits: Floats, top: float | None = None) -> None:
        self.ids, self.logits = ids, logits
        self._top: float | None = top
        self._log_total: float | None = None

    def _changed(self) -> None:
        self._top = self._log_total = None

    def _copy(self) -> "Candidates":
        twin = Candidates(self.ids, self.logits.copy())
        twin._top, twin._log_total = self._top, self._log_total
        return twin

    def _highest(self) -> float:
        if self._top is None:
            self._top = kernels.highest(self.logits)
        return self._top

    def _log_sum(self) -> float:
        """Minus the top token's log-probability."""
        if self._log_total is None:
            self._log_total = kernels.log_total(self.logits, self._highest())
        return self._log_total

    def _entropy(self) -> float:
        return kernels.entropy(self.logits, self._highest(), self._log_sum())

    def _count(self) -> int:
        return int(np.count_nonzero(self.logits > -np.inf))

    def _keep_from(self, logit: float) -> None:
        """The highest always stays."""
        top = self._highest()
        self._replace(*kernels.at_least(self.ids, self.logits, min(logit, top)), top)

    def _keep_from_logprob(self, logprob: float) -> None:
        self._keep_from(self._highest() + self._log_sum() + logprob)


def _token_array(tokens: ArrayLike) -> Ids:
    ids = np.ascontiguousarray(tokens, np.int32)
    if ids.ndim != 1:
        raise ValueError("tokens should be a flat list of ids")
    return ids
