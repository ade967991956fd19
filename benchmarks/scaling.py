"""Time and peak memory of Tiller's own work at ten times the usual sizes, on the scripted model."""

import argparse
import gc
import sys
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.store_scaling import CASES, Page, pages
from benchmarks.support.engines import Driver
from benchmarks.support.scripted import ScriptedLoader
from benchmarks.workloads import prose, unused_phrases
from modules.chat.chat import Chat
from modules.cli.serve import SWITCH_SECONDS
from modules.formats.lore import Lorebook
from modules.processes import collect_less_often
from modules.store.story_memory import Memory
from modules.story.lore import Scene
from modules.story.macros import Macros
from modules.story.prompt_parts import gather

Work = Callable[[], object]

_REPLY: dict[str, Any] = {
    "max_tokens": 200,
    "ban_eos_token": True,
    "dry_multiplier": 0.8,
    "repetition_penalty": 1.1,
    "repetition_penalty_range": 0,
    "speculate": "off",
}


def _reply(prompt: Any = "go", **fields: Any) -> Work:
    driver = Driver(ScriptedLoader(context_size=400_000, cache_tokens=800_000))
    return partial(driver.run, prompt, **_REPLY | fields)


def _phrases(count: int) -> list[str]:
    starts = [each for each in unused_phrases(count) if each.replace(" ", "").isalnum()]  # no sign of a pattern
    return [f"{starts[number % len(starts)]}y{number}" for number in range(count)]


def _schema(properties: int) -> dict[str, Any]:
    names = [f"field{number}" for number in range(properties)]
    return {"type": "object", "properties": {name: {"type": "string"} for name in names}, "required": names}


def _with_tools(count: int) -> Work:
    tools = [{"type": "function", "function": {"name": f"tool{n}", "parameters": _schema(2)}} for n in range(count)]
    return _reply(Chat([{"role": "user", "content": "go"}], tools=tools))


def _lore(entries: int) -> Work:
    raw = {"entries": {str(n): {"key": [key], "content": "A fact."} for n, key in enumerate(_phrases(entries))}}
    scene = Scene([prose()[:2000]], 1, {})
    return lambda: gather(Memory(), {"book": Lorebook(raw)}, scene, Macros(0, 0), len, 4000)


def _measure(make: Callable[[], Work]) -> tuple[float, int]:
    def seconds(work: Work) -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    least, work = min(seconds(make()) for _ in range(5)), make()
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return least, peak


def _generation() -> None:
    text = prose()
    cases: dict[str, tuple[int, Callable[[int], Work]]] = {
        "prompt tokens": (8000, lambda size: _reply(text[:size])),
        "reply tokens": (500, lambda size: _reply(max_tokens=size)),
        "messages": (100, lambda size: _reply(Chat([{"role": "user", "content": text[:80]}] * size))),
        "tools": (100, _with_tools),
        "properties in a schema": (100, lambda size: _reply(json_schema=_schema(size))),
        "stop strings": (400, lambda size: _reply(stop=_phrases(size))),
        "DRY breakers": (400, lambda size: _reply(dry_sequence_breakers=_phrases(size))),
        "banned_strings": (10_000, lambda size: _reply(banned_strings=_phrases(size))),
        "bans": (10_000, lambda size: _reply(bans=_phrases(size))),
        "bans with a star": (200, lambda size: _reply(bans=[f"the * {each}" for each in _phrases(size)])),
        "texts in logit_bias": (100, lambda size: _reply(logit_bias=dict.fromkeys(_phrases(size), -1))),
        "lore entries": (500, _lore),
    }
    for name, (usual, build) in cases.items():
        (seconds, peak), (more_seconds, more_peak) = (_measure(partial(build, size)) for size in (usual, 10 * usual))
        ratios = f"time {more_seconds / seconds:.1f}x, memory {more_peak / peak:.1f}x"
        print(f"{usual} to {10 * usual} {name}: {ratios}", flush=True)


def _store() -> None:
    sys.setswitchinterval(SWITCH_SECONDS)
    collect_less_often()
    gc.freeze()  # These three are as in the server.
    with pages(1) as usual, pages(10) as larger:
        for name, case in CASES:
            (seconds, peak), (more_seconds, more_peak) = (_measure(partial(work, case)) for work in (usual, larger))
            waits = (larger(partial(Page.longest_save_during, case=case))() for _ in range(3))
            print(
                f"{name}: {1000 * seconds:.0f} to {1000 * more_seconds:.0f} ms, time {more_seconds / seconds:.1f}x,"
                f" memory {more_peak / peak:.1f}x; a draft's longest save {1000 * max(waits):.0f} ms",
                flush=True,
            )


def main() -> None:
    parts = {"generation": _generation, "store": _store}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for name, part in parts.items():
        if only in (None, name):
            part()


if __name__ == "__main__":
    main()
