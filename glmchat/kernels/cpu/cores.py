"""How many threads are worth running here."""

import math
import os
from pathlib import Path

import psutil


def default_threads(root: Path = Path("/")) -> int:
    """Count the physical cores that this process may use, within its cgroup's quota."""
    return max(1, min([_physical_cores(root), *_quotas(root)]))


def _physical_cores(root: Path) -> int:
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    folder = root / "sys/devices/system/cpu"
    cores = {
        _text(folder / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu)
        for cpu in os.sched_getaffinity(0)
    }
    return len(cores)


def _quotas(root: Path) -> list[int]:
    """Return the limit, in cores, of each cgroup from this process's own up to the top."""
    top, limits = root / "sys/fs/cgroup", []
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            if not controllers:
                limits.append(_text(top / group / "cpu.max").split())
            elif "cpu" in controllers.split(","):
                files = ("cpu.cfs_quota_us", "cpu.cfs_period_us")
                limits.append([_text(top / "cpu" / group / file) for file in files])
    numbers = [limit for limit in limits if len(limit) == 2 and all(map(str.isdigit, limit))]
    return [math.ceil(int(quota) / int(period)) for quota, period in numbers]


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
