"""ARM's NEON with `sdot`. It does without `usdot`, which Apple's M1 and the Raspberry Pi 5 lack."""

from collections.abc import Sequence
from typing import Any

from llvmlite import binding, ir

from modules.kernels.instruction_sets.portable import InstructionSet
from modules.native.simd import call

# LLVM aborts on its intrinsic for `sdot` if it does not know that the processor has it. Assembly can say so itself.
_SDOT = ".arch_extension dotprod\nsdot $0.4s, $2.16b, $3.16b"


class Neon(InstructionSet):
    lanes = 4
    has_signed_weights = True

    def dot_bytes(self, builder: Any, sums: Any, weights: Any, inputs: Any) -> Any:
        binding.initialize_native_asmparser()  # Numba does not load LLVM's assembler.
        signature = ir.FunctionType(sums.type, [sums.type, weights.type, inputs.type])
        return builder.asm(signature, _SDOT, "=w,0,w,w", [sums, weights, inputs], side_effect=False)

    def look_up(self, builder: Any, table: Sequence[int], indices: Any) -> Any:
        entries = ir.Constant(indices.type, list(table))
        return call(builder, "llvm.aarch64.neon.tbl1.v16i8", indices.type, [entries, indices])
