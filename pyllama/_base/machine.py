"""What this process may use of the machine. In a container, that is less than the machine has."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path

from pyllama._base import cores

_ROOT = Path("/")
# Each limit's file and that of the use which counts against it, in cgroup v2 and then v1.
_MEMORY_FILES = {
    "memory.max": "memory.current",
    "memory.high": "memory.current",
    "memory.limit_in_bytes": "memory.usage_in_bytes",
}
# The lines of memory.stat for what the system takes back when it needs to.
_CACHES = ("active_file", "inactive_file", "slab_reclaimable")


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def permitted_cpus() -> set[int]:
    """Those that a thread may ask for, which are more than this one's if it has been pinned."""
    every = set(range(os.cpu_count() or 1))
    if not hasattr(os, "sched_setaffinity"):
        return every
    before = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, every | before)
        return os.sched_getaffinity(0)
    finally:
        os.sched_setaffinity(0, before)


def busy_cpus() -> int:
    """How many threads can compute at once, each on a core of its own and within any quota."""
    return min(usable_cpus(), _physical_cores() or usable_cpus(), *_cpu_quotas())


def free_memory() -> int:
    import psutil  # slow to import

    return min([psutil.virtual_memory().available, *_memory_left()])


def spelled(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def _physical_cores() -> int | None:
    """Without the efficiency cores, unless this thread may use no others."""
    return cores.performance_cores(_ROOT) or _all_cores()


@functools.cache
def _all_cores() -> int | None:
    import psutil  # slow to import

    return psutil.cpu_count(logical=False)


def _cpu_quotas() -> Iterator[int]:
    for group in _groups("cpu"):
        old = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        match _words(group / "cpu.max") or old:
            case [quota, period] if quota.isdigit():
                yield max(int(quota) // int(period), 1)


def _memory_left() -> Iterator[int]:
    for group in _groups("memory"):
        for limit_file, use_file in _MEMORY_FILES.items():
            match _words(group / limit_file) + _words(group / use_file):
                case [limit, used] if limit.isdigit():
                    yield max(int(limit) - int(used) + _cached(group), 0)


def _cached(group: Path) -> int:
    words = _words(group / "memory.stat")
    counts = dict(zip(words[::2], words[1::2], strict=False))
    # In v1, only the totals include the groups below.
    return sum(int(counts.get(f"total_{name}", counts.get(name, 0))) for name in _CACHES)


def _groups(controller: str) -> Iterator[Path]:
    """This process's control group and all above it, since each may set a limit."""
    for line in cores.read(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = _ROOT / "sys/fs/cgroup" / (controllers and controller)
            group = Path(path.lstrip("/"))
            yield from (mount / level for level in (group, *group.parents))


def _words(file: Path) -> list[str]:
    return cores.read(file).split()
