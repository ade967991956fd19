"""How near one stream comes to the memory's bandwidth, without HTTP."""

import argparse
import time

import numba
import numpy as np
from numpy.typing import NDArray

from benchmarks.comparing import compare
from benchmarks.support.engines import Feeder
from benchmarks.workloads import LARGE
from modules.loaders.cpu.loader import FusedLoader
from modules.loaders.opening import open_model
from modules.loaders.options import LoadOptions
from modules.native.compiler import parallel_kernel

_TOKENS = 32
_STREAMS = (1, 2, 4, 8)


@parallel_kernel
def _total(words: NDArray[np.int64], streams: int) -> int:
    """Each thread reads its row at several places at once, which keeps more loads in flight."""
    total, length = 0, words.shape[1] // streams
    for thread in numba.prange(len(words)):
        for start in range(0, length, 8):
            for stream in range(streams):
                total += words[thread, stream * length + start]
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE, help="a dense one, so that each token reads all of it")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    options = LoadOptions(model=flags.model, device="cpu")
    loader = open_model(options)
    assert isinstance(loader, FusedLoader)
    words, feeder = np.ones((options.thread_count, (1 << 27) // options.thread_count), np.int64), Feeder(loader)
    weight_bytes = sum(map(len, loader.fused.weights.memory.values()))

    def reading(streams: int) -> float:
        started = time.perf_counter()
        _total(words, streams)
        return words.nbytes / (time.perf_counter() - started) / 1e9

    def decoding(_: int) -> float:
        sequence, started = feeder.start(range(_TOKENS)), time.perf_counter()
        for length in range(1, _TOKENS + 1):
            feeder.feed((sequence, length, 1))
        return _TOKENS * weight_bytes / (time.perf_counter() - started) / 1e9

    sides = {"Touching each line of 1 GB": lambda _: max(map(reading, _STREAMS)), "One stream's weights": decoding}
    compare("Bandwidth", sides, flags.rounds, "GB/s")


if __name__ == "__main__":
    main()
