"""Whether Tiller's kernels work on this processor."""

from collections.abc import Iterable

from modules.kernels.self_check import kernels_are_right, quant_kernels_are_right
from modules.native import cpu


def kernels_work(quant_types: Iterable[str] = ()) -> bool:
    """Compiles and checks the kernels for floats, for int8 and for those GGUF types."""
    return (cpu.AVX2 or cpu.ARM) and kernels_are_right() and quant_kernels_are_right(quant_types)
