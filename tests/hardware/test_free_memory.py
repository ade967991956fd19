"""The limits of Linux's cgroups, read from files as the kernel writes them."""

import pytest

from modules.hardware import free_memory
from modules.hardware.free_memory import Limit, cgroup_limits

UNLIMITED_2 = {"max": "max", "high": "max", "current": 500, "stat": "anon 100\nactive_file 150\ninactive_file 250"}
STAT_1 = "active_file 1\ninactive_file 2\ntotal_active_file 150\ntotal_inactive_file 250"


def limits(root, memberships, folders):
    (root / "proc/self").mkdir(parents=True)
    (root / "proc/self/cgroup").write_text(memberships)
    for name, files in folders.items():
        (folder := root / "sys/fs/cgroup" / name).mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            (folder / f"memory.{file}").write_text(f"{text}\n")
    return list(cgroup_limits(root))


@pytest.mark.parametrize("name", ["max", "high"])
def test_a_limit_above_the_own_cgroup_counts_and_cached_files_are_free(tmp_path, name):
    folders = {"user.slice": UNLIMITED_2 | {name: 1000}, "user.slice/tiller.scope": UNLIMITED_2}
    assert limits(tmp_path, "0::/user.slice/tiller.scope\n", folders) == [Limit(1000, 900)]


def test_a_container_of_version_1_sees_only_its_own_folder(tmp_path):
    folders = {"memory": {"limit_in_bytes": 1000, "usage_in_bytes": 500, "stat": STAT_1}}
    assert limits(tmp_path, "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/\n", folders) == [Limit(1000, 900)]


def test_other_systems_have_no_limits(tmp_path):
    assert not list(cgroup_limits(tmp_path))


def test_the_tightest_limit_decides_and_sizes_the_cache(monkeypatch):
    monkeypatch.setattr(free_memory, "cgroup_limits", lambda: [Limit(1000, 900), Limit(2000, 400)])
    assert (free_memory.total_bytes(), free_memory.free_bytes()) == (1000, 400)
    assert free_memory.default_cpu_cache_bytes() == 100
