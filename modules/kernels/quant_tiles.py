"""The tile for GGUF's quantised types, and the inputs that it takes.

A panel holds the file's own values for WIDTH outputs side by side. Each block begins with its `d` and `dmin`. Then,
for every 32 weights, come their scales, their mins, and each plane of bits. A plane's vectors are [WIDTH, 4] bytes: a
lane holds four neighbouring weights of one output, and the higher bits of each byte hold the next fours.

An input row has 48 bytes for every 32 inputs: their int8 quants, their scale, their sum times that scale, and for each
16 of them two 16-bit sums, of the first and of the second pair in every four.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from modules.kernels.tiles import REGISTER, WIDTH, address_of, prefetch, x86
from modules.models.quants import QuantType
from modules.native import cpu, simd
from modules.native.simd import F32, I8, I32, I64, broadcast, call, multiply_add, shuffle

CHUNK, CHUNK_BYTES = 32, 48
_SCALE, _SCALED_SUM, _PAIR_SUMS = 32, 36, 40

_I16 = ir.IntType(16)
_BYTES, _WORDS = ir.VectorType(I8, 4 * REGISTER), ir.VectorType(_I16, 2 * REGISTER)
_INTS, _FLOATS = ir.VectorType(I32, REGISTER), ir.VectorType(F32, REGISTER)
_HALVES = range(WIDTH // REGISTER)  # a panel is two registers wide

Dot = Callable[[Any, Any, Any, Any], Any]


def _all(kind: Any, value: float) -> Any:
    return ir.Constant(kind, [value] * kind.count)


def _scales_per_chunk(kind: QuantType) -> int:
    return kind.sub_block and CHUNK // kind.sub_block


def chunk_bytes(kind: QuantType) -> int:
    """For one output, like the next."""
    return _scales_per_chunk(kind) * (1 + kind.has_dmin) + CHUNK * sum(kind.planes) // 8


def block_bytes(kind: QuantType) -> int:
    return 2 * (1 + kind.has_dmin) + kind.block // CHUNK * chunk_bytes(kind)


class QuantProducts:
    """`exact_dot` adds four products to each 32-bit lane, as VNNI does. Else sums stay in 16 bits if they fit."""

    def __init__(self, kind: QuantType, exact_dot: Dot | None, builder: Any) -> None:
        self._kind, self._exact_dot, self._builder = kind, exact_dot, builder
        largest = max(kind.offset, (max(kind.levels, default=0) or 2 ** sum(kind.planes) - 1) - kind.offset)
        fitting = [span for span in (32, 16) if largest * 127 * span // 2 < 2**15]
        self._is_narrow = bool(fitting) and exact_dot is None
        self._span = min(fitting[0] if self._is_narrow else CHUNK, kind.sub_block or CHUNK)  # inputs in one sum

    def __call__(self, inputs: list[Any], sums: list[Any], panel: Any, depth: Any, ahead: Any) -> None:
        builder, kind = self._builder, self._kind
        chunks, header = kind.block // CHUNK, 2 * (1 + kind.has_dmin) * WIDTH
        with cgutils.for_range(builder, builder.sdiv(depth, I64(kind.block))) as block:
            start, coming = (
                address_of(builder, I8, at, (block.index, block_bytes(kind) * WIDTH)) for at in (panel, ahead)
            )
            rows = [address_of(builder, I8, row, (block.index, chunks * CHUNK_BYTES)) for row in inputs]
            prefetch(builder, coming, header)
            for part, add_chunk in enumerate([self._add_products, self._subtract_mins][: 1 + kind.has_dmin]):
                totals = [[cgutils.alloca_once_value(builder, _all(_FLOATS, -0.0)) for _ in _HALVES] for _ in rows]
                with cgutils.for_range(builder, I64(chunks)) as chunk:
                    step = (I64(header), 1), (chunk.index, chunk_bytes(kind) * WIDTH)
                    if part == 0:
                        prefetch(builder, address_of(builder, I8, coming, *step), chunk_bytes(kind) * WIDTH)
                    own = [address_of(builder, I8, row, (chunk.index, CHUNK_BYTES)) for row in rows]
                    add_chunk(address_of(builder, I8, start, *step), own, totals)
                for half in _HALVES:
                    stored = self._load(
                        ir.VectorType(ir.HalfType(), REGISTER), start, 2 * (part * WIDTH + half * REGISTER)
                    )
                    for row_sums, row_totals in zip(sums, totals, strict=True):
                        self._accumulate(row_sums[half], builder.load(row_totals[half]), builder.fpext(stored, _FLOATS))

    def _add_products(self, chunk: Any, rows: list[Any], totals: list[list[Any]]) -> None:
        builder = self._builder
        exact = [[_all(_INTS, 0) for _ in _HALVES] for _ in rows]
        for first in range(0, CHUNK, self._span):
            scales = [self._scales(chunk, first, half) for half in _HALVES]
            sums = [[self._first_sum(row, first)] * len(_HALVES) for row in rows]
            for quad in range(first // 4, (first + self._span) // 4):
                weights = [self._weights(chunk, quad, half) for half in _HALVES]
                for row, own in zip(rows, sums, strict=True):
                    four = builder.bitcast(broadcast(builder, self._load(I32, row, 4 * quad), REGISTER), _BYTES)
                    own[:] = [self._step(own[half], weights[half], four, scales[half]) for half in _HALVES]
            for own, row_exact in zip(sums, exact, strict=True):
                row_exact[:] = [
                    builder.add(row_exact[half], self._widened(own[half], scales[half])) for half in _HALVES
                ]
        for row, row_exact, row_totals in zip(rows, exact, totals, strict=True):
            scale = broadcast(builder, self._load(F32, row, _SCALE), REGISTER)
            for half in _HALVES:
                self._accumulate(row_totals[half], builder.sitofp(row_exact[half], _FLOATS), scale)

    def _subtract_mins(self, chunk: Any, rows: list[Any], totals: list[list[Any]]) -> None:
        builder, count = self._builder, _scales_per_chunk(self._kind)
        for number in range(count or 1):
            stored = (
                self._load(ir.VectorType(I8, REGISTER), chunk, (count + number) * WIDTH + h * REGISTER) for h in _HALVES
            )
            mins = [
                builder.sitofp(builder.zext(each, _INTS), _FLOATS) if count else _all(_FLOATS, 1) for each in stored
            ]
            for row, row_totals in zip(rows, totals, strict=True):
                total = broadcast(builder, self._load(F32, row, _SCALED_SUM if count < 2 else _SCALE), REGISTER)
                if count == 2:
                    whole = self._madd(self._pair_sums(row, 16 * number, 16), _all(_WORDS, 1))
                    total = builder.fmul(total, builder.sitofp(whole, _FLOATS))
                for half in _HALVES:
                    self._accumulate(row_totals[half], builder.fneg(mins[half]), total)

    def _weights(self, chunk: Any, quad: int, half: int) -> Any:
        """Unsigned, with the type's offset in them."""
        builder, kind = self._builder, self._kind
        at, low, weights = _scales_per_chunk(kind) * (1 + kind.has_dmin) * WIDTH, 0, _all(_WORDS, 0)
        for bits in kind.planes:
            vector, place = divmod(quad, 8 // bits)
            words, right = self._load(_WORDS, chunk, at + 4 * (vector * WIDTH + half * REGISTER)), place * bits - low
            words = (builder.lshr if right > 0 else builder.shl)(words, _all(_WORDS, abs(right)))
            weights = builder.or_(weights, builder.and_(words, _all(_WORDS, ((2**bits - 1) << low) * 0x101)))
            at, low = at + 4 * bits * WIDTH, low + bits
        weights = builder.bitcast(weights, _BYTES)
        table = ir.Constant(_BYTES, list(kind.levels * (REGISTER // 4))) if kind.levels else None
        return weights if table is None else self._in_256_bits("pshuf.b", table, weights)

    def _scales(self, chunk: Any, first: int, half: int) -> Any:
        """In both words of each lane, unless the dot is exact."""
        kind = _INTS if self._exact_dot else _WORDS
        if not self._kind.sub_block:
            return _all(kind, 1)
        stored = self._load(ir.VectorType(I8, REGISTER), chunk, first // self._kind.sub_block * WIDTH + half * REGISTER)
        lanes = [lane * REGISTER // kind.count for lane in range(kind.count)]
        return self._builder.sext(shuffle(self._builder, stored, lanes), kind)

    def _first_sum(self, row: Any, first: int) -> Any:
        """Takes the offset off beforehand. A 16-bit sum may wrap on the way, as long as its end fits."""
        if not (self._kind.offset and (self._is_narrow or self._exact_dot)):
            return _all(_WORDS if self._is_narrow else _INTS, 0)
        pairs, offset = self._pair_sums(row, first, self._span), _all(_WORDS, -self._kind.offset)
        return self._builder.mul(pairs, offset) if self._is_narrow else self._madd(pairs, offset)

    def _step(self, sums: Any, weights: Any, inputs: Any, scales: Any) -> Any:
        builder = self._builder
        if self._exact_dot:
            return self._exact_dot(builder, sums, weights, inputs)
        if not self._is_narrow:  # the weights' signs move to the inputs, so that a pair of products cannot saturate
            signed = builder.xor(weights, _all(_BYTES, 128))
            weights, inputs = (self._with_sign_of(signed, each) for each in (signed, inputs))
        pairs = x86(builder, "maddubs", _WORDS, weights, inputs)
        return self._pinned(builder.add(sums, pairs if self._is_narrow else self._madd(pairs, scales)))

    def _widened(self, sums: Any, scales: Any) -> Any:
        if self._exact_dot:
            return self._builder.mul(sums, scales)
        return self._madd(sums, scales) if self._is_narrow else sums

    def _pair_sums(self, row: Any, first: int, count: int) -> Any:
        builder = self._builder
        stored = (self._load(I32, row, _PAIR_SUMS + at // 4) for at in range(first, first + count, 16))
        one, *other = (builder.bitcast(broadcast(builder, each, REGISTER), _WORDS) for each in stored)
        return builder.add(one, other[0]) if other else one

    def _pinned(self, value: Any) -> Any:
        """LLVM would otherwise form all products before their sums, and run out of registers."""
        return self._builder.asm(ir.FunctionType(value.type, [value.type]), "", "=v,0", [value], side_effect=True)

    def _with_sign_of(self, signed: Any, values: Any) -> Any:
        if not cpu.AVX512:
            return self._in_256_bits("psign.b", values, signed)
        return self._builder.select(
            self._builder.icmp_signed("<", signed, _all(_BYTES, 0)), self._builder.neg(values), values
        )

    def _madd(self, left: Any, right: Any) -> Any:
        return x86(self._builder, "madd", _INTS, left, right)

    def _in_256_bits(self, name: str, *vectors: Any) -> Any:
        builder, results = self._builder, []
        for start in range(0, _BYTES.count, 32):
            pieces = [shuffle(builder, vector, range(start, start + 32)) for vector in vectors]
            results.append(call(builder, f"llvm.x86.avx2.{name}", pieces[0].type, pieces))
        return shuffle(builder, results[0], range(_BYTES.count), results[-1])

    def _accumulate(self, total: Any, left: Any, right: Any) -> None:
        self._builder.store(multiply_add(self._builder, left, right, self._builder.load(total)), total)

    def _load(self, kind: Any, base: Any, offset: int) -> Any:
        return self._builder.load(address_of(self._builder, kind, base, (I64(offset), 1)), align=1)


@intrinsic
def store_chunks(_: Any, address: Any, values: Any) -> Any:
    """Quantises a vector of inputs."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        base = builder.inttoptr(arguments[0], I8.as_pointer())

        def store(value: Any, offset: int) -> None:
            builder.store(value, address_of(builder, value.type, base, (I64(offset), 1)), align=1)

        for number in range(simd.LANES // CHUNK):
            chunk, at = (
                shuffle(builder, arguments[1], range(number * CHUNK, (number + 1) * CHUNK)),
                number * CHUNK_BYTES,
            )
            largest = simd.reduced(builder, call(builder, "llvm.fabs.v32f32", chunk.type, [chunk]), simd.larger)
            scale = builder.fdiv(simd.larger(builder, largest, F32(1e-30)), F32(127))
            scaled = builder.fmul(chunk, broadcast(builder, builder.fdiv(F32(1), scale), CHUNK))
            quants = call(builder, "llvm.rint.v32f32", chunk.type, [scaled])
            whole = builder.fptosi(quants, ir.VectorType(I32, CHUNK))
            store(builder.trunc(whole, ir.VectorType(I8, CHUNK)), at)
            total = simd.reduced(builder, quants, ir.IRBuilder.fadd)
            store(builder.fadd(scale, builder.fmul(total, F32(0))), at + _SCALE)  # so that NaN is not lost
            store(builder.fmul(scale, total), at + _SCALED_SUM)
            for distance in (8, 4, 1):
                whole = builder.add(whole, shuffle(builder, whole, [lane ^ distance for lane in range(CHUNK)]))
            store(builder.trunc(shuffle(builder, whole, (0, 2, 16, 18)), ir.VectorType(_I16, 4)), at + _PAIR_SUMS)

    return types.void(types.intp, values), generate
