"""The innermost products: up to ROWS input rows times one panel of WIDTH outputs, held in registers.

Each output is one chain of operations along the depth, the same whatever the number of rows. That is
what makes a position's logits independent of its batch.

A float panel is [depth, WIDTH]. An int8 panel is [depth / 4, WIDTH, 4], with 128 added to each weight.
An int8 input row is a series of blocks: 64 quants, their float32 scale, and -128 times their sum.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from modules.native import cpu
from modules.native.simd import F32, I8, I32, I64, broadcast, call, multiply_add, shuffle

WIDTH, ROWS = (32, 8) if cpu.AVX512 else (16, 4)
QUANT_BLOCK, QUANT_BLOCK_BYTES = 64, 72
FLOAT32, BFLOAT16, FLOAT16, INT8 = range(4)
ELEMENT_BYTES = (4, 2, 2, 1)

_I16 = ir.IntType(16)
_FLOATS, _INTS = ir.VectorType(F32, WIDTH), ir.VectorType(I32, WIDTH)
_REGISTER = WIDTH // 2  # 32-bit lanes


def _at(builder: Any, kind: Any, base: Any, *terms: tuple[Any, int]) -> Any:
    """A pointer to `base` plus each term's value times its constant."""
    for value, factor in terms:
        base = builder.gep(base, [builder.mul(value, I64(factor))])
    return builder.bitcast(base, kind.as_pointer())


def _prefetch(builder: Any, ahead: Any, step: Any, step_bytes: int) -> None:
    for line in range(0, step_bytes, 64):
        address = _at(builder, I8, ahead, (step, step_bytes), (I64(line), 1))
        call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, I32(0), I32(2), I32(1)])


def _widen(builder: Any, kind: int, panel: Any, step: Any) -> Any:
    stored = ir.VectorType({FLOAT32: F32, BFLOAT16: _I16, FLOAT16: ir.HalfType()}[kind], WIDTH)
    value = builder.load(_at(builder, stored, panel, (step, WIDTH * ELEMENT_BYTES[kind])), align=2)
    if kind == BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(value, _INTS), ir.Constant(_INTS, [16] * WIDTH)), _FLOATS)
    return builder.fpext(value, _FLOATS) if kind == FLOAT16 else value


def _dot_register(builder: Any, sums: Any, weights: Any, inputs: Any) -> Any:
    """Adds to each 32-bit lane the products of its four unsigned weights and four signed inputs."""
    weights, inputs = (builder.bitcast(value, ir.VectorType(I8, 4 * _REGISTER)) for value in (weights, inputs))
    if cpu.VNNI:
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * _REGISTER}", sums.type, [sums, weights, inputs])
    if cpu.AVX2:
        # Sums of two products saturate at 16 bits. The quantiser keeps each pair of inputs below that.
        words = ir.VectorType(_I16, 2 * _REGISTER)
        names = (
            ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512") if cpu.AVX512 else ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
        )
        pairs = call(builder, f"llvm.x86.{names[0]}", words, [weights, inputs])
        ones = ir.Constant(words, [1] * words.count)
        return builder.add(sums, call(builder, f"llvm.x86.{names[1]}", sums.type, [pairs, ones]))
    wide = ir.VectorType(I32, 4 * _REGISTER)
    products = builder.mul(builder.zext(weights, wide), builder.sext(inputs, wide))
    for part in range(4):
        sums = builder.add(sums, shuffle(builder, products, range(part, wide.count, 4)))
    return sums


def _dot(builder: Any, *vectors: Any) -> Any:
    low, high = (
        _dot_register(builder, *(shuffle(builder, vector, range(start, start + _REGISTER)) for vector in vectors))
        for start in (0, _REGISTER)
    )
    return shuffle(builder, low, range(WIDTH), high)


def _float_products(
    kind: int, builder: Any, inputs: list[Any], sums: list[Any], panel: Any, depth: Any, ahead: Any
) -> None:
    with cgutils.for_range(builder, depth) as loop:
        _prefetch(builder, ahead, loop.index, WIDTH * ELEMENT_BYTES[kind])
        weights = _widen(builder, kind, panel, loop.index)
        for row, total in zip(inputs, sums, strict=True):
            value = broadcast(builder, builder.load(_at(builder, F32, row, (loop.index, 4))), WIDTH)
            builder.store(multiply_add(builder, value, weights, builder.load(total)), total)


