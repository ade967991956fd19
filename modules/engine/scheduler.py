"""Decides who runs, and which tokens each of them feeds in this step."""

from collections import deque
from dataclasses import dataclass, field

from modules.engine.prefix_cache import PrefixCache, Track
from modules.engine.sequence import Sequence
from modules.loaders.contract import Feed, Loader

_WORTH_WAITING_FOR = 16  # prompt tokens that another request is about to compute


@dataclass
class Plan:
    sequence: Sequence
    feeds: list[tuple[Track, Feed]]
    samples: bool  # whether every track reaches its end in this step
    draft: list[int] = field(default_factory=list)

    def extend(self, draft: list[int]) -> None:
        self.draft = draft
        self.feeds = [
            (track, feed._replace(tokens=[*feed.tokens, *draft], rows=feed.rows + len(draft)))
            for track, feed in self.feeds
        ]


class Scheduler:
    def __init__(self, loader: Loader, parallel: int) -> None:
        self._loader, self._parallel = loader, parallel
        self.cache = PrefixCache(loader)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first

    def schedule(self) -> list[Plan]:
        self._admit()
        while not self.cache.make_room() and len(self.running) > 1:
            self._preempt(self.running[-1])
        somebody_waits = any(sequence.chain.reply for sequence in self.running) and len(self.running) > 1
        budget = self._loader.mixed_prefill_chunk if somebody_waits else self._loader.prefill_chunk
        plans = []
        for sequence in self.running:
            plan, budget = self._plan(sequence, budget)
            if plan.feeds:
                plans.append(plan)
        return plans

    def remove(self, sequence: Sequence, keep_cache: bool) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        for track in sequence.tracks:
            self.cache.detach(track, keep_cache)

    def _preempt(self, sequence: Sequence) -> None:
        """The cache is full. The reply goes on later, from its tokens."""
        self.remove(sequence, keep_cache=False)
        self.waiting.appendleft(sequence)

    def _admit(self) -> None:
        for sequence in list(self.waiting):
            if len(self.running) >= self._parallel:
                break
            if self.running and not self._fits(sequence):
                break
            if self._twin_is_prefilling(sequence):
                continue
            self.waiting.remove(sequence)
            self.running.append(sequence)
            for track in sequence.tracks:
                self.cache.attach(track, sequence.first_needed_row(track))
            if sequence.cached_tokens is None:
                main = sequence.tracks[0]
                sequence.cached_tokens = 0 if main.source else main.fed

    def _fits(self, newcomer: Sequence) -> bool:
        everyone = [*self.running, newcomer]
        tracks = sum(len(sequence.tracks) for sequence in everyone)
        tokens = sum(sequence.size for sequence in everyone)
        return tracks <= self._loader.max_sequences and tokens + tracks <= self._loader.cache_tokens

    def _twin_is_prefilling(self, sequence: Sequence) -> bool:
        """This is how `n` choices, or requests with one long system prompt, compute it once."""
        track = sequence.tracks[0]
        reusable = sequence.first_needed_row(track)
        return self._loader.can_rollback and any(
            track.shares_with(other.tracks[0], reusable) >= other.tracks[0].fed + _WORTH_WAITING_FOR
            for other in self.running
        )

    def _plan(self, sequence: Sequence, budget: int) -> tuple[Plan, int]:
        """A track's last token is free of the budget, and waits until the other track is as far."""
        ends = []
        for track in sequence.tracks:
            taken = min(len(track.tokens) - 1 - track.fed, budget)
            ends.append(track.fed + taken)
            budget -= taken
        samples = all(end == len(track.tokens) - 1 for track, end in zip(sequence.tracks, ends, strict=True))
        feeds = []
        for track, end in zip(sequence.tracks, ends, strict=True):
            if tokens := track.tokens[track.fed : end + samples]:
                assert track.id is not None
                rows = max(end + samples - sequence.first_needed_row(track), 0)
                feeds.append((track, Feed(track.id, track.fed, tokens, rows, track.source)))
        return Plan(sequence, feeds, samples), budget
