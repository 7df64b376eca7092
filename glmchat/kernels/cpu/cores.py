"""How many threads are worth running here."""

import os
from pathlib import Path

import psutil

from glmchat.cgroups import cpu_quotas, read_if_present
from glmchat.macos import is_macos, performance_cores


def default_threads(root: Path = Path("/")) -> int:
    """Count the physical cores that this process may use, within its cgroup's quota."""
    return max(1, min([_physical_cores(root), *cpu_quotas(root)]))


def threads_beside_reads() -> int:
    """CPU assist's threads spin, and would delay the readers if they took every hardware thread."""
    return max(1, min(default_threads(), (os.cpu_count() or 1) // 2))


def _physical_cores(root: Path) -> int:
    if is_macos() and (count := performance_cores()):
        return count
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    folder = root / "sys/devices/system/cpu"
    cores = {
        read_if_present(folder / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu)
        for cpu in os.sched_getaffinity(0)
    }
    return len(cores)
