"""The drafter for `--speculate auto`, which weighs each source of guesses by how often it has been right."""

from collections import defaultdict
from typing import NamedTuple

from modules.engine.drafts.drafter import Lookup
from modules.loaders.contract import Logits
from modules.sampling.chain import Chain

Source = tuple[str, int]  # a source's name and its level of confidence
MODEL: Source = ("draft model", 0)

_MAX_DRAFT = 15
_HOPE = 0.7  # A draft model is assumed to have this acceptance rate until it is measured.
_MIN_GAIN = 0.08
_MAX_NGRAMS = 200_000
_CONFIDENCE_OF_RUN = (0, 1, 2, 3, 4, 4, 5, 5, 5, 5, 6, 6, 6, 6, 6, 6, 7)


class DraftToken(NamedTuple):
    token: int
    source: Source


class DraftStats:
    """Acceptance rates and n-grams from the replies with one cache salt. The n-grams reveal pieces of their text."""

    def __init__(self) -> None:
        self.rates: dict[Source, float] = {MODEL: _HOPE}
        # This maps the last one or two tokens to the model's usual next token, and that token's lead in votes.
        self._ngrams: dict[tuple[int, ...], tuple[int, int]] = {}

    def add_ngram(self, earlier: int, last: int, token: int, is_real: bool) -> None:
        """Records the token that followed two others.

        A prediction made after a rejected guess never replaces an entry.
        """
        if len(self._ngrams) > _MAX_NGRAMS:
            self._ngrams.clear()
        if not is_real:
            self._ngrams.setdefault((last,), (token, 0))
            return
        for key in ((last,), (earlier, last)):
            known, votes = self._ngrams.get(key, (token, 0))
            if known == token:
                self._ngrams[key] = (token, min(votes + 1, 4))
            else:
                self._ngrams[key] = (known, votes - 1) if votes > 1 else (token, 1)

    def predict(self, earlier: int, last: int) -> list[DraftToken]:
        entries = (("after two", self._ngrams.get((earlier, last))), ("after one", self._ngrams.get((last,))))
        return [DraftToken(entry[0], (name, entry[1])) for name, entry in entries if entry]


class AutoDrafter(Lookup):
    """Scores each source's guess against the real token, even if it was not drafted, so learning is free."""

    def __init__(self, chain: Chain, stats: DraftStats) -> None:
        super().__init__(chain)
        self._stats = stats
        # A draft model is scored only while it is used, so each new reply raises a low rate to give it another try.
        stats.rates[MODEL] += 0.1 * max(_HOPE - stats.rates[MODEL], 0)
        self._rates: defaultdict[Source, list[float]] = defaultdict(lambda: [0.0, 0.0])  # this reply's hits and tries
        self._trajectory: dict[int, int] = {}
        self._options: list[list[DraftToken]] = []  # the candidates at each position of the last proposal
        self._proposal: list[int] = []
        self._last_two = [-1, -1]

    def rate(self, source: Source) -> float:
        hits, tries = self._rates[source]
        return (hits + 6 * self._overall(source)) / (tries + 6)

    def _overall(self, source: Source) -> float:
        name, confidence = source
        return self._stats.rates.get(source, 0.2 + 0.1 * confidence if name == "lookup" else 0.15 + 0.1 * confidence)

    def offer(self, limit: int) -> tuple[list[int], list[float]]:
        """A draft, and for each of its tokens the chance that it and all before it are right."""
        run, copied = self._continuation(min(limit, _MAX_DRAFT))
        earlier, last = self._last_two = [-1, -1, *self.chain.context.tokens[-2:].tolist()][-2:]
        tokens: list[int] = []
        gains, gain, self._options = [], 1.0, []
        for depth in range(min(limit, _MAX_DRAFT)):
            options = self._stats.predict(earlier, last)
            if copied:
                options.append(DraftToken(copied[depth], ("lookup", _CONFIDENCE_OF_RUN[min(run + depth, 16)])))
            if (position := len(self.chain.reply) + depth) in self._trajectory:
                options.append(DraftToken(self._trajectory[position], ("trajectory", 0)))
            self._options.append(options)
            rate, token = max(((self.rate(source), token) for token, source in options), default=(0.0, 0))
            if (gain := gain * rate) < _MIN_GAIN:
                break
            copied = copied if copied and copied[depth] == token else []
            tokens.append(token)
            gains.append(gain)
            earlier, last = last, token
        self._proposal = tokens
        return tokens, gains

    def observe(self, start: int, draft: list[int], accepted: int, rows: Logits) -> None:
        written = self.chain.reply[start:]
        for depth, (token, options) in enumerate(zip(written, self._options, strict=False)):
            if written[:depth] == self._proposal[:depth]:
                for guess in options:
                    self._score(guess.source, guess.token == token)
        if self.model_tokens:
            for depth in range(min(accepted + 1, len(draft))):
                self._score(MODEL, depth < accepted)
        if self._options:
            earlier, last = self._last_two
            for token in written:
                self._stats.add_ngram(earlier, last, token, is_real=True)
                earlier, last = last, token
        self._options, self._trajectory = [], {}
        for row in range(accepted + 1, len(rows)):
            predicted = self._trajectory[start + row] = int(rows[row].argmax())
            self._stats.add_ngram(-1, draft[row - 1], predicted, is_real=False)

    def _score(self, source: Source, hit: bool) -> None:
        record = self._rates[source]
        record[:] = 0.95 * record[0] + hit, 0.95 * record[1] + 1
        self._stats.rates[source] = 0.98 * self._overall(source) + 0.02 * hit
