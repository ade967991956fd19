"""Raw addresses in kernels, for weights and cache pages that are too many to pass as arrays."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

_ALIGNMENT = 64


def _pointer_to(element: Any) -> Any:
    pointer = types.CPointer(element)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(pointer))

    return intrinsic(lambda _, address: (pointer(types.intp), generate))


floats_at = _pointer_to(types.float32)
ints_at = _pointer_to(types.int32)
bytes_at = _pointer_to(types.int8)


def aligned_bytes(count: int) -> NDArray[np.uint8]:
    """Zeros that start on a cache line, so that no vector load straddles two."""
    block = np.zeros(count + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + count]
