"""Gives each reply its source of drafts, and decides at each step how much is worth guessing."""

import logging
from collections import defaultdict
from typing import get_args

from modules.engine.drafts.auto import MODEL, AutoDrafter, DraftStats
from modules.engine.drafts.costs import StepCosts
from modules.engine.drafts.draft_model import DraftModel
from modules.engine.drafts.drafter import Drafter, Jacobi, Lookup
from modules.engine.prefix_cache import PrefixCache
from modules.engine.scheduler import Plan
from modules.engine.sequence import Sequence
from modules.errors import LoadError
from modules.loaders.contract import Loader
from modules.sampling.chain import Chain
from modules.settings import Settings, Speculation

logger = logging.getLogger(__name__)

_MARGIN = 1.04  # a draft must promise this much more than none, because costs are noisy
_MAX_MODEL_DRAFT = 6


class Speculator:
    def __init__(self, loader: Loader, default: str = "auto", draft_loader: Loader | None = None) -> None:
        self._loader, self._default = loader, default
        self._draft_model = DraftModel(draft_loader, loader.info) if draft_loader else None
        self._stats = DraftStats()
        self._costs: defaultdict[int, StepCosts] = defaultdict(StepCosts)  # by the number of tracks in the step
        possible = get_args(Speculation) if loader.can_rollback else ("auto", "off")
        self.methods: tuple[str, ...] = tuple(method for method in possible if method != "draft" or draft_loader)
        if default not in self.methods:
            why = "--draft-model" if loader.can_rollback else "a model whose cache can go back"
            raise LoadError(f"--speculate {default} needs {why}.")

    def drafter_for(self, settings: Settings, chain: Chain, max_tokens: int) -> Drafter | None:
        method, block, pad = settings.speculate or self._default, settings.speculate_block, self._loader.info.pad_token
        if method == "off" or not self._loader.can_rollback or max_tokens < 1:
            return None
        if method == "auto":
            return AutoDrafter(chain, self._stats)
        if method == "lookup":
            return Lookup(chain)
        if method == "draft":
            return Drafter(chain, model_tokens=block - 1)
        if method == "hybrid":
            length = settings.speculate_length
            return Jacobi(chain, block, chain.context.prompt_length if length is None else length, pad)
        return Jacobi(chain, max_tokens if method == "jacobi" else block, max_tokens, pad)

    def forget(self, sequence: Sequence) -> None:
        if self._draft_model is not None:
            self._draft_model.forget(sequence)

    def add_drafts(self, plans: list[Plan], cache: PrefixCache) -> None:
        drafts: dict[Sequence, list[int]] = {}
        drafters: dict[Sequence, AutoDrafter] = {}
        for plan in plans:
            sequence = plan.sequence
            if isinstance(sequence.drafter, AutoDrafter):
                sequence.drafter.model_tokens = 0
                drafters[sequence] = sequence.drafter
            elif sequence.drafter is not None and plan.samples:
                drafts[sequence] = sequence.drafter.propose(self._limit(sequence, len(plans)))
        if drafters and self._is_decoding(plans):
            drafts |= self._best_drafts(drafters, plans, sum(map(len, drafts.values())))
        drafts |= self._model_drafts([plan.sequence for plan in plans if plan.samples])
        extra = sum(len(draft) * len(sequence.tracks) for sequence, draft in drafts.items())
        if extra and cache.make_room(extra):
            for plan in plans:
                if draft := drafts.get(plan.sequence):
                    plan.extend(draft)

    def note_cost(self, plans: list[Plan], seconds: float) -> None:
        if self._is_decoding(plans):
            widths = [len(feed.tokens) for plan in plans for _, feed in plan.feeds]
            self._costs[len(widths)].note(sum(widths), seconds)

    @staticmethod
    def _is_decoding(plans: list[Plan]) -> bool:
        return all(
            plan.samples and feed.start and len(feed.tokens) == 1 + len(plan.draft)
            for plan in plans
            for _, feed in plan.feeds
        )

    def _limit(self, sequence: Sequence, sharing: int) -> int:
        return min(sequence.room - 1, max(self._loader.prefill_chunk // sharing, 1))

    def _best_drafts(
        self, drafters: dict[Sequence, AutoDrafter], plans: list[Plan], other_drafts: int
    ) -> dict[Sequence, list[int]]:
        """Takes guesses, likeliest first, up to the width with the most expected tokens a second."""
        tracks = sum(len(plan.feeds) for plan in plans)
        costs, width = self._costs[tracks], tracks + other_drafts
        offers = {sequence: drafter.offer(self._limit(sequence, len(plans))) for sequence, drafter in drafters.items()}
        if not costs.knows(width):
            return {}
        best_rate, lengths = self._best_lengths(
            {s: gains for s, (_, gains) in offers.items()}, costs, width, len(plans), 0
        )
        if self._draft_model is not None:
            guessed = {
                sequence: [drafter.rate(MODEL) ** n for n in range(1, min(_MAX_MODEL_DRAFT, sequence.room - 1) + 1)]
                for sequence, drafter in drafters.items()
            }
            pass_seconds = self._draft_model.costs.seconds(len(drafters))
            rate, counts = self._best_lengths(guessed, costs, width, len(plans), pass_seconds)
            if rate > best_rate:
                for sequence, count in counts.items():
                    drafters[sequence].model_tokens = count
                return {}
        return {sequence: offers[sequence][0][:length] for sequence, length in lengths.items()}

    @staticmethod
    def _best_lengths(
        gains: dict[Sequence, list[float]], costs: StepCosts, width: int, replies: int, seconds_a_depth: float
    ) -> tuple[float, dict[Sequence, int]]:
        ranked = [(gain, depth, sequence) for sequence, each in gains.items() for depth, gain in enumerate(each, 1)]
        ranked.sort(key=lambda entry: -entry[0])
        expected, deepest, seconds = float(replies), 0, costs.seconds(width)
        best_rate, best_count = _MARGIN * expected / seconds, 0
        for count, (gain, depth, sequence) in enumerate(ranked, 1):
            expected, width, deepest = expected + gain, width + len(sequence.tracks), max(deepest, depth)
            seconds = max(seconds, costs.seconds(width))
            if (rate := expected / (seconds + deepest * seconds_a_depth)) > best_rate:
                best_rate, best_count = rate, count
        return best_rate, {sequence: depth for _, depth, sequence in ranked[:best_count]}

    def _model_drafts(self, sequences: list[Sequence]) -> dict[Sequence, list[int]]:
        if self._draft_model is None:
            return {}
        counts = {s: min(s.drafter.model_tokens, self._limit(s, len(sequences))) for s in sequences if s.drafter}
        try:
            return self._draft_model.propose({sequence: count for sequence, count in counts.items() if count > 0})
        except Exception:
            logger.exception("The draft model failed; this step goes without it")
            for sequence in sequences:
                self._draft_model.forget(sequence, keep_cache=False)
            return {}
