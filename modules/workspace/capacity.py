"""Whether a model fits this machine and would write quickly on it, judged by its size before it is downloaded."""

from collections.abc import Sequence
from dataclasses import dataclass

from modules.loaders.llama_cpp.gpus import Gpu

FITS_THE_GPU, FITS, SLOW, TOO_LARGE = "Fits the GPU", "Fits", "Fits, but slow", "Too large"

_FOR_THE_SYSTEM, _FOR_OTHER_PROGRAMS = 2e9, 3e9
# A token takes as long as reading its weights from memory. These bytes a token allow very roughly ten tokens a second.
_BYTES_PER_CORE, _MOST_CORES = 0.8e9, 4  # More cores than this only wait for the memory.
_BYTES_FOR_APPLE = 8e9


def _needed(size: float) -> float:
    """Estimates the memory that a model needs: its files, plus the KV cache and the runtime."""
    return 1.1 * size + 1e9


@dataclass(frozen=True)
class Capacity:
    memory_bytes: float
    cores: int
    vram_bytes: float = 0  # the total memory of all discrete GPUs
    apple_bytes: float = 0  # the part of the main memory that Apple's GPU may use

    @classmethod
    def with_gpus(cls, memory_bytes: float, cores: int, gpus: Sequence[Gpu]) -> "Capacity":
        """Integrated GPUs other than Apple's are ignored, since they add no memory and read it no faster."""
        apple = [gpu for gpu in gpus if gpu.backend_name.startswith("MTL")]
        cards = [gpu for gpu in gpus if gpu not in apple and not gpu.is_integrated]
        return cls(memory_bytes, cores, *(sum(gpu.total_bytes for gpu in kind) for kind in (cards, apple)))

    def verdict(self, size: float, token_bytes: float | None = None) -> str:
        """Rates a model's fit. `token_bytes` is the size of the weights read per token; None skips the speed check."""
        if _needed(size) > self.vram_bytes + self.memory_bytes - _FOR_THE_SYSTEM:
            return TOO_LARGE
        if token_bytes is not None and not self._is_quick(size, token_bytes):
            return SLOW
        return FITS_THE_GPU if _needed(size) <= self.vram_bytes + self.apple_bytes else FITS

    def leaves_room(self, size: float) -> bool:
        """Whether the model leaves other programs a quarter of the main memory, or more on a small machine."""
        kept = max(self.memory_bytes / 4, min(self.memory_bytes / 2, _FOR_OTHER_PROGRAMS))
        return _needed(size) <= self.vram_bytes + self.memory_bytes - kept

    def _is_quick(self, size: float, token_bytes: float) -> bool:
        """Whether the weights that the CPU reads per token, those that do not fit the GPUs, are few enough."""
        if _needed(size) <= self.apple_bytes:
            return token_bytes <= _BYTES_FOR_APPLE
        share_on_cpu = min(max(_needed(size) - self.vram_bytes, 0) / size, 1)
        return share_on_cpu * token_bytes <= _BYTES_PER_CORE * min(self.cores, _MOST_CORES)
