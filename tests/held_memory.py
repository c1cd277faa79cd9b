"""Resident size, without what the allocator keeps by the chance of which thread freed what."""

import ctypes
import platform

import psutil

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_MMAP_THRESHOLD = -3


def fix_thresholds():
    """For a child process. glibc would raise them, and each thread's arena keep megabytes."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 2**17)


def held():
    if _GLIBC:
        _GLIBC.malloc_trim(0)
    return psutil.Process().memory_info().rss


def held_privately():
    """Less the pages of files, which the system takes back when it is short."""
    return held() - getattr(psutil.Process().memory_info(), "shared", 0)
