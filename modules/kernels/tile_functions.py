"""One compiled function for each kind of panel, called by its address, so that a model compiles only those it uses."""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from modules.kernels import tiles
from modules.kernels.quant_tiles import quant_products
from modules.kernels.tiles import FLOATS, INT8, ISA, LANES, REGISTERS, ROWS, WIDTH, address_of
from modules.models.quants import QUANT_TYPES
from modules.native.compiler import c_function
from modules.native.simd import I8, I64

_ARGUMENTS = (types.int64,) * 9


def _products(kind: str, builder: Any) -> Callable[..., None]:
    if kind in QUANT_TYPES:
        return quant_products(QUANT_TYPES[kind], builder)
    if kind == INT8:
        return functools.partial(tiles.int8_products, builder)
    return functools.partial(tiles.float_products, kind, builder)


@intrinsic(prefer_literal=True)
def _tile(_: Any, kind: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        rows, inputs, input_stride, panel, depth, ahead, out, out_stride, adds = cgutils.unpack_tuple(
            builder, values[1]
        )
        inputs, panel, ahead, out = (builder.inttoptr(value, I8.as_pointer()) for value in (inputs, panel, ahead, out))
        done = builder.append_basic_block()
        switch = builder.switch(rows, done)
        for count in range(1, ROWS + 1):
            case = builder.append_basic_block()
            switch.add_case(I64(count), case)
            builder.position_at_end(case)
            places = [[(out_stride, row), (I64(lane), 4)] for row in range(count) for lane in range(0, WIDTH, LANES)]
            targets = [address_of(builder, FLOATS, out, *place) for place in places]
            sums = [cgutils.alloca_once_value(builder, ir.Constant(FLOATS, None)) for _ in targets]
            with builder.if_then(builder.icmp_signed("!=", adds, I64(0))):
                for target, total in zip(targets, sums, strict=True):
                    builder.store(builder.load(target, align=4), total)
            sources = [address_of(builder, I8, inputs, (input_stride, row)) for row in range(count)]
            by_row = [sums[row * len(REGISTERS) :][: len(REGISTERS)] for row in range(count)]
            _products(kind.literal_value, builder)(sources, by_row, panel, depth, ahead)
            for target, total in zip(targets, sums, strict=True):
                builder.store(builder.load(total), target, align=4)
            builder.branch(done)
        builder.position_at_end(done)

    return (types.void(kind, arguments), generate) if isinstance(kind, types.StringLiteral) else None


@functools.cache
def _compiled(kind: str) -> Any:
    def multiply(
        rows: int, inputs: int, stride: int, panel: int, depth: int, ahead: int, out: int, out_stride: int, adds: int
    ) -> None:
        for row in range(0, rows, ROWS):
            source, target = inputs + row * stride, out + row * out_stride
            _tile(kind, (min(ROWS, rows - row), source, stride, panel, depth, ahead, target, out_stride, adds))

    # Numba's cache tells processors apart by LLVM's list of their features, which may be incomplete.
    return c_function(multiply, types.void(*_ARGUMENTS), f"multiply_{kind}_{type(ISA).__name__}")


def tile_address(kind: str) -> int:
    return _compiled(kind).address


@intrinsic
def multiply_panel(_: Any, tile: Any, arguments: Any) -> Any:
    """Calls the function at the address `tile`, with the arguments of `multiply` above. Strides are in bytes.

    Memory from `ahead` on is prefetched at the pace at which the panel is read.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        function = builder.inttoptr(values[0], ir.FunctionType(ir.VoidType(), [I64] * len(_ARGUMENTS)).as_pointer())
        builder.call(function, cgutils.unpack_tuple(builder, values[1]))

    return types.void(types.int64, types.UniTuple(types.int64, len(_ARGUMENTS))), generate
