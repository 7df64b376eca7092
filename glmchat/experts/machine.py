"""How much memory this process may still take."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil


class _Hierarchy(NamedTuple):
    mount: str
    limits: tuple[str, ...]
    usage: str
    stat_prefix: str


# Past memory.high a process is throttled to a crawl, so that is a limit too.
_V2 = _Hierarchy("sys/fs/cgroup", ("memory.max", "memory.high"), "memory.current", "")
_V1 = _Hierarchy(
    "sys/fs/cgroup/memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"
)


def available_ram(root: Path = Path("/")) -> int:
    """Return the least that the host or any enclosing cgroup has left, file cache counting as free.

    `root` holds `proc` and `sys`.
    """
    headrooms = (_headroom(folder, hierarchy) for folder, hierarchy in _cgroups(root))
    return min([psutil.virtual_memory().available, *(n for n in headrooms if n is not None)])


def _cgroups(root: Path) -> Iterator[tuple[Path, _Hierarchy]]:
    """In a container the path may be the host's, and the mount's own root is then our group."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        hierarchy = _V1 if controllers else _V2
        group = PurePosixPath(path.lstrip("/"))
        for level in (group, *group.parents):
            yield root / hierarchy.mount / level, hierarchy


def _headroom(folder: Path, hierarchy: _Hierarchy) -> int | None:
    limits = [int(text) for name in hierarchy.limits if (text := _read(folder / name)).isdigit()]
    if not limits:
        return None
    stats = dict(line.split()[:2] for line in _read(folder / "memory.stat").splitlines())
    # "file" and "cache" would count tmpfs and shared memory too, which cannot be dropped.
    kinds = ("active_file", "inactive_file")
    reclaimable = sum(int(stats.get(hierarchy.stat_prefix + kind, 0)) for kind in kinds)
    used = int(_read(folder / hierarchy.usage) or 0)
    return max(min(limits) - max(used - reclaimable, 0), 0)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
