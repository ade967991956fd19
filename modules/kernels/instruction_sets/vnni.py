"""VNNI, which adds an exact dot product of four bytes to AVX2 or to AVX-512."""

from typing import Any

from modules.kernels.instruction_sets.avx2 import Avx2
from modules.kernels.instruction_sets.avx512 import Avx512
from modules.native.simd import call


class AvxVnni(Avx2):
    has_exact_dot = True

    def dot_bytes(self, builder: Any, sums: Any, weights: Any, inputs: Any) -> Any:
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}", sums.type, [sums, weights, inputs])


class Avx512Vnni(AvxVnni, Avx512):
    pass
