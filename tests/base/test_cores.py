"""The default number of threads leaves out efficiency cores, on stand-ins for each system."""

import ctypes
import os
import struct
from types import SimpleNamespace

import psutil
import pytest

from pyllama._base import cores as kinds
from pyllama._base import machine

CPUS = "sys/devices/system/cpu"


@pytest.fixture
def default_on(tmp_path, monkeypatch):
    """Gives the default for a system with these files, physical cores and affinity."""
    monkeypatch.setattr(machine, "_ROOT", tmp_path)

    def threads(platform, cores, affinity, files=()):
        for name, text in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(kinds, "sys", SimpleNamespace(platform=platform))
        monkeypatch.setattr(machine, "_all_cores", lambda: cores)
        if platform == "linux":
            monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(affinity), raising=False)
        else:
            monkeypatch.delattr(os, "sched_getaffinity", raising=False)
            monkeypatch.setattr(os, "cpu_count", lambda: 64)
            monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: affinity, raising=False)
        return machine.busy_cpus()

    return threads


def topology(siblings):
    return {f"{CPUS}/cpu{n}/topology/thread_siblings_list": s for n, s in enumerate(siblings)}


def arm(capacities):
    files = {f"{CPUS}/cpu{n}/cpu_capacity": value for n, value in enumerate(capacities)}
    return files | topology(range(len(capacities)))


# Six performance cores of two threads each, then eight efficiency cores.
INTEL = topology([f"{n & ~1}-{n | 1}" for n in range(12)] + list(range(12, 20)))
INTEL["sys/devices/cpu_core/cpus"] = "0-11"
AFFINITIES = pytest.mark.parametrize(
    ("affinity", "threads"),
    [(range(20), 6), (range(12, 20), 8), ([13, 14], 2), (range(4), 2), ([0, 3, 5, 12, 13], 3)],
    ids=["all", "efficiency", "some efficiency", "siblings", "mixed"],
)


@AFFINITIES
def test_intel_on_linux(default_on, affinity, threads):
    assert default_on("linux", 14, affinity, INTEL) == threads


def test_siblings_that_are_not_neighbours_and_a_cpu_that_is_offline(default_on):
    files = topology(["0,4", "1,5", "2", "3", "0,4", "1,5"]) | {f"{CPUS}/cpu6/online": 0}
    assert default_on("linux", 4, range(6), files | {"sys/devices/cpu_core/cpus": "0-1,4-6"}) == 2


def test_a_quota_still_holds(default_on):
    quota = {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "300000 100000"}
    assert default_on("linux", 14, range(20), INTEL | quota) == 3


def test_a_change_of_affinity_is_followed(default_on):
    assert [default_on("linux", 14, cpus, INTEL) for cpus in (range(20), range(12, 20))] == [6, 8]


@pytest.mark.parametrize(
    ("capacities", "affinity", "threads"),
    [
        ([400] * 4 + [1024] * 4, range(8), 4),
        ([400] * 4 + [1024] * 4, range(3), 3),
        ([280] * 4 + [850] * 3 + [1024], range(8), 4),
        ([1000] * 4 + [1024] * 4, range(8), 8),
    ],
    ids=["big and little", "only little", "three kinds", "nearly alike"],
)
def test_arm_on_linux(default_on, capacities, affinity, threads):
    assert default_on("linux", 8, affinity, arm(capacities)) == threads


@pytest.mark.parametrize(
    "files",
    [
        {},
        topology(range(8)),
        arm([400] * 4 + [1024] * 3 + ["unknown"]),
        topology(range(8)) | {"sys/devices/cpu_core/cpus": "0-"},
    ],
    ids=["no sysfs", "no kinds", "bad capacity", "bad list"],
)
def test_every_core_counts_where_linux_does_not_tell(default_on, files):
    assert default_on("linux", 8, range(16), files) == 8


@pytest.mark.parametrize(("known", "threads"), [({b"hw.perflevel0.physicalcpu": 6}, 6), ({}, 10)])
def test_macos(default_on, monkeypatch, known, threads):
    def sysctlbyname(name, value, size, new, new_size):
        assert (size[0], new) == (4, None)
        value[0] = known.get(name, 1)
        return 0 if name in known else -1

    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
    assert default_on("darwin", 10, None) == threads


@pytest.fixture
def windows(monkeypatch):
    def having(cores):
        layout = "<IIBB20xHQH6x"
        records = b"".join(struct.pack(layout, 0, 48, 0, rank, 1, mask, 0) for mask, rank in cores)

        def query(relation, buffer, size):
            room, size[0] = size[0], len(records)
            if relation != 0 or not records or room < len(records):
                return 0
            buffer.raw = records
            return 1

        kernel = SimpleNamespace(GetLogicalProcessorInformationEx=query)
        monkeypatch.setattr(ctypes, "WinDLL", lambda _: kernel, raising=False)

    return having


@AFFINITIES
@pytest.mark.parametrize(("fast", "slow"), [(1, 0), (3, 2)])
def test_windows(default_on, windows, affinity, threads, fast, slow):
    windows([(3 << 2 * n, fast) for n in range(6)] + [(1 << n, slow) for n in range(12, 20)])
    assert default_on("win32", 14, affinity) == threads


@pytest.mark.parametrize("cores", [[(3 << 2 * n, 0) for n in range(8)], []], ids=["alike", "fails"])
def test_every_core_counts_where_windows_does_not_tell(default_on, windows, cores):
    windows(cores)
    assert default_on("win32", 8, range(16)) == 8
