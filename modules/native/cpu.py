"""The instruction sets that Numba compiles for (`NUMBA_CPU_FEATURES` can narrow them)."""

import ctypes
import sys

import numba
from numba.core.registry import cpu_target

from modules.hardware.architecture import is_arm

_FEATURES = frozenset(cpu_target.target_context.codegen().magic_tuple()[2].split(","))
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20  # from Linux's headers


def _arm_has_dot_product() -> bool:
    """LLVM's list of the host's features may leave `dotprod` out, so the system is asked unless the user gave one."""
    if numba.config.CPU_FEATURES is None:
        if sys.platform == "linux":
            return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP)) & _HWCAP_ASIMDDP)
        if sys.platform == "darwin":
            return True  # Every Mac with Apple silicon has it.
    return "+dotprod" in _FEATURES


AVX2 = {"+avx2", "+fma", "+f16c"} <= _FEATURES
AVX512 = AVX2 and "+avx512bw" in _FEATURES
VNNI = "+avx512vnni" in _FEATURES if AVX512 else AVX2 and "+avxvnni" in _FEATURES
ARM = is_arm()
NEON_DOT = ARM and _arm_has_dot_product()
