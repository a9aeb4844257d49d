"""How many cores this process may keep busy."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """The physical cores that the affinity mask allows, within the quota of every control group above the process."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return max(1, min([len({_core(root, cpu) for cpu in allowed}), *map(math.ceil, _quotas(root))]))


def _core(root: Path, cpu: int) -> str:
    """A name that hyperthreads share. They share the vector units too, so a second one gains nothing."""
    try:
        return (root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)


def _quotas(root: Path) -> Iterator[float]:
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in memberships:
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount, files = ("cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us")) if controllers else ("", ("cpu.max",))
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):  # a container sees its own group at the top
            with contextlib.suppress(OSError, ValueError):  # no such group here, or the quota is "max"
                folder = root / "sys/fs/cgroup" / mount / level
                quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                if quota > 0:
                    yield quota / period
