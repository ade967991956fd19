"""The statistics for the log, `/metrics` and the Model tab. They never include a prompt or a reply."""

import collections
import logging
import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from modules.engine.messages import StepOutput
from modules.router.generation import Generation

logger = logging.getLogger(__name__)


class Statistics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.last_step = StepOutput([], 0, 0, 0, 0)
        self.steps: collections.deque[tuple[float, int]] = collections.deque(
            maxlen=512
        )  # Each entry is a step's seconds and its number of tokens.
        self.totals: collections.Counter[str] = collections.Counter()  # the sum of each field of `Usage`
        self._last_step_time: float | None = None
        self._requests = Counter("tiller_requests", "Finished replies.", ["ending"], registry=registry)
        self._tokens = Counter("tiller_tokens", "Tokens of finished requests.", ["kind"], registry=registry)
        self._first_token = Histogram("tiller_first_token_seconds", "Time to the first token.", registry=registry)
        for name, description, read in (
            ("running_requests", "Replies in the batch.", lambda: self.last_step.running),
            ("waiting_requests", "Replies waiting for a place.", lambda: self.last_step.waiting),
            ("cache_used_tokens", "Tokens in the cache.", lambda: self.last_step.cache_used),
            ("cache_size_tokens", "Tokens that the cache may hold.", lambda: self.last_step.cache_size),
        ):
            Gauge(f"tiller_{name}", description, registry=registry).set_function(read)

    def note_step(self, step: StepOutput) -> None:
        now = time.perf_counter()
        if self._last_step_time is not None and (tokens := sum(len(output.tokens) for output in step.outputs)):
            self.steps.append((now - self._last_step_time, tokens))
        self._last_step_time = now if step.running else None
        self.last_step = step

    def forget_model(self) -> None:
        """Resets the Model tab's figures. The counters of `/metrics` keep their values."""
        self.steps.clear()
        self.totals.clear()

    def note_end(self, generation: Generation) -> None:
        now, usage = time.perf_counter(), generation.usage
        endings = [reply.ending for reply in generation.replies if reply.ending]
        for ending in endings:
            self._requests.labels(ending.reason).inc()
        self.totals.update(vars(usage))
        for kind, count in vars(usage).items():
            self._tokens.labels(kind.removesuffix("_tokens")).inc(count)
        timing = "no token"
        if first := min(
            (reply.first_token_time for reply in generation.replies if reply.first_token_time), default=None
        ):
            self._first_token.observe(first - generation.started)
            rate = usage.completion_tokens / (now - generation.started)
            timing = f"first after {first - generation.started:.2f} s, {rate:.1f} a second"
        why = ", ".join(
            sorted({f"{ending.reason} ({ending.detail})" if ending.detail else ending.reason for ending in endings})
        )
        logger.info(
            "%s %s: %d prompt tokens (%d cached), %d new, %s; ended by %s",
            generation.request.origin,
            generation.id[:8],
            usage.prompt_tokens,
            usage.cached_tokens,
            usage.completion_tokens,
            timing,
            why,
        )
