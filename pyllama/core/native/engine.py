"""Small helpers for calling the engine."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pyllama._base import checks
from pyllama.backends.store import STAMP
from pyllama.capi import LIBRARY_DIR, _log, ffi, lib

Pointer = Any
Floats = NDArray[np.float32]

CONVERTER_DIR = LIBRARY_DIR.with_name("converter")

_UINTPTR = ffi.typeof("uintptr_t")


def address(pointer: Pointer) -> int:
    """A handle, as the C++ module borrows it."""
    return int(ffi.cast(_UINTPTR, pointer))


def string(pointer: Pointer) -> str:
    return bytes(ffi.string(pointer)).decode(errors="replace")  # type: ignore[arg-type]


def copy_floats(pointer: Pointer, count: int) -> Floats:
    row = np.empty(count, np.float32)
    ffi.memmove(row.data, pointer, 4 * count)
    return row


def floats(name: str, value: ArrayLike, wanted: str) -> Floats:
    """A caller's numbers, as a new array that the engine can read."""
    try:
        with np.errstate(over="ignore"):
            return np.array(value).astype(np.float32, "C", "same_kind")
    except (TypeError, ValueError, OverflowError):
        raise checks.invalid(name, wanted, value) from None


def function(plugin: Pointer, name: str, signature: str) -> Pointer:
    """One that only a plugin has, and so is not in `lib`."""
    return ffi.cast(signature, lib.ggml_backend_reg_get_proc_address(plugin, name.encode()))


def version() -> str:
    return STAMP.partition(" (")[0]


@contextmanager
def explained() -> Iterator[None]:
    """Forget earlier errors, so that `reason` speaks only of calls made inside."""
    _log.take_errors()
    yield


def reason() -> str:
    """Why the last call in this thread failed, in the engine's words."""
    lib.llama_time_us()  # any cffi call delivers what was logged under the C++ module
    errors = (line.partition(": ")[2] or line for line in _log.take_errors())
    return "; ".join(dict.fromkeys(errors)) or "the engine gave no reason"
