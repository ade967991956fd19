"""Time and peak memory of Tiller's own work at ten times the usual sizes, on the scripted model."""

import time
import tracemalloc
from collections.abc import Callable
from typing import Any

from benchmarks.workloads import prose, unused_phrases
from modules.chat.chat import Chat
from tests.support.engines import Driver
from tests.support.scripted import ScriptedLoader

_REPLY = {
    "max_tokens": 200,
    "ban_eos_token": True,
    "dry_multiplier": 0.8,
    "repetition_penalty": 1.1,
    "speculate": "off",
}


def _measure(prompt: Any, fields: dict[str, Any]) -> tuple[float, int]:
    def run() -> float:
        driver, started = Driver(ScriptedLoader(context_size=200_000, cache_tokens=400_000)), time.perf_counter()
        driver.run(prompt, **_REPLY, repetition_penalty_range=0, **fields)
        return time.perf_counter() - started

    seconds = min(run() for _ in range(5))
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


def main() -> None:
    text = prose()
    cases: dict[str, tuple[int, Callable[[int], tuple[Any, dict[str, Any]]]]] = {
        "prompt tokens": (8000, lambda size: (text[:size], {})),
        "chat messages": (100, lambda size: (Chat([{"role": "user", "content": text[:80]}] * size), {})),
        "stop strings": (400, lambda size: ("go", {"stop": unused_phrases(size)})),
        "banned phrases": (400, lambda size: ("go", {"banned_strings": unused_phrases(size)})),
    }
    for name, (usual, build) in cases.items():
        (seconds, peak), (more_seconds, more_peak) = (_measure(*build(size)) for size in (usual, 10 * usual))
        print(f"{usual} to {10 * usual} {name}: time {more_seconds / seconds:.1f}x, memory {more_peak / peak:.1f}x")


if __name__ == "__main__":
    main()
