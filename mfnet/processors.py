"""How many cores this process may use, which in a container is not how many the machine has."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

# The files that give a quota and its period: cgroup v2's, then v1's.
_QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def _words(*paths: Path) -> list[str]:
    try:
        return [word for path in paths for word in path.read_text(encoding="utf-8").split()]
    except (OSError, UnicodeError):
        return []


def _cgroup_folders(root: Path) -> Iterator[Path]:
    """Our control groups and those above them, whose limits also hold.

    A container may see its own group at the top, and none of the folders below it.
    """
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, name = line.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            group = Path(name.lstrip("/"))
            for level in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / level


def cpu_quota(root: Path = Path("/")) -> float:
    """How many cores' worth of time Linux grants this process; infinite if there is no limit."""
    quotas = [math.inf]
    for folder in _cgroup_folders(root):
        for names in _QUOTA_FILES:
            match _words(*(folder / name for name in names)):
                case [quota, period] if quota.isdigit():  # no limit is "max" or "-1"
                    quotas.append(int(quota) / int(period))
    return min(quotas)


def usable_cores() -> int:
    """How many threads can be kept busy, given this process's affinity and CPU quota."""
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    return math.ceil(min(cores, cpu_quota()))
