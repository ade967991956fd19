"""Checks that a model fits in free memory, and sizes the default cache from it."""

import psutil

from modules.errors import LoadError

_MAX_DEFAULT_CACHE_BYTES = 4 << 30


def check_memory(model: str | None, needed: float, form: str, advice: str, free_gpu_bytes: int | None = None) -> None:
    free = psutil.virtual_memory().available if free_gpu_bytes is None else free_gpu_bytes
    if needed > free:
        sizes = f"needs about {needed / 1e9:.1f} GB {form}, and {free / 1e9:.1f} GB is free"
        raise LoadError(f"{model} {sizes}. Try {advice}.")


def default_cpu_cache_bytes() -> int:
    return min(psutil.virtual_memory().available // 4, _MAX_DEFAULT_CACHE_BYTES)
