"""How near one stream comes to the memory's bandwidth, and a prompt to the processor's peak of dot products.

Only a model's matrices count as work: their bytes in the GGUF file for a stream, and their multiply-adds for a prompt.
"""

import argparse
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.comparing import compare
from benchmarks.support.engines import Feeder
from benchmarks.support.peaks import dot_products_a_second, memory_bytes_a_second
from benchmarks.workloads import prose
from modules.loaders.cpu.loader import FusedLoader
from modules.loaders.opening import open_model
from modules.loaders.options import LoadOptions
from modules.models.gguf.header import read_tensors

_TOKENS, _PROMPT = 32, 512


class Work(NamedTuple):
    bytes_a_token: float
    multiply_adds_a_prompt: float


def work_of(path: Path) -> Work:
    """Counts the share of the experts that one token uses, the head once for a prompt, and no table of embeddings."""
    metadata, places = read_tensors(path)

    def setting(name: str) -> int:
        return metadata.get(f"{metadata['general.architecture']}.{name}", 0)

    head = places.get("output.weight") or places["token_embd.weight"]
    layers = tuple(f"blk.{index}." for index in range(setting("block_count") - setting("nextn_predict_layers")))
    size, multiply_adds = float(head.size), float(math.prod(head.shape))
    for name, place in places.items():
        if name.startswith((*layers, "per_layer_model_proj")) and name.endswith(".weight") and len(place.shape) > 1:
            share = setting("expert_used_count") / setting("expert_count") if "_exps." in name else 1
            size += share * place.size
            multiply_adds += share * math.prod(place.shape) * _PROMPT
    return Work(size, multiply_adds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True, help="a GGUF file")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    options, work = LoadOptions(model=str(flags.model), device="cpu"), work_of(flags.model)
    loader, threads = open_model(options), options.thread_count
    assert isinstance(loader, FusedLoader), "the fused step cannot run this file"
    feeder, text = Feeder(loader), loader.info.vocabulary.encode_prompt(prose()[: 10 * _PROMPT])
    words = np.ones((threads, (1 << 27) // threads), np.int64)

    def stream_seconds() -> float:
        sequence, started = feeder.start(text[:_TOKENS]), time.perf_counter()
        for length in range(1, _TOKENS + 1):
            feeder.feed((sequence, length, 1))
        elapsed = time.perf_counter() - started
        feeder.cache.detach(sequence, keep=False)
        return elapsed

    def prompt_seconds() -> float:
        """The batch begins with a token that needs logits, so the last layers cannot skip the prompt's tokens."""
        first, prompt, started = feeder.start(text[-1:]), feeder.start(text[: _PROMPT - 1]), time.perf_counter()
        feeder.feed((first, 1, 1), (prompt, _PROMPT - 1, 0))
        elapsed = time.perf_counter() - started
        for sequence in (first, prompt):
            feeder.cache.detach(sequence, keep=False)
        return elapsed

    reading: dict[str, Callable[[int], float]] = {
        "Touching each line of 1 GB": lambda _: memory_bytes_a_second(words) / 1e9,
        "One stream's weights": lambda _: _TOKENS * work.bytes_a_token / stream_seconds() / 1e9,
    }
    multiplying: dict[str, Callable[[int], float]] = {
        "Int8 dot products in registers": lambda _: dot_products_a_second(threads) / 1e9,
        f"A prompt of {_PROMPT}": lambda _: work.multiply_adds_a_prompt / prompt_seconds() / 1e9,
    }
    for side in (*reading.values(), *multiplying.values()):
        side(0)  # The first call compiles, and brings in the pages of the weights.
    compare(f"Bandwidth, at {work.bytes_a_token / 1e6:.0f} MB a token", reading, flags.rounds, "GB/s")
    compare("Multiply-adds", multiplying, flags.rounds, "billion a second")


if __name__ == "__main__":
    main()
