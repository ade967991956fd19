"""Embeds short passages through Tiller's API, and with sentence-transformers in this process."""

import argparse
import itertools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import Any

import numpy as np
import openai
from sentence_transformers import SentenceTransformer

from benchmarks.comparing import compare
from benchmarks.harness import tiller, tokens_a_second
from benchmarks.workloads import MEDIUM, NO_DRAFTS, completions, prose
from modules.encoders.calls import DEFAULT_EMBEDDER
from modules.hub.locating import locate


def _passages(count: int) -> list[str]:
    """Of 10 to 60 words."""
    words, sizes = itertools.cycle(prose().split()), np.random.default_rng(0).integers(10, 61, count)
    return [" ".join(itertools.islice(words, size)) for size in sizes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_EMBEDDER)
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    passages, peer = _passages(1000), SentenceTransformer(str(locate(flags.model)), device="cpu")
    with tiller("--model", MEDIUM, "--embedding-model", flags.model, *NO_DRAFTS) as port:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")

        def ours(texts: list[str]) -> Any:
            return np.array([each.embedding for each in client.embeddings.create(model="", input=texts).data])

        def rate(embed: Callable[[list[str]], Any]) -> float:
            started = time.perf_counter()
            return len(embed(passages)) / (time.perf_counter() - started)

        print(f"Lowest cosine: {peer.similarity_pairwise(ours(passages).astype('f'), peer.encode(passages)).min():.6f}")
        sides = {"sentence-transformers": lambda _: rate(peer.encode), "Tiller": lambda _: rate(ours)}
        compare("1,000 passages", sides, flags.rounds, "passages/s")

        def stream(number: int, is_alone: bool) -> float:
            def embed() -> None:
                while not (is_alone or done.is_set()):
                    ours(passages[:200])

            done = Event()
            with ThreadPoolExecutor(1) as thread:
                thread.submit(embed)
                try:
                    return tokens_a_second(port, completions(1, 150, number, {}))
                finally:
                    done.set()

        sides = {"alone": lambda n: stream(n, True), "beside embeddings": lambda n: stream(n, False)}
        compare("One stream", sides, flags.rounds)


if __name__ == "__main__":
    main()
