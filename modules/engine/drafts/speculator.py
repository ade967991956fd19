"""Gives each reply its source of drafts, and decides at each step how much is worth guessing."""

import logging
from collections import defaultdict
from typing import get_args

from modules.engine.drafts.auto import MODEL, AutoDrafter, DraftStats
from modules.engine.drafts.costs import StepCosts
from modules.engine.drafts.draft_model import DraftModel
from modules.engine.drafts.drafter import Drafter, Jacobi, Lookup
from modules.engine.group import SequenceGroup
from modules.engine.messages import Submit
from modules.engine.scheduler import ScheduledGroup, Scheduler
from modules.errors import LoadError
from modules.loaders.contract import Loader
from modules.sampling.chain import Chain
from modules.settings import Settings, Speculation

logger = logging.getLogger(__name__)

_MARGIN = 1.04  # A draft must promise this speed-up over plain decoding, because the measured costs are noisy.
_MAX_MODEL_DRAFT = 6


class Speculator:
    def __init__(self, loader: Loader, default: str, draft_model: DraftModel | None) -> None:
        self._loader, self._default = loader, default
        self._draft_model = draft_model
        self._stats: defaultdict[str, DraftStats] = defaultdict(DraftStats)  # by cache salt
        self._share = 1  # the most guesses for one reply in this step
        self._costs: defaultdict[int, StepCosts] = defaultdict(StepCosts)  # by the number of sequences in the step
        self.methods: tuple[str, ...] = tuple(each for each in get_args(Speculation) if each != "draft" or draft_model)
        if default not in self.methods:
            raise LoadError(f"--speculate {default} needs --draft-model.")

    def drafter_for(self, settings: Settings, chain: Chain, submit: Submit) -> Drafter | None:
        max_tokens = submit.max_tokens
        method, block, pad = settings.speculate or self._default, settings.speculate_block, self._loader.info.pad_token
        if method == "off" or max_tokens < 1:
            return None
        if method == "auto":
            return AutoDrafter(chain, self._stats[submit.cache_salt])
        if method == "lookup":
            return Lookup(chain)
        if method == "draft":
            return Drafter(chain, model_tokens=block - 1)
        if method == "hybrid":
            length = settings.speculate_length
            return Jacobi(chain, block, chain.context.prompt_length if length is None else length, pad)
        return Jacobi(chain, max_tokens if method == "jacobi" else block, max_tokens, pad)

    def forget(self, group: SequenceGroup) -> None:
        if self._draft_model is not None:
            self._draft_model.forget(group)

    def add_drafts(self, plans: list[ScheduledGroup], scheduler: Scheduler) -> None:
        is_shared = len({plan.group.submit.owner for plan in plans}) > 1  # A wide step would delay the other requests.
        self._share = max(
            (self._loader.mixed_prefill_chunk if is_shared else self._loader.prefill_chunk) // len(plans), 1
        )
        drafts: dict[SequenceGroup, list[int]] = {}
        drafters: dict[SequenceGroup, AutoDrafter] = {}
        for plan in plans:
            group = plan.group
            if isinstance(group.drafter, AutoDrafter):
                group.drafter.model_tokens = 0
                drafters[group] = group.drafter
            elif group.drafter is not None and self._may_guess(plan):
                drafts[group] = group.drafter.propose(self._limit(group))
        if drafters and self._is_decoding(plans):
            drafts |= self._best_drafts(drafters, plans, sum(map(len, drafts.values())))
        drafts |= self._model_drafts([plan.group for plan in plans if self._may_guess(plan)])
        for plan in plans:
            if (draft := drafts.get(plan.group)) and scheduler.reserve(plan.group, len(draft)):
                plan.extend(draft)

    def note_cost(self, plans: list[ScheduledGroup], seconds: float) -> None:
        if self._is_decoding(plans):
            widths = [len(chunk.tokens) for plan in plans for chunk in plan.chunks]
            self._costs[len(widths)].note(sum(widths), seconds)

    def _may_guess(self, plan: ScheduledGroup) -> bool:
        """After a wrong guess a recurrent model goes back to where the guesses began, and reads the right ones again.

        That step has no guesses, or the part that is read again could grow without end.
        """
        return plan.samples and (self._loader.can_rollback or all(len(chunk.tokens) == 1 for chunk in plan.chunks))

    @staticmethod
    def _is_decoding(plans: list[ScheduledGroup]) -> bool:
        return all(
            plan.samples and len(sequence.tokens) > 1 and len(tokens) == 1 + len(plan.draft)
            for plan in plans
            for sequence, tokens, *_ in plan.chunks
        )

    def _limit(self, group: SequenceGroup) -> int:
        return min(group.room - 1, self._share)

    def _best_drafts(
        self, drafters: dict[SequenceGroup, AutoDrafter], plans: list[ScheduledGroup], other_drafts: int
    ) -> dict[SequenceGroup, list[int]]:
        """Takes guesses, likeliest first, up to the width with the most expected tokens a second."""
        sequences = sum(len(plan.chunks) for plan in plans)
        costs, width = self._costs[sequences], sequences + other_drafts
        offers = {group: drafter.offer(self._limit(group)) for group, drafter in drafters.items()}
        if not costs.knows(width):
            return {}
        best_rate, lengths = self._best_lengths(
            {s: gains for s, (_, gains) in offers.items()}, costs, width, len(plans), 0
        )
        if self._draft_model is not None:
            guessed = {
                group: [drafter.rate(MODEL) ** n for n in range(1, min(_MAX_MODEL_DRAFT, group.room - 1) + 1)]
                for group, drafter in drafters.items()
            }
            pass_seconds = self._draft_model.costs.seconds(len(drafters))
            rate, counts = self._best_lengths(guessed, costs, width, len(plans), pass_seconds)
            if rate > best_rate:
                for group, count in counts.items():
                    drafters[group].model_tokens = count
                return {}
        return {group: offers[group][0][:length] for group, length in lengths.items()}

    @staticmethod
    def _best_lengths(
        gains: dict[SequenceGroup, list[float]], costs: StepCosts, width: int, replies: int, seconds_a_depth: float
    ) -> tuple[float, dict[SequenceGroup, int]]:
        ranked = [(gain, depth, group) for group, each in gains.items() for depth, gain in enumerate(each, 1)]
        ranked.sort(key=lambda entry: -entry[0])
        expected, deepest, seconds = float(replies), 0, costs.seconds(width)
        best_rate, best_count = _MARGIN * expected / seconds, 0
        for count, (gain, depth, group) in enumerate(ranked, 1):
            expected, width, deepest = expected + gain, width + len(group.sequences), max(deepest, depth)
            seconds = max(seconds, costs.seconds(width))
            if (rate := expected / (seconds + deepest * seconds_a_depth)) > best_rate:
                best_rate, best_count = rate, count
        return best_rate, {group: depth for _, depth, group in ranked[:best_count]}

    def _model_drafts(self, groups: list[SequenceGroup]) -> dict[SequenceGroup, list[int]]:
        if self._draft_model is None:
            return {}
        counts = {s: min(s.drafter.model_tokens, self._limit(s)) for s in groups if s.drafter}
        try:
            return self._draft_model.propose({group: count for group, count in counts.items() if count > 0})
        except Exception:
            logger.exception("The draft model failed; this step goes without it")
            for group in groups:
                self._draft_model.forget(group, keep_cache=False)
            return {}
