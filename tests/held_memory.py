"""Resident size, without what the allocator keeps by the chance of which thread freed what."""

import ctypes
import platform

import psutil

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def fix_thresholds():
    """For a child process. Each thread's arena would keep a free top that `malloc_trim` passes over."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 2**17)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 0)
        _GLIBC.mallopt(_M_TOP_PAD, 0)


def held():
    if _GLIBC:
        _GLIBC.malloc_trim(0)
    return psutil.Process().memory_info().rss


def held_privately():
    """Less the pages of files, which the system takes back when it is short."""
    return held() - getattr(psutil.Process().memory_info(), "shared", 0)
