"""The instruction sets that Numba compiles for (`NUMBA_CPU_FEATURES` can narrow them)."""

import platform

from numba.core.registry import cpu_target

_FEATURES = frozenset(cpu_target.target_context.codegen().magic_tuple()[2].split(","))

AVX2 = {"+avx2", "+fma", "+f16c"} <= _FEATURES
AVX512 = AVX2 and "+avx512bw" in _FEATURES
VNNI = "+avx512vnni" in _FEATURES if AVX512 else AVX2 and "+avxvnni" in _FEATURES
ARM = platform.machine().lower() in ("arm64", "aarch64")
