"""`auto` against `off` over HTTP: on rewriting, on open prose and with eight streams."""

import argparse
import contextlib
from collections.abc import Callable, Sequence

from benchmarks.comparing import compare
from benchmarks.harness import Body, post, serving, tiller, tokens_a_second
from benchmarks.workloads import GREEDY, LATER_STORIES, MEDIUM, OPENINGS, REWRITES, SAMPLERS, STORIES, chat, completions
from modules.loaders.options import LoadOptions


def _one_each(port: int, texts: Sequence[str], tokens: int, settings: Body) -> Callable[[int], float]:
    """Each round has a text of its own, so no side has seen the reply. The prompt is read beforehand."""

    def measure(number: int) -> float:
        body = chat(texts[number], tokens) | settings | {"seed": number}
        post(port, "/v1/chat/completions", body | {"max_tokens": 1})
        return tokens_a_second(port, [body])

    return measure


def _all_at_once(port: int, method: str) -> Callable[[int], float]:
    def measure(number: int) -> float:
        bodies = completions(len(OPENINGS), 64, number, SAMPLERS | {"speculate": method})
        return tokens_a_second(port, bodies)

    return measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MEDIUM)
    parser.add_argument("--llama-server", help="its path, to report its own n-gram speculation too")
    parser.add_argument("--gguf", help="the same model for llama-server")
    parser.add_argument("--prose-only", action="store_true", help="one stream of open prose, and nothing else")
    flags = parser.parse_args()
    methods = ("off", "auto")
    with tiller("--model", flags.model) as port:
        tokens_a_second(port, completions(8, 2, 0, SAMPLERS))
        for title, texts, settings in (
            ("Open prose, the preset Balanced", STORIES, {"preset": "Balanced"}),
            ("Open prose, samplers", LATER_STORIES, SAMPLERS),
            ("Rewriting, greedy", REWRITES, GREEDY),
        ):
            if texts is REWRITES and flags.prose_only:
                return
            compare(title, {m: _one_each(port, texts, 128, settings | {"speculate": m}) for m in methods}, len(texts))
        compare("Eight streams of open prose", {method: _all_at_once(port, method) for method in methods}, 8)

        def rewriting(method: str) -> Callable[[int], float]:
            bodies = [chat(text, 64) | SAMPLERS | {"speculate": method} for text in REWRITES * 2]
            tokens_a_second(port, [body | {"max_tokens": 1} for body in bodies])
            return lambda number: tokens_a_second(
                port, [body | {"seed": 8 * number + n} for n, body in enumerate(bodies)]
            )

        compare("Eight streams of rewriting", {method: rewriting(method) for method in methods}, 6)
    if flags.llama_server:
        with contextlib.ExitStack() as stack:
            command = [flags.llama_server, "-m", flags.gguf, "-t", LoadOptions().thread_count, "-np", 1, "-c", 2048]
            kinds = ("none", "ngram-simple", "ngram-mod")
            ports = {kind: stack.enter_context(serving([*command, "--spec-type", kind], "--port")) for kind in kinds}
            sides = {kind: _one_each(port, REWRITES, 128, GREEDY) for kind, port in ports.items()}
            compare("Rewriting, greedy, on llama-server", sides, len(REWRITES))


if __name__ == "__main__":
    main()
