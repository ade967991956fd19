"""The one generation loop: schedule, run, record."""

import time
from collections.abc import Callable

from modules.engine.drafts.speculator import Speculator
from modules.engine.messages import Ending, Output, StepOutput, Submit
from modules.engine.scheduler import Plan, Scheduler
from modules.engine.sequence import Sequence
from modules.extensions.registry import Extensions
from modules.loaders.contract import Loader, Logits
from modules.sampler_hijack import Sampler


class Engine:
    def __init__(
        self,
        loader: Loader,
        parallel: int = 8,
        extensions: Extensions | None = None,
        speculator: Speculator | None = None,
    ) -> None:
        self._loader = loader
        self._extensions = extensions or Extensions()
        self.sampler = Sampler(loader.info.vocabulary, self._extensions.stage_kinds)
        self.scheduler = Scheduler(loader, parallel)
        self.speculator = speculator or Speculator(loader)
        self._sequences: dict[int, Sequence] = {}
        self._refused: list[Output] = []
        self._suspects: list[Sequence] = []  # they shared a pass that failed, so each tries one alone

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._refused)

    def submit(self, submit: Submit) -> None:
        try:
            settings = self._extensions.settings_model.model_construct(**submit.settings)
            chain = self.sampler.chain(settings, submit.sampler_input)
            sequence = Sequence(
                submit, chain, self._loader.info, self.speculator.drafter_for(settings, chain, submit.max_tokens)
            )
        except Exception as error:
            self._refused.append(Output(submit.request, ending=Ending.from_error(error)))
            return
        self._sequences[submit.request] = sequence
        self.scheduler.waiting.append(sequence)

    def abort(self, request: int) -> None:
        if sequence := self._sequences.pop(request, None):
            self.speculator.forget(sequence)
            self.scheduler.remove(sequence, keep_cache=not (sequence.ending and sequence.ending.reason == "error"))

    def step(self, before_sampling: Callable[[], None] = lambda: None) -> StepOutput:
        is_retry = bool(self._suspects)
        plans = self._isolate(self.scheduler.schedule())
        if plans:
            if not is_retry:
                self.speculator.add_drafts(plans, self.scheduler.cache)
            self._run(plans, before_sampling)
        outputs, self._refused = self._refused, []
        for plan in plans:
            if output := plan.sequence.take_output():
                outputs.append(output)
                if output.ending:
                    self.abort(output.request)
        scheduler = self.scheduler
        cache = (scheduler.cache.used, self._loader.cache_tokens)
        return StepOutput(outputs, len(scheduler.running), len(scheduler.waiting), *cache)

    def _isolate(self, plans: list[Plan]) -> list[Plan]:
        while self._suspects:
            suspect = self._suspects.pop(0)
            if alone := [plan for plan in plans if plan.sequence is suspect]:
                return alone
        return plans

    def _run(self, plans: list[Plan], before_sampling: Callable[[], None]) -> None:
        started = time.perf_counter()
        try:
            logits = self._loader.forward([feed for plan in plans for _, feed in plan.feeds])
        except Exception as error:
            self._recover(plans, error)
            return
        self.speculator.note_cost(plans, time.perf_counter() - started)
        before_sampling()
        row = 0
        for plan in plans:
            rows = []
            for track, feed in plan.feeds:
                track.fed += len(feed.tokens)
                rows.append(logits[row : row + feed.rows])
                row += feed.rows
            try:
                self._record(plan, rows)
            except Exception as error:
                plan.sequence.ending = Ending.from_error(error)

    def _record(self, plan: Plan, rows: list[Logits]) -> None:
        sequence = plan.sequence
        sampled_rows = 1 + len(plan.draft) if plan.samples else 0
        sequence.score(rows[0][: len(rows[0]) - sampled_rows])
        if plan.samples:
            sequence.advance([track_rows[-sampled_rows:] for track_rows in rows], plan.draft)
            for track in sequence.tracks:
                # Beyond the last token lie refused guesses, or tokens that a ban took back.
                is_whole = sequence.ending is not None and not plan.draft
                self.scheduler.cache.truncate(track, len(track.tokens) - (not is_whole))

    def _recover(self, plans: list[Plan], error: Exception) -> None:
        """Only a request that fails on its own, with no idle cache in its way, is given up."""
        for plan in plans:
            for track, feed in plan.feeds:
                track.fed = self._loader.truncate(feed.sequence, feed.start)
        freed_memory = self.scheduler.cache.clear()
        if len(plans) == 1 and not freed_memory and not plans[0].draft:
            plans[0].sequence.ending = Ending.from_error(error)
        else:
            self._suspects = [plan.sequence for plan in plans]
