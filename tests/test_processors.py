import math
import os

import pytest

from mfnet import processors

V1 = "3:cpuset:/\n2:cpu,cpuacct:/docker/abc\n"
PERIOD = {"cpu,cpuacct/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "quota"),
    [
        ("0::/\n", {"cpu.max": "150000 100000\n"}, 1.5),
        ("0::/\n", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/pods/a\n", {"pods/cpu.max": "200000 100000", "pods/a/cpu.max": "max 100000"}, 2),
        ("0::/pods/a\n", {"pods/cpu.max": "200000 100000", "pods/a/cpu.max": "5000 10000"}, 0.5),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "300000\n", **PERIOD}, 3),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n", **PERIOD}, math.inf),
        ("", {}, math.inf),
    ],
)
def test_a_containers_quota_is_read(tmp_path, groups, files, quota):
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (tree | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert processors.cpu_quota(tmp_path) == quota


@pytest.mark.parametrize(("quota", "cores"), [(0.2, 1), (2.5, 3), (64, 8), (math.inf, 8)])
def test_the_usable_cores_are_the_fewer_of_affinity_and_quota(monkeypatch, quota, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    monkeypatch.setattr(processors, "cpu_quota", lambda: quota)
    assert processors.usable_cores() == cores
