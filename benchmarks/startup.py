"""A second start against llama-server's, and the memory that each then holds."""

import argparse
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import psutil

from benchmarks.comparing import compare
from benchmarks.harness import serving, tiller, tokens_a_second
from benchmarks.workloads import NO_DRAFTS, SAMPLERS, completions, prose
from modules.loaders.options import LoadOptions

Start = Callable[[], AbstractContextManager[int]]


def _seconds(start: Start, _: int) -> float:
    started = time.perf_counter()
    with start():
        return time.perf_counter() - started


def _megabytes(start: Start, _: int) -> float:
    """Of the process that holds the model, after a reply that nearly fills the context."""
    with start() as port:
        tokens_a_second(port, completions(1, 32, 0, SAMPLERS | {"prompt": prose()[:4000]}))
        return max(child.memory_info().rss for child in psutil.Process().children(recursive=True)) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", required=True, help="its path")
    parser.add_argument("--gguf", required=True)
    parser.add_argument("--model", help="the same model in safetensors")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    peer = [flags.llama_server, "-m", flags.gguf, "-t", LoadOptions().thread_count, "-np", 1, "-c", 1024]
    starts: dict[str, Start] = {"llama-server": partial(serving, peer, "--port")}
    for name, model in (("Tiller", flags.gguf), ("Tiller, safetensors", flags.model)):
        if model:
            starts[name] = partial(tiller, "--model", model, "--ctx-size", 1024, *NO_DRAFTS)
    for start in starts.values():
        _seconds(start, 0)
    compare("To a healthy /health", {name: partial(_seconds, s) for name, s in starts.items()}, flags.rounds, "s")
    compare("Resident memory", {name: partial(_megabytes, s) for name, s in starts.items()}, 1, "MB")


if __name__ == "__main__":
    main()
