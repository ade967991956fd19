"""Tiller against llama-server, both over HTTP and with the same threads."""

import argparse
import re
import shlex
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from benchmarks.comparing import compare, show
from benchmarks.harness import post, server_process, serving, tiller, tokens_a_second
from benchmarks.workloads import NO_DRAFTS, SAMPLERS, completions, prose
from modules.loaders.options import LoadOptions


def compare_servers(title: str, ports: Mapping[str, int], measure: Callable[[int, int], float], rounds: int) -> None:
    def side(port: int) -> Callable[[int], float]:
        return lambda number: measure(port, number)

    compare(title, {name: side(port) for name, port in ports.items()}, rounds)


def reading_rate(port: int, prompt: list[int]) -> float:
    started = time.perf_counter()
    post(port, "/v1/completions", SAMPLERS | {"prompt": prompt, "max_tokens": 1})
    return len(prompt) / (time.perf_counter() - started)


def resident_bytes(port: int, field: str) -> int:
    """Sums a field of Linux's process status over a server and all its children."""
    server = server_process(port)
    statuses = (Path(f"/proc/{each.pid}/status").read_text() for each in (server, *server.children(recursive=True)))
    return 1024 * sum(int(size) for status in statuses for size in re.findall(rf"{field}:\s+(\d+)", status))


def compare_memory(ports: Mapping[str, int]) -> None:
    """The kernel keeps each process's peak, so nothing has to watch the servers while they are timed."""
    if sys.platform == "linux":
        for title, field in (("Peak memory, with mapped files", "VmHWM"), ("Memory now, without them", "RssAnon")):
            show(title, {name: [resident_bytes(port, field) / 1e6] for name, port in ports.items()}, "MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", required=True, help="its path; build it for this CPU")
    parser.add_argument("--gguf", required=True, help="the model")
    parser.add_argument("--model", help="the same model in safetensors, for Tiller to run instead")
    parser.add_argument("--peer-flags", default="", help="more flags for llama-server")
    parser.add_argument("--context", type=int, help="measure one stream after a prompt of this length instead")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--threads", type=int, default=LoadOptions().thread_count)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    slots = ["-np", 1, "-c", flags.context + 1024] if flags.context else ["-np", 8, "-c", 8192]
    peer = [flags.llama_server, "-m", flags.gguf, "-t", flags.threads, *slots, *shlex.split(flags.peer_flags)]
    context = ["--ctx-size", flags.context + 1024] if flags.context else []
    with (
        serving(peer, "--port") as theirs,
        tiller("--model", flags.model or flags.gguf, "--threads", flags.threads, *context, *NO_DRAFTS) as ours,
    ):
        ports, tokens, rounds = {"llama-server": theirs, "Tiller": ours}, flags.tokens, flags.rounds
        text = post(ours, "/v1/internal/encode", {"text": prose()})["tokens"]
        for port in ports.values():
            tokens_a_second(port, completions(1 if flags.context else 8, 2, 0, SAMPLERS))
        if flags.context:
            long = SAMPLERS | {"prompt": text[: flags.context]}
            compare_servers(f"Prompt of {flags.context}", ports, lambda port, _: reading_rate(port, long["prompt"]), 1)
            compare_servers(
                "One stream after it",
                ports,
                lambda port, n: tokens_a_second(port, completions(1, tokens, n, long)),
                rounds,
            )
            compare_memory(ports)
            return
        compare_servers(
            "One stream, samplers",
            ports,
            lambda port, n: tokens_a_second(port, completions(1, tokens, n, SAMPLERS)),
            rounds,
        )
        compare_servers(
            "Eight streams, samplers",
            ports,
            lambda port, n: tokens_a_second(port, completions(8, tokens, n, SAMPLERS)),
            rounds,
        )
        compare_servers(
            "Prompt of 512", ports, lambda port, n: reading_rate(port, text[512 * n : 512 * (n + 1)]), rounds
        )
        compare_memory(ports)


if __name__ == "__main__":
    main()
