"""Transposes a square of a panel in registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from modules.kernels.tiles import WIDTH
from modules.native.simd import I64, shuffle

_HALF = WIDTH // 2


def _transpose(builder: Any, source: Any, target: Any, element_bytes: int) -> None:
    """Each round interleaves the rows of the upper half with those of the lower. It takes log2(WIDTH) rounds."""
    pointer = ir.VectorType(ir.IntType(8 * element_bytes), WIDTH).as_pointer()
    source, target = builder.inttoptr(source, pointer), builder.inttoptr(target, pointer)
    rows = [builder.load(builder.gep(source, [I64(row)]), align=1) for row in range(WIDTH)]
    orders = [[first + lane // 2 + lane % 2 * WIDTH for lane in range(WIDTH)] for first in (0, _HALF)]
    for _ in range(WIDTH.bit_length() - 1):
        rows = [shuffle(builder, rows[row], order, rows[row + _HALF]) for row in range(_HALF) for order in orders]
    for number, row in enumerate(rows):
        builder.store(row, builder.gep(target, [I64(number)]), align=1)


@intrinsic
def transpose_square(_: Any, source: Any, target: Any, element_bytes: Any) -> Any:
    """Copies [WIDTH, WIDTH] elements of 1, 2 or 4 bytes from one address to another, with rows and columns swapped."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        for size in (1, 2, 4):
            with builder.if_then(builder.icmp_signed("==", values[2], I64(size))):
                _transpose(builder, values[0], values[1], size)

    return types.void(types.int64, types.int64, types.int64), generate
