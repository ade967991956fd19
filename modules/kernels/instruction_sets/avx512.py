"""AVX-512, which has AVX2's operations on twice as many registers of twice the size."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from modules.kernels.instruction_sets.avx2 import Avx2
from modules.native.simd import call, constant


class Avx512(Avx2):
    lanes, panel_width, tile_rows, float_scale_rows = 16, 32, 8, 6
    _pmaddubsw, _pmaddwd = "llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"
    _pshufb = "llvm.x86.avx512.pshuf.b.512"

    def look_up_words(self, builder: Any, table: Sequence[int], indices: Any) -> Any:
        if len(table) > 1024:  # So many permutations take longer than loading each entry.
            return super().look_up_words(builder, table, indices)
        return self._permute(builder, table, indices)

    def _permute(self, builder: Any, table: Sequence[int], indices: Any) -> Any:
        """One permutation reads 64 entries. Each higher bit of an index chooses between two halves of the table."""
        half = len(table) // 2
        if half == 32:
            low, high = (ir.Constant(indices.type, list(part)) for part in (table[:half], table[half:]))
            return call(builder, "llvm.x86.avx512.vpermi2var.hi.512", indices.type, [low, indices, high])
        low, high = (self._permute(builder, part, indices) for part in (table[:half], table[half:]))
        bit = builder.and_(indices, constant(indices.type, half))
        return builder.select(builder.icmp_unsigned("!=", bit, constant(indices.type, 0)), high, low)

    def apply_signs(self, builder: Any, signs: Any, values: Any) -> Any:
        return builder.select(builder.icmp_signed("<", signs, constant(signs.type, 0)), builder.neg(values), values)
