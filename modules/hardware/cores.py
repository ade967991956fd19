"""Counts the processor's performance cores.

A step's work is shared among its threads, so one thread on an efficiency core makes all the others wait for it.
"""

import ctypes
import struct
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

import psutil

# An ARM core is little if its capacity is at most this share of the fastest's and this multiple of the slowest's.
_LITTLE_SHARE, _LITTLE_SPREAD = 0.8, 1.15
_RELATION_PROCESSOR_CORE = 0
# This reads the size, efficiency class and CPU mask from a SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX record.
_WINDOWS_CORE = struct.Struct("<4xIxB22xQ")


class Core(NamedTuple):
    cpus: frozenset[int]  # These logical processors share the core.
    is_performance: bool


def performance_core_count() -> int:
    """Counts the performance cores that this process may use, or all cores if the system does not tell them apart."""
    process = psutil.Process()
    allowed = (process.cpu_affinity() if hasattr(process, "cpu_affinity") else None) or range(psutil.cpu_count() or 1)
    if sys.platform == "darwin":
        count = count_on_macos(_sysctl)
    elif sys.platform == "win32":
        count = count_allowed(windows_cores(windows_core_records()), allowed)
    else:
        count = count_allowed(linux_cores(Path("/sys/devices")), allowed)
    return min(len(allowed), count or psutil.cpu_count(logical=False) or len(allowed))


def count_allowed(cores: list[Core], allowed: Collection[int]) -> int:
    """Counts the allowed performance cores, or the allowed efficiency cores if the process has only those."""
    usable = [core for core in cores if not core.cpus.isdisjoint(allowed)]
    return sum(core.is_performance for core in usable) or len(usable)


def linux_cores(devices: Path) -> list[Core]:
    """Reads sysfs, where Intel's efficiency cores are listed as `cpu_atom` and ARM's have a low `cpu_capacity`."""
    folders = {int(path.name.removeprefix("cpu")): path for path in devices.glob("system/cpu/cpu[0-9]*")}
    capacities = {cpu: int(text) for cpu, path in folders.items() if (text := _read(path / "cpu_capacity")).isdecimal()}
    efficient = _cpu_list(devices / "cpu_atom/cpus") or _little_cpus(capacities)
    siblings = {_cpu_list(path / "topology/thread_siblings_list") for path in folders.values()}
    return [Core(cpus, cpus.isdisjoint(efficient)) for cpus in siblings if cpus]


def _little_cpus(capacities: dict[int, int]) -> frozenset[int]:
    """Returns only the slowest kind of CPU, because a processor with three kinds may have just one of the fastest."""
    if not capacities:
        return frozenset()
    limit = min(_LITTLE_SHARE * max(capacities.values()), _LITTLE_SPREAD * min(capacities.values()))
    return frozenset(cpu for cpu, capacity in capacities.items() if capacity <= limit)


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="ascii").strip()
    except OSError:
        return ""


def _cpu_list(path: Path) -> frozenset[int]:
    """Reads a list such as `0-3,8`."""
    spans = (part.split("-") for part in _read(path).split(",") if part)
    return frozenset(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))


def windows_cores(records: bytes) -> list[Core]:
    """Windows gives the fastest cores the highest efficiency class. CPUs are numbered within their group of 64."""
    found, offset = [], 0
    while offset < len(records):
        size, efficiency_class, mask = _WINDOWS_CORE.unpack_from(records, offset)
        found.append((frozenset(cpu for cpu in range(64) if mask >> cpu & 1), efficiency_class))
        offset += size
    highest = max((efficiency_class for _, efficiency_class in found), default=0)
    return [Core(cpus, efficiency_class == highest) for cpus, efficiency_class in found]


def windows_core_records() -> bytes:
    """Returns a record for each core, or nothing if Windows does not answer."""
    if sys.platform == "win32":
        query, size = ctypes.WinDLL("kernel32").GetLogicalProcessorInformationEx, ctypes.c_ulong()
        query(_RELATION_PROCESSOR_CORE, None, ctypes.byref(size))
        records = ctypes.create_string_buffer(size.value)
        if query(_RELATION_PROCESSOR_CORE, records, ctypes.byref(size)):
            return records.raw[: size.value]
    return b""


def count_on_macos(sysctl: Callable[[str], bytes]) -> int:
    """Counts the cores of macOS's fastest level, and of each later level that has a name other than `Efficiency`."""
    count = 0
    for level in range(int.from_bytes(sysctl("hw.nperflevels"), "little")):
        if level == 0 or sysctl(f"hw.perflevel{level}.name").rstrip(b"\0") not in (b"", b"Efficiency"):
            count += int.from_bytes(sysctl(f"hw.perflevel{level}.physicalcpu"), "little")
    return count


def _sysctl(name: str) -> bytes:
    """Returns nothing for a name that this version of macOS lacks."""
    value, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    has_failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if has_failed else value.raw[: size.value]
