"""The operations that an instruction set supplies, in plain LLVM code that compiles for any processor."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from modules.native.simd import I16, I32, I64, constant, shuffle


class InstructionSet:
    """Each operation emits LLVM code on vectors of one register. A subclass overrides what it has instructions for."""

    lanes = 8  # the 32-bit values in a register
    panel_width = 16  # the outputs of a tile
    tile_rows = 4  # the input rows of a tile; its sums should fill half of the registers
    float_scale_rows = 4  # the same for weights with float scales, whose tile holds a float beside each sum
    has_signed_weights = False  # whether `dot_bytes` reads weights as signed bytes
    has_exact_dot = True  # whether `dot_bytes` is exact for all inputs

    def dot_bytes(self, builder: Any, sums: Any, weights: Any, inputs: Any) -> Any:
        """Adds to each 32-bit lane the products of its four weights and its four signed inputs."""
        wide = ir.VectorType(I32, 4 * self.lanes)
        products = builder.mul(builder.zext(weights, wide), builder.sext(inputs, wide))
        for part in range(4):
            sums = builder.add(sums, shuffle(builder, products, range(part, wide.count, 4)))
        return sums

    def dot_words(self, builder: Any, left: Any, right: Any) -> Any:
        """Gives each 32-bit lane the sum of its two products of signed 16-bit words."""
        wide = ir.VectorType(I32, 2 * self.lanes)
        products = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
        return builder.add(*(shuffle(builder, products, range(part, wide.count, 2)) for part in range(2)))

    def look_up(self, builder: Any, table: Sequence[int], indices: Any) -> Any:
        """Replaces each byte by its entry in a table of 16 bytes."""
        found = indices
        for index, entry in enumerate(table):
            is_index = builder.icmp_unsigned("==", indices, constant(indices.type, index))
            found = builder.select(is_index, constant(indices.type, entry), found)
        return found

    def look_up_words(self, builder: Any, table: Sequence[int], indices: Any) -> Any:
        """Replaces each 16-bit word by its entry in a table of 256 words or more, whose size is a power of two."""
        name, array = f"table.{hash(tuple(table))}", ir.Constant(ir.ArrayType(I16, len(table)), list(table))
        entries = builder.module.globals.get(name) or cgutils.global_constant(builder, name, array)
        # The indices are read back from memory, which is faster than taking them out of a register, and than AMD's
        # gathers. The loads are atomic only so that LLVM keeps them.
        room, found = cgutils.alloca_once(builder, indices.type), indices
        builder.store(indices, room)
        for lane in range(self.lanes):
            place = builder.gep(builder.bitcast(room, I32.as_pointer()), [I64(lane)])
            pair = builder.zext(builder.load_atomic(place, "monotonic", 4), I64)
            for half, index in enumerate((builder.and_(pair, I64(0xFFFF)), builder.lshr(pair, I64(16)))):
                entry = builder.load(builder.gep(entries, [I64(0), index]))
                found = builder.insert_element(found, entry, I32(2 * lane + half))
        return found
