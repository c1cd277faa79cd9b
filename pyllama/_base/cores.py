"""Tells performance cores from efficiency cores, which hold back threads that work in lockstep."""

import ctypes
import functools
import os
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# Arm's little cores have at most about half of the fastest one's capacity, and middle ones more.
_LEAST_SHARE = 0.6


class _Core(NamedTuple):
    cpus: frozenset[int]
    speed: int  # only to compare with the machine's other cores


def performance_cores(root: Path) -> int | None:
    """How many of the fastest kind this thread may use. None if no kinds can be told apart."""
    if sys.platform == "darwin":
        return _sysctl("hw.perflevel0.physicalcpu")  # macOS has no affinity
    cores = _windows_cores() if sys.platform == "win32" else _linux_cores(root)
    if len(_fastest(cores)) == len(cores):
        return None
    allowed = _affinity()
    return len(_fastest([core for core in cores if core.cpus & allowed])) or None


def _fastest(cores: list[_Core]) -> list[_Core]:
    best = max((core.speed for core in cores), default=0)
    return [core for core in cores if core.speed >= best * _LEAST_SHARE]


def _affinity() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    import psutil  # slow to import

    return set(psutil.Process().cpu_affinity() or ())


@functools.cache
def _linux_cores(root: Path) -> list[_Core]:
    # Only Intel's hybrid processors have this, and not all of them report capacities.
    intel = _cpu_list(root / "sys/devices/cpu_core/cpus")
    cores = {}
    for folder in root.glob("sys/devices/system/cpu/cpu[0-9]*"):
        if cpus := _cpu_list(folder / "topology/thread_siblings_list"):  # not if it is offline
            if intel:
                cores[cpus] = _Core(cpus, int(bool(cpus & intel)))
            elif (capacity := read(folder / "cpu_capacity")).isdecimal():
                cores[cpus] = _Core(cpus, int(capacity))
            else:
                return []
    return list(cores.values())


def _cpu_list(file: Path) -> frozenset[int]:
    """From the kernel's form, such as 0-3,8."""
    spans = [span.split("-") for span in read(file).split(",")]
    if not all(end.isdecimal() for span in spans for end in span):
        return frozenset()
    return frozenset(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))


def read(file: Path) -> str:
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""


def _sysctl(name: str) -> int | None:
    value = ctypes.c_int32()
    size = ctypes.c_size_t(ctypes.sizeof(value))
    failed = ctypes.CDLL(None).sysctlbyname(
        name.encode(), ctypes.pointer(value), ctypes.pointer(size), None, ctypes.c_size_t(0)
    )
    return None if failed else value.value


def _windows_cores() -> list[_Core]:
    classes = dict(_efficiency_classes(_processor_records()))
    # A class is only a rank, and the highest is the fastest. Doubling sets each apart.
    return [_Core(cpus, 2**rank) for cpus, rank in classes.items()]


def _efficiency_classes(records: bytes) -> Iterator[tuple[frozenset[int], int]]:
    # SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX: Size, EfficiencyClass, and a core's one mask and group.
    layout = struct.Struct("4xIxB22xNH")
    while records:
        size, rank, mask, group = layout.unpack_from(records)
        yield frozenset(64 * group + bit for bit in range(64) if mask >> bit & 1), rank
        records = records[size:]


def _processor_records() -> bytes:
    if sys.platform != "win32":
        return b""
    query = ctypes.WinDLL("kernel32").GetLogicalProcessorInformationEx
    each_core, size = 0, ctypes.c_uint32()
    query(each_core, None, ctypes.pointer(size))  # fails, and says how much room it needs
    buffer = ctypes.create_string_buffer(size.value)
    return buffer.raw[: size.value] if query(each_core, buffer, ctypes.pointer(size)) else b""
