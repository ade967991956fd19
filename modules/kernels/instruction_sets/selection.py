"""Selects the instruction set that the tiles are compiled for."""

from modules.kernels.instruction_sets.avx2 import Avx2
from modules.kernels.instruction_sets.avx512 import Avx512
from modules.kernels.instruction_sets.neon import Neon
from modules.kernels.instruction_sets.portable import InstructionSet
from modules.kernels.instruction_sets.vnni import Avx512Vnni, AvxVnni
from modules.native import cpu


def best_instruction_set() -> InstructionSet:
    if cpu.AVX512:
        return Avx512Vnni() if cpu.VNNI else Avx512()
    if cpu.AVX2:
        return AvxVnni() if cpu.VNNI else Avx2()
    return Neon() if cpu.NEON_DOT else InstructionSet()
