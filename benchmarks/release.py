"""This checkout against another, such as the last release, on the other benchmarks' work."""

import argparse
import contextlib
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.harness import Body, post, tiller, tokens_a_second
from benchmarks.llama_server import compare_servers, reading_rate
from benchmarks.loop import one_layer_model
from benchmarks.steering import VARIANTS
from benchmarks.workloads import GREEDY, MEDIUM, OPENINGS, REWRITES, SAMPLERS, SMALL, chat, completions, prose
from benchmarks.workloads import unused_phrases as phrases

Measure = Callable[[int, int], float]  # from a port and a round's number to tokens a second


def _streams(count: int, tokens: int, settings: Body) -> Measure:
    return lambda port, number: tokens_a_second(port, completions(count, tokens, number, settings))


def _prose(port: int, start: int, length: int) -> list[int]:
    return post(port, "/v1/internal/encode", {"text": prose()})["tokens"][start : start + length]


def _reading(length: int) -> Measure:
    return lambda port, number: reading_rate(port, _prose(port, 600 * (number + 1) + length, length))


def _after_prompt(count: int, length: int, port: int, number: int) -> float:
    """The prompt is read beforehand."""
    settings = SAMPLERS | {"prompt": _prose(port, 0, length)}
    tokens_a_second(port, completions(1, 1, number, settings))
    return tokens_a_second(port, completions(count, 64, number, settings))


def _rewriting(count: int, port: int, number: int) -> float:
    bodies = [chat(REWRITES[(number + n) % 4], 64) | GREEDY for n in range(count)]
    tokens_a_second(port, [body | {"max_tokens": 1} for body in bodies])
    return tokens_a_second(port, bodies)


def _translating(method: str, port: int, _: int) -> float:
    started, tokens = time.perf_counter(), 0
    for text in OPENINGS:
        body = GREEDY | {"prompt": f"translate English to German: {text}", "speculate": method, "max_tokens": 40}
        tokens += post(port, "/v1/completions", body)["usage"]["completion_tokens"]
    return tokens / (time.perf_counter() - started)


def _workloads(one_layer: str, gguf: str | None) -> dict[str, tuple[list[str], dict[str, Measure]]]:
    plain: dict[str, Measure] = {"one stream": _streams(1, 64, SAMPLERS), "eight streams": _streams(8, 64, SAMPLERS)}
    usual = plain | {"a prompt of 512": _reading(512)}
    drafts: dict[str, Measure] = {
        "drafts, rewriting": partial(_rewriting, 1),
        "drafts, eight streams of rewriting": partial(_rewriting, 8),
        "drafts, open prose": _streams(1, 64, SAMPLERS | {"speculate": "auto"}),
        "drafts, eight streams of open prose": _streams(8, 64, SAMPLERS | {"speculate": "auto"}),
    }
    long: dict[str, Measure] = {
        "a prompt of 4,096": _reading(4096),
        "one stream after it": partial(_after_prompt, 1, 4096),
    }
    stops = {"1,000 stop strings": _streams(1, 64, GREEDY | {"stop": phrases(1000)})}
    steered = {f"eight streams, {name}": _streams(8, 64, settings) for name, settings in VARIANTS.items()}
    buffered = {
        f"{count} at once, buffer_tokens {size}": _streams(
            count, 2000, GREEDY | {"buffer_tokens": size, "prompt": [40]}
        )
        for count in (1, 8)
        for size in (1, 0)
    }
    after_900 = {f"{count} after a prompt of 900": partial(_after_prompt, count, 900) for count in (1, 8)}
    return {
        "floats": (["--model", SMALL, "--quantize", "none"], plain | stops),
        "int8": (["--model", MEDIUM], {**usual, **drafts}),
        "long": (["--model", SMALL], long),
        "steering": (["--model", SMALL], steered),
        "draft-model": (
            ["--model", MEDIUM, "--draft-model", SMALL, "--speculate", "draft"],
            {"one stream": _streams(1, 64, SAMPLERS | {"speculate": "draft"})},
        ),
        "one-layer": (["--model", one_layer], buffered),
        "distilgpt2": (["--model", "distilbert/distilgpt2"], usual | after_900),
        "t5": (["--model", "google-t5/t5-small"], {name: partial(_translating, name) for name in ("off", "auto")}),
        **({"gguf": (["--model", gguf], usual)} if gguf else {}),
        **({"llama.cpp": (["--model", gguf, "--loader", "gguf"], usual)} if gguf else {}),
    }


def _logprobs(port: int) -> object:
    body = {"prompt": _prose(port, 0, 200), "echo": True, "logprobs": 20, "max_tokens": 0}
    return post(port, "/v1/completions", body)["choices"][0]["logprobs"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="the other one, as from `git worktree add`")
    parser.add_argument("--gguf", help="a GGUF file, to compare on the fused step and on llama.cpp")
    parser.add_argument("--only", nargs="+", help="some of the groups, by the names that are printed")
    parser.add_argument("--rounds", type=int, default=12)
    flags = parser.parse_args()
    with one_layer_model() as one_layer:
        for group, (server_flags, measures) in _workloads(one_layer, flags.gguf).items():
            if flags.only and group not in flags.only:
                continue
            with contextlib.ExitStack() as stack:
                other = stack.enter_context(tiller(*server_flags, root=flags.checkout.absolute()))
                ports = {flags.checkout.name: other, "this checkout": stack.enter_context(tiller(*server_flags))}
                if group in ("floats", "int8", "gguf"):
                    first, second = map(_logprobs, ports.values())
                    print(f"{group}: the logprobs of 200 positions are {'' if first == second else 'NOT '}identical")
                for port in ports.values():
                    tokens_a_second(port, completions(8, 4, 0, SAMPLERS))
                for name, measure in measures.items():
                    compare_servers(f"{group}, {name}", ports, measure, flags.rounds)


if __name__ == "__main__":
    main()
