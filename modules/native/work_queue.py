"""Shares phases of work among threads that are started once per step.

Threads take items from a counter, and a phase is over when its items are done, not when every
thread has arrived. So a thread that starts late, or never, holds nobody up.
"""

import sys
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from modules.native.compiler import no_alloc_kernel
from modules.native.simd import I32, I64, call

WorkQueue = NDArray[np.int64]

_TAKEN, _DONE = 0, 1
_SPINS_BEFORE_YIELDING = 4000


def new_work_queue(phases: int) -> WorkQueue:
    return np.zeros((phases, 2), np.int64)


@intrinsic
def _increment(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(values[0], I64.as_pointer()), I64(1), "acq_rel")

    return types.int64(types.intp), generate


@intrinsic
def _read(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(values[0], I64.as_pointer()), "acquire", 8)

    return types.int64(types.intp), generate


@intrinsic
def _yield_core(_: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        call(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", I32, [])

    return types.void(), generate


@no_alloc_kernel
def next_item(queue: WorkQueue, phase: int, items: int, finished_one: bool) -> int:
    """Returns an item to work on; or -1, once all of the phase's items are done."""
    counters = np.int64(queue.ctypes.data) + 16 * phase
    if finished_one:
        _increment(counters + 8 * _DONE)
    item: int = _increment(counters + 8 * _TAKEN)
    if item < items:
        return item
    spins = 0
    while _read(counters + 8 * _DONE) < items:
        spins += 1
        if spins > _SPINS_BEFORE_YIELDING:
            _yield_core()
    return -1
