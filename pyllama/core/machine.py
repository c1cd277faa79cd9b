"""What this process may use of the machine. In a container, that is less than the machine has."""

import functools
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def physical_cores() -> int | None:
    import psutil  # slow to import

    return psutil.cpu_count(logical=False)


def cpu_quota() -> int | None:
    """How many CPUs a container may keep busy."""
    match _words("cpu.max"):
        case [quota, period] if quota.isdigit():
            return max(int(quota) // int(period), 1)
    return None


def free_memory() -> int:
    import psutil  # slow to import

    free = psutil.virtual_memory().available
    match _words("memory.max"), _words("memory.stat"):
        case [limit], ["anon", used, *_] if limit.isdigit():  # cached files can be given back
            return min(free, max(int(limit) - int(used), 0))
    return free


def _words(name: str) -> list[str]:
    try:
        return (_CGROUP / name).read_text().split()
    except OSError:
        return []
