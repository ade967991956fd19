"""AVX-512, which has AVX2's operations on twice as many registers of twice the size."""

from typing import Any

from modules.kernels.instruction_sets.avx2 import Avx2
from modules.native.simd import constant


class Avx512(Avx2):
    lanes, panel_width, tile_rows = 16, 32, 8
    _pmaddubsw, _pmaddwd = "llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"
    _pshufb = "llvm.x86.avx512.pshuf.b.512"

    def apply_signs(self, builder: Any, signs: Any, values: Any) -> Any:
        return builder.select(builder.icmp_signed("<", signs, constant(signs.type, 0)), builder.neg(values), values)
