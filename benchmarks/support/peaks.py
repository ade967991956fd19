"""Measures the most that this machine can do: the bytes that it reads, and the int8 products that it sums."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from modules.kernels.instruction_sets.selection import best_instruction_set
from modules.native.compiler import kernel, parallel_kernel
from modules.native.simd import I8, I32, broadcast, call

_STREAMS = (1, 2, 4, 8)
_CHAINS = 12  # Independent sums hide the instructions' latency, and this many fit in AVX2's registers.
_REPEATS = 20_000_000


@parallel_kernel
def _total(words: NDArray[np.int64], streams: int) -> int:
    """Each thread reads its row at several places at once, which keeps more loads in flight."""
    total, length = 0, words.shape[1] // streams
    for thread in numba.prange(len(words)):
        for start in range(0, length, 8):
            for stream in range(streams):
                total += words[thread, stream * length + start]
    return total


def memory_bytes_a_second(words: NDArray[np.int64]) -> float:
    """`words` has a row for each thread, and is much larger than the processor's caches."""

    def rate(streams: int) -> float:
        started = time.perf_counter()
        _total(words, streams)
        return words.nbytes / (time.perf_counter() - started)

    return max(map(rate, _STREAMS))


@intrinsic
def _emit_dot_products(_typing: Any, repeats: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        instructions = best_instruction_set()
        as_bytes, seed = ir.VectorType(I8, 4 * instructions.lanes), builder.trunc(arguments[0], I32)
        starts = [broadcast(builder, builder.add(seed, I32(n)), instructions.lanes) for n in range(_CHAINS)]
        inputs, chains = builder.bitcast(starts[0], as_bytes), [cgutils.alloca_once_value(builder, s) for s in starts]
        with cgutils.for_range(builder, arguments[0]):
            for chain in chains:
                sums = builder.load(chain)  # The sums serve as the weights too, so that no product leaves the loop.
                builder.store(instructions.dot_bytes(builder, sums, builder.bitcast(sums, as_bytes), inputs), chain)
        total = starts[0]
        for chain in chains:
            total = builder.add(total, builder.load(chain))
        return call(builder, f"llvm.vector.reduce.add.v{instructions.lanes}i32", I32, [total])

    return numba.int32(repeats), generate


@kernel
def _dot_products(repeats: int) -> int:
    return _emit_dot_products(repeats)


def dot_products_a_second(threads: int) -> float:
    """Counts the multiply-adds of bytes, with the instructions that Tiller's tiles use and no loads from memory."""
    started = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(_dot_products, [_REPEATS] * threads))
    return threads * _REPEATS * _CHAINS * 4 * best_instruction_set().lanes / (time.perf_counter() - started)