def _int8_products(builder: Any, inputs: list[Any], sums: list[Any], panel: Any, depth: Any, ahead: Any) -> None:
    exact_sums = [cgutils.alloca_once(builder, _INTS) for _ in inputs]
    with cgutils.for_range(builder, builder.sdiv(depth, I64(QUANT_BLOCK))) as block:

        def field(row: Any, kind: Any, offset: Any) -> Any:
            return broadcast(
                builder, builder.load(_at(builder, kind, row, (block.index, QUANT_BLOCK_BYTES), (offset, 4))), WIDTH
            )

        for row, exact in zip(inputs, exact_sums, strict=True):
            builder.store(field(row, I32, I64(QUANT_BLOCK // 4 + 1)), exact)
        with cgutils.for_range(builder, I64(QUANT_BLOCK // 4)) as quad:
            step = builder.add(builder.mul(block.index, I64(QUANT_BLOCK // 4)), quad.index)
            _prefetch(builder, ahead, step, 4 * WIDTH)
            weights = builder.load(_at(builder, _INTS, panel, (step, 4 * WIDTH)), align=4)
            for row, exact in zip(inputs, exact_sums, strict=True):
                builder.store(_dot(builder, builder.load(exact), weights, field(row, I32, quad.index)), exact)
        for row, exact, total in zip(inputs, exact_sums, sums, strict=True):
            value = builder.sitofp(builder.load(exact), _FLOATS)
            builder.store(
                multiply_add(builder, value, field(row, F32, I64(QUANT_BLOCK // 4)), builder.load(total)), total
            )


def _tile(products: Callable[..., None]) -> Any:
    """Strides are in bytes. Memory from `ahead` on is prefetched at the pace at which the panel is read."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        rows, inputs, input_stride, panel, depth, ahead, outputs, output_stride, adds = values
        inputs, panel, ahead, outputs = (builder.inttoptr(v, I8.as_pointer()) for v in (inputs, panel, ahead, outputs))
        done = builder.append_basic_block()
        switch = builder.switch(rows, done)
        for count in range(1, ROWS + 1):
            case = builder.append_basic_block()
            switch.add_case(I64(count), case)
            builder.position_at_end(case)
            targets = [_at(builder, _FLOATS, outputs, (output_stride, row)) for row in range(count)]
            sums = [cgutils.alloca_once_value(builder, ir.Constant(_FLOATS, None)) for _ in targets]
            with builder.if_then(builder.icmp_signed("!=", adds, I64(0))):
                for target, total in zip(targets, sums, strict=True):
                    builder.store(builder.load(target, align=4), total)
            products(
                builder,
                [_at(builder, I8, inputs, (input_stride, row)) for row in range(count)],
                sums,
                panel,
                depth,
                ahead,
            )
            for target, total in zip(targets, sums, strict=True):
                builder.store(builder.load(total), target, align=4)
            builder.branch(done)
        builder.position_at_end(done)

    signature = types.void(*[types.int64] * 9)
    return intrinsic(
        lambda _, rows, inputs, input_stride, panel, depth, ahead, outputs, output_stride, adds: (signature, generate)
    )


float32_tile = _tile(partial(_float_products, FLOAT32))
bfloat16_tile = _tile(partial(_float_products, BFLOAT16))
float16_tile = _tile(partial(_float_products, FLOAT16))
int8_tile = _tile(_int8_products)


@intrinsic
def store_float16(_: Any, address: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(
            builder.fptrunc(values[1], ir.HalfType()), builder.inttoptr(values[0], ir.HalfType().as_pointer())
        )

    return types.void(types.intp, types.float32), generate


def _in_place(instruction: Callable[..., Any]) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        outputs, operands = (builder.inttoptr(value, _FLOATS.as_pointer()) for value in values)
        builder.store(instruction(builder, builder.load(outputs, align=4), builder.load(operands, align=4)), outputs, 4)

    return intrinsic(lambda _, outputs, operands: (types.void(types.intp, types.intp), generate))


scale_outputs = _in_place(ir.IRBuilder.fmul)
shift_outputs = _in_place(ir.IRBuilder.fadd)
