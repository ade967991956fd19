"""The default number of threads on processors with efficiency cores. tests/test_windows.py runs Windows' own call."""

import struct

import pytest

from modules.hardware.cores import count_allowed, count_on_macos, linux_cores, windows_cores

EVERY_CPU = range(64)


def write_sysfs(devices, siblings, capacities=(), atoms=None):
    files = {f"system/cpu/cpu{cpu}/topology/thread_siblings_list": each for cpu, each in enumerate(siblings)}
    files |= {f"system/cpu/cpu{cpu}/cpu_capacity": each for cpu, each in enumerate(capacities)}
    files |= {"system/cpu/cpufreq/boost": 1, "system/cpu/cpu63/online": 0} | ({"cpu_atom/cpus": atoms} if atoms else {})
    for name, value in files.items():
        (devices / name).parent.mkdir(parents=True, exist_ok=True)
        (devices / name).write_text(f"{value}\n")
    return devices


@pytest.mark.parametrize(
    ("allowed", "count"),
    [(EVERY_CPU, 6), ([0, 1, 2, 12, 13], 2), ([12, 13, 14], 3)],
    ids=["every CPU", "some of each kind", "only efficiency cores"],
)
def test_an_intel_hybrid_on_linux(tmp_path, allowed, count):
    siblings = [f"{cpu & ~1}-{cpu | 1}" for cpu in range(12)] + list(range(12, 20))
    assert count_allowed(linux_cores(write_sysfs(tmp_path, siblings, [1024] * 20, "12-19")), allowed) == count


@pytest.mark.parametrize(
    ("capacities", "count"),
    [
        pytest.param([414] * 4 + [1002] * 2 + [1024] * 2, 4, id="big cores in two clusters"),
        pytest.param([180] * 2 + [190] * 2 + [725] * 4 + [1024], 5, id="three kinds"),
        pytest.param([714] * 4 + [1024] * 4, 4, id="strong little cores"),
        pytest.param([890] * 8 + [1024] * 4, 12, id="one kind at two clock rates"),
        pytest.param([1024] * 4, 4, id="all alike"),
    ],
)
def test_arm_on_linux(tmp_path, capacities, count):
    assert count_allowed(linux_cores(write_sysfs(tmp_path, range(len(capacities)), capacities)), EVERY_CPU) == count


def test_one_kind_of_core_on_linux_and_a_system_without_sysfs(tmp_path):
    assert linux_cores(tmp_path) == []
    assert count_allowed(linux_cores(write_sysfs(tmp_path, ["0,2", "1,3"] * 2)), EVERY_CPU) == 2


def core_record(efficiency_class, mask, group=0):
    return struct.pack("<IIBB20xHQH6x", 0, 48, mask.bit_count() > 1, efficiency_class, 1, mask, group)


def test_windows():
    hybrid = [core_record(1, 0b11 << 2 * core) for core in range(6)] + [core_record(0, 1 << n) for n in range(12, 20)]
    assert count_allowed(windows_cores(b"".join(hybrid)), EVERY_CPU) == 6
    assert count_allowed(windows_cores(b"".join(hybrid)), [0, 1, 2, 19]) == 2
    two_groups = [core_record(0, 0b11 << 2 * core, group) for group in range(2) for core in range(32)]
    assert count_allowed(windows_cores(b"".join(two_groups)), EVERY_CPU) == 64
    assert windows_cores(b"") == []


@pytest.mark.parametrize(
    ("levels", "count"),
    [
        ([("Performance", 8), ("Efficiency", 4)], 8),
        ([("Super", 6), ("Performance", 12)], 18),
        ([(None, 4), (None, 4)], 4),
        ([("Standard", 6)], 6),
        ([], 0),
    ],
)
def test_macos(levels, count):
    values = {"hw.nperflevels": struct.pack("<i", len(levels))} if levels else {}
    for level, (name, cores) in enumerate(levels):
        values[f"hw.perflevel{level}.physicalcpu"] = struct.pack("<i", cores)
        values[f"hw.perflevel{level}.name"] = f"{name}\0".encode() if name else b""
    assert count_on_macos(lambda name: values.get(name, b"")) == count
