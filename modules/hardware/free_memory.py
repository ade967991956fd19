"""How much memory this process may use, on the machine and within a container's limit."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from modules.errors import LoadError

_MAX_DEFAULT_CACHE_BYTES = 4 << 30


class Limit(NamedTuple):
    total_bytes: int
    free_bytes: int


def free_bytes() -> int:
    return min([psutil.virtual_memory().available, *(limit.free_bytes for limit in cgroup_limits())])


def total_bytes() -> int:
    return min([psutil.virtual_memory().total, *(limit.total_bytes for limit in cgroup_limits())])


def cgroup_limits(root: Path = Path("/")) -> Iterator[Limit]:
    """Yields the limits of this process's cgroup and of those above it. Only Linux has any."""
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, name in memberships:
        if controllers not in ("", "memory"):
            continue
        # A container may see its own cgroup at the top of the mount, and none of the folders in its name.
        own = Path(name.lstrip("/"))
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError, KeyError):
                yield _limit(root / "sys/fs/cgroup" / controllers / folder, is_version_1=bool(controllers))


def _limit(folder: Path, is_version_1: bool) -> Limit:
    """Cached files count as free, since the system drops them first. Raises `ValueError` if there is no limit."""
    limits, usage = (["limit_in_bytes"], "usage_in_bytes") if is_version_1 else (["max", "high"], "current")
    *bounds, used, stat = ((folder / f"memory.{name}").read_text().strip() for name in (*limits, usage, "stat"))
    total, counts = min(int(bound) for bound in bounds if bound != "max"), dict(map(str.split, stat.splitlines()))
    cached = sum(int(counts["total_" * is_version_1 + name]) for name in ("active_file", "inactive_file"))
    return Limit(total, max(total - int(used) + cached, 0))


def check_memory(model: str | None, needed: float, form: str, advice: str, free_gpu_bytes: int | None = None) -> None:
    free = free_bytes() if free_gpu_bytes is None else free_gpu_bytes
    if needed > free:
        sizes = f"needs about {needed / 1e9:.1f} GB {form}, and {free / 1e9:.1f} GB is free"
        raise LoadError(f"{model} {sizes}. Try {advice}.")


def default_cpu_cache_bytes() -> int:
    return min(free_bytes() // 4, _MAX_DEFAULT_CACHE_BYTES)
