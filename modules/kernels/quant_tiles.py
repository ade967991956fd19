"""The tile for GGUF's quantised types, and the inputs that it takes.

A panel holds the file's own values for WIDTH outputs side by side. Each block begins with its `d` and `dmin`, if it
has them. Then, for every 32 weights, come their scales, their mins, and each plane of bits. A plane's vectors are
[WIDTH, 4] bytes: a lane holds four neighbouring weights of one output, and the higher bits of each byte hold the next
fours.

An input row has 48 bytes for every 32 inputs: their int8 quants, their scale, their sum times that scale, and for each
16 of them two 16-bit sums, of the first and of the second pair in every four.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from modules.kernels.instruction_sets.avx2 import Avx2
from modules.kernels.tiles import BYTES, FLOATS, INTS, ISA, LANES, REGISTERS, WIDTH, WORDS, address_of, prefetch
from modules.models.quants import QuantType
from modules.native import simd
from modules.native.simd import F32, I8, I16, I32, I64, broadcast, call, constant, multiply_add, shuffle

CHUNK, CHUNK_BYTES = 32, 48
_SCALE, _SCALED_SUM, _PAIR_SUMS = 32, 36, 40  # offsets in a chunk of inputs
_HALVES = ir.VectorType(ir.HalfType(), LANES)


def _scales_per_chunk(kind: QuantType) -> int:
    return kind.sub_block and CHUNK // kind.sub_block


def _planes_start(kind: QuantType) -> int:
    """An expanded codebook type has room for two scales, which keeps its vectors aligned."""
    return 2 if kind.planes == (8,) and kind.sub_block else _scales_per_chunk(kind) * (1 + kind.has_dmin)


def _longest_16_bit_span(kind: QuantType) -> int:
    """The most inputs whose products fit into two 16-bit sums, or 0 if not even a sub-block's do."""
    largest = kind.offset or 2 ** sum(kind.planes) - 1
    return next((span for span in (32, 16) if largest * 127 * span // 2 < 2**15), 0)


def chunk_bytes(kind: QuantType) -> int:
    """The bytes that a chunk of one output's weights takes in a panel."""
    return _planes_start(kind) + CHUNK * sum(kind.planes) // 8


def block_bytes(kind: QuantType) -> int:
    return 2 * (kind.has_d + kind.has_dmin) + kind.block // CHUNK * chunk_bytes(kind)


class QuantProducts:
    """Emits a type's tile for an instruction set with an exact dot product, which sums in 32-bit lanes."""

    _scale_type = INTS

    def __init__(self, kind: QuantType, builder: Any) -> None:
        self._kind, self._builder = kind, builder
        self._span = kind.sub_block or CHUNK  # the inputs in one integer sum
        # Weights below 128 read the same when signed. Larger ones have an offset of 128, which a sign flip removes.
        self._sign_flip = 128 if ISA.has_signed_weights and kind.offset == 128 else 0

    def __call__(self, inputs: list[Any], sums: list[Any], panel: Any, depth: Any, ahead: Any) -> None:
        builder, kind = self._builder, self._kind
        chunks, header = kind.block // CHUNK, 2 * (1 + kind.has_dmin) * WIDTH
        with cgutils.for_range(builder, builder.sdiv(depth, I64(kind.block))) as block:
            place = block.index, block_bytes(kind) * WIDTH
            start = address_of(builder, I8, panel, place)
            rows = [address_of(builder, I8, row, (block.index, chunks * CHUNK_BYTES)) for row in inputs]
            if ahead is not None:
                prefetch(builder, address_of(builder, I8, ahead, place), header)
            for part, add_chunk in enumerate([self._add_products, self._subtract_mins][: 1 + kind.has_dmin]):
                totals = [[cgutils.alloca_once_value(builder, constant(FLOATS, -0.0)) for _ in REGISTERS] for _ in rows]
                with cgutils.for_range(builder, I64(chunks)) as chunk:
                    step = (I64(header), 1), (chunk.index, chunk_bytes(kind) * WIDTH)
                    if part == 0 and ahead is not None:
                        prefetch(builder, address_of(builder, I8, ahead, place, *step), chunk_bytes(kind) * WIDTH)
                    own = [address_of(builder, I8, row, (chunk.index, CHUNK_BYTES)) for row in rows]
                    add_chunk(address_of(builder, I8, start, *step), own, totals)
                for register in REGISTERS:
                    at = 2 * (part * WIDTH + register * LANES)
                    factor = builder.fpext(self._load(_HALVES, start, at), FLOATS)
                    factor = builder.fmul(factor, constant(FLOATS, kind.d_unit))
                    for row_sums, row_totals in zip(sums, totals, strict=True):
                        self._accumulate(row_sums[register], builder.load(row_totals[register]), factor)

    def _add_products(self, chunk: Any, rows: list[Any], totals: list[list[Any]]) -> None:
        builder = self._builder
        exact = [[constant(INTS, 0) for _ in REGISTERS] for _ in rows]
        for first in range(0, CHUNK, self._span):
            scales = [self._scales(chunk, first, register) for register in REGISTERS]
            for own, row_exact in zip(self._span_sums(chunk, rows, first, scales), exact, strict=True):
                row_exact[:] = map(builder.add, row_exact, own)
        self._add_scaled(rows, [[builder.sitofp(each, FLOATS) for each in own] for own in exact], totals)

    def _span_sums(self, chunk: Any, rows: list[Any], first: int, scales: list[Any]) -> list[list[Any]]:
        """Returns the exact products, times `scales`, of the span that begins at `first`, by row and by register."""
        builder = self._builder
        sums = [[self._initial_sums(row, first)] * len(REGISTERS) for row in rows]
        for quad in range(first // 4, (first + self._span) // 4):
            weights = [self._weights(chunk, quad, register) for register in REGISTERS]
            for row, own in zip(rows, sums, strict=True):
                four = builder.bitcast(broadcast(builder, self._load(I32, row, 4 * quad), LANES), BYTES)
                for register in REGISTERS:
                    own[register] = self._add_quad(own[register], weights[register], four, scales[register])
        return [list(map(self._scaled_sums, own, scales)) for own in sums]

    def _add_scaled(self, rows: list[Any], products: list[list[Any]], totals: list[list[Any]]) -> None:
        """Adds a chunk's products to the totals, times the scale of each row's inputs."""
        for row, row_products, row_totals in zip(rows, products, totals, strict=True):
            scale = broadcast(self._builder, self._load(F32, row, _SCALE), LANES)
            for product, total in zip(row_products, row_totals, strict=True):
                self._accumulate(total, product, scale)

    def _subtract_mins(self, chunk: Any, rows: list[Any], totals: list[list[Any]]) -> None:
        builder, count = self._builder, _scales_per_chunk(self._kind)
        for number in range(count or 1):
            at = (count + number) * WIDTH
            stored = (self._load(ir.VectorType(I8, LANES), chunk, at + register * LANES) for register in REGISTERS)
            mins = [
                builder.sitofp(builder.zext(each, INTS), FLOATS) if count else constant(FLOATS, 1) for each in stored
            ]
            for row, row_totals in zip(rows, totals, strict=True):
                total = broadcast(builder, self._load(F32, row, _SCALED_SUM if count < 2 else _SCALE), LANES)
                if count == 2:
                    whole = ISA.dot_words(builder, self._pair_sums(row, 16 * number, 16), constant(WORDS, 1))
                    total = builder.fmul(total, builder.sitofp(whole, FLOATS))
                for register in REGISTERS:
                    self._accumulate(row_totals[register], builder.fneg(mins[register]), total)

    def _weights(self, chunk: Any, quad: int, register: int) -> Any:
        """Unpacks four weights for each output. They still hold the type's offset, less `_sign_flip`."""
        builder, kind = self._builder, self._kind
        at, low, weights = _planes_start(kind) * WIDTH, 0, constant(WORDS, 0)
        for bits in kind.planes:
            vector, place = divmod(quad, 8 // bits)
            words, right = self._load(WORDS, chunk, at + 4 * (vector * WIDTH + register * LANES)), place * bits - low
            words = (builder.lshr if right > 0 else builder.shl)(words, constant(WORDS, abs(right)))
            weights = builder.or_(weights, builder.and_(words, constant(WORDS, ((2**bits - 1) << low) * 0x101)))
            at, low = at + 4 * bits * WIDTH, low + bits
        weights = builder.bitcast(weights, BYTES)
        if kind.levels:
            return ISA.look_up(builder, [(level + kind.offset) ^ self._sign_flip for level in kind.levels()], weights)
        return builder.xor(weights, constant(BYTES, self._sign_flip)) if self._sign_flip else weights

    def _scales(self, chunk: Any, first: int, register: int) -> Any:
        """Loads each output's scale for the inputs from `first` on, into every element of that output's lane."""
        if not self._kind.sub_block:
            return constant(self._scale_type, 1)
        stored = self._stored_scales(chunk, first, register)
        lanes = [element * LANES // self._scale_type.count for element in range(self._scale_type.count)]
        return self._builder.sext(shuffle(self._builder, stored, lanes), self._scale_type)

    def _stored_scales(self, chunk: Any, first: int, register: int) -> Any:
        return self._load(ir.VectorType(I8, LANES), chunk, first // self._kind.sub_block * WIDTH + register * LANES)

    def _initial_sums(self, row: Any, first: int) -> Any:
        """A sum starts at minus the weights' offset times the inputs' sum, which cancels that offset."""
        if not (offset := self._kind.offset - self._sign_flip):
            return constant(INTS, 0)
        return ISA.dot_words(self._builder, self._pair_sums(row, first, self._span), constant(WORDS, -offset))

    def _add_quad(self, sums: Any, weights: Any, inputs: Any, scales: Any) -> Any:
        return ISA.dot_bytes(self._builder, sums, weights, inputs)

    def _scaled_sums(self, sums: Any, scales: Any) -> Any:
        return self._builder.mul(sums, scales)

    def _pair_sums(self, row: Any, first: int, count: int) -> Any:
        builder = self._builder
        stored = (self._load(I32, row, _PAIR_SUMS + at // 4) for at in range(first, first + count, 16))
        one, *other = (builder.bitcast(broadcast(builder, each, LANES), WORDS) for each in stored)
        return builder.add(one, other[0]) if other else one

    def _accumulate(self, total: Any, left: Any, right: Any) -> None:
        self._builder.store(multiply_add(self._builder, left, right, self._builder.load(total)), total)

    def _load(self, kind: Any, base: Any, offset: int) -> Any:
        return self._builder.load(address_of(self._builder, kind, base, (I64(offset), 1)), align=1)


class PairwiseQuantProducts(QuantProducts):
    """Emits a tile for x86 without VNNI, which multiplies bytes in pairs. Sums stay in 16 bits where they fit."""

    _scale_type = WORDS

    def __init__(self, kind: QuantType, builder: Any, isa: Avx2) -> None:
        super().__init__(kind, builder)
        longest = _longest_16_bit_span(kind)
        self._isa, self._fits_16_bits, self._span = isa, bool(longest), min(self._span, longest or CHUNK)

    def _initial_sums(self, row: Any, first: int) -> Any:
        """A 16-bit sum may wrap on the way, as long as its final value fits."""
        if not (self._fits_16_bits and self._kind.offset):
            return constant(WORDS if self._fits_16_bits else INTS, 0)
        return self._builder.mul(self._pair_sums(row, first, self._span), constant(WORDS, -self._kind.offset))

    def _add_quad(self, sums: Any, weights: Any, inputs: Any, scales: Any) -> Any:
        builder, isa = self._builder, self._isa
        if self._fits_16_bits:
            return isa.pin(builder, builder.add(sums, isa.dot_pairs(builder, weights, inputs)))
        # The weights' signs move to the inputs, so that a pair of products cannot saturate.
        signed = builder.xor(weights, constant(BYTES, 128))
        pairs = isa.dot_pairs(builder, *(isa.apply_signs(builder, signed, each) for each in (signed, inputs)))
        return isa.pin(builder, builder.add(sums, isa.dot_words(builder, pairs, scales)))

    def _scaled_sums(self, sums: Any, scales: Any) -> Any:
        return self._isa.dot_words(self._builder, sums, scales) if self._fits_16_bits else sums


class FloatScaleProducts(QuantProducts):
    """Emits the tile of a type whose scales are 8-bit floats. Its blocks have no header, so it is a run of chunks."""

    def __call__(self, inputs: list[Any], sums: list[Any], panel: Any, depth: Any, ahead: Any) -> None:
        builder, size = self._builder, chunk_bytes(self._kind) * WIDTH
        with cgutils.for_range(builder, builder.sdiv(depth, I64(CHUNK))) as chunk:
            prefetch(builder, address_of(builder, I8, ahead, (chunk.index, size)), size)
            rows = [address_of(builder, I8, row, (chunk.index, CHUNK_BYTES)) for row in inputs]
            self._add_products(address_of(builder, I8, panel, (chunk.index, size)), rows, sums)

    def _add_products(self, chunk: Any, rows: list[Any], totals: list[list[Any]]) -> None:
        builder = self._builder
        scaled = [[constant(FLOATS, -0.0) for _ in REGISTERS] for _ in rows]
        for first in range(0, CHUNK, self._span):
            sums = self._span_sums(chunk, rows, first, [constant(self._scale_type, 1)] * len(REGISTERS))
            for register in REGISTERS:
                scale = self._float_scales(chunk, first, register)
                for own, row_scaled in zip(sums, scaled, strict=True):
                    whole = builder.sitofp(own[register], FLOATS)
                    row_scaled[register] = multiply_add(builder, whole, scale, row_scaled[register])
        self._add_scaled(rows, scaled, totals)

    def _float_scales(self, chunk: Any, first: int, register: int) -> Any:
        """Loads half of each output's scale, as `models.quants` computes it."""
        builder, stored = self._builder, self._stored_scales(chunk, first, register)
        if self._kind.scale_format == "E4M3":
            bits = builder.zext(stored, ir.VectorType(I16, LANES))
            halves = builder.bitcast(builder.shl(bits, constant(bits.type, 7)), _HALVES)
            return builder.fmul(builder.fpext(halves, FLOATS), constant(FLOATS, 2**7))
        # The two smallest powers are subnormal, and only for those is the second pattern of bits the larger.
        normal, subnormal = (
            builder.shl(builder.add(builder.zext(stored, INTS), constant(INTS, step)), constant(INTS, shift))
            for step, shift in ((-1, 23), (1, 21))
        )
        return builder.bitcast(call(builder, f"llvm.smax.v{LANES}i32", INTS, [normal, subnormal]), FLOATS)


class PairwiseFloatScaleProducts(FloatScaleProducts, PairwiseQuantProducts):
    pass


def quant_products(kind: QuantType, builder: Any) -> QuantProducts:
    # Weights below 128 cannot saturate a pair of products, so `dot_bytes` is exact for them everywhere.
    if isinstance(ISA, Avx2) and not ISA.has_exact_dot and (_longest_16_bit_span(kind) or kind.offset == 128):
        return (PairwiseQuantProducts if kind.has_d else PairwiseFloatScaleProducts)(kind, builder, ISA)
    return (QuantProducts if kind.has_d else FloatScaleProducts)(kind, builder)


@intrinsic
def store_chunks(_: Any, address: Any, values: Any) -> Any:
    """Quantises a vector of inputs, and stores it as the chunks that the tile reads."""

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
            # Adding 0 times the sum carries a NaN into the scale.
            store(builder.fadd(scale, builder.fmul(total, F32(0))), at + _SCALE)
            store(builder.fmul(scale, total), at + _SCALED_SUM)
            for distance in (8, 4, 1):
                whole = builder.add(whole, shuffle(builder, whole, [lane ^ distance for lane in range(CHUNK)]))
            store(builder.trunc(shuffle(builder, whole, (0, 2, 16, 18)), ir.VectorType(I16, 4)), at + _PAIR_SUMS)

    return types.void(types.intp, values), generate
