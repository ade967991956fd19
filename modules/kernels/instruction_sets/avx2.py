"""AVX2, which multiplies bytes only in pairs, with sums that saturate at 16 bits."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from modules.kernels.instruction_sets.portable import InstructionSet
from modules.native.simd import I16, I32, call, constant


class Avx2(InstructionSet):
    has_exact_dot = False
    _pmaddubsw, _pmaddwd = "llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"
    _pshufb = "llvm.x86.avx2.pshuf.b"

    def dot_bytes(self, builder: Any, sums: Any, weights: Any, inputs: Any) -> Any:
        pairs = self.dot_pairs(builder, weights, inputs)
        return builder.add(sums, self.dot_words(builder, pairs, constant(pairs.type, 1)))

    def dot_words(self, builder: Any, left: Any, right: Any) -> Any:
        return call(builder, self._pmaddwd, ir.VectorType(I32, self.lanes), [left, right])

    def look_up(self, builder: Any, table: Sequence[int], indices: Any) -> Any:
        repeated = ir.Constant(indices.type, list(table) * (self.lanes // 4))
        return call(builder, self._pshufb, indices.type, [repeated, indices])

    def dot_pairs(self, builder: Any, weights: Any, inputs: Any) -> Any:
        """Gives each 16-bit word the saturated sum of its two products of an unsigned weight and a signed input."""
        return call(builder, self._pmaddubsw, ir.VectorType(I16, 2 * self.lanes), [weights, inputs])

    def apply_signs(self, builder: Any, signs: Any, values: Any) -> Any:
        """Negates each byte of `values` whose byte in `signs` is negative. Where that is 0, it may give 0."""
        return call(builder, "llvm.x86.avx2.psign.b", values.type, [values, signs])

    def pin(self, builder: Any, value: Any) -> Any:
        """Keeps LLVM from forming all products before their sums, for which it has too few registers."""
        return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=v,0", [value], side_effect=True)
