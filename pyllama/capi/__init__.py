"""llama.h, gguf.h, mtmd.h, mtmd-helper.h and ggml-backend.h, under their C names.

Every call releases the GIL, and a C++ exception is raised as `pyllama.EngineError`. Nothing else is
checked: an argument that would abort a C program aborts this one.
"""

from pathlib import Path

from pyllama.capi import _libraries, _log  # noqa: F401  the compiled module calls _log

_FOLDER = _libraries.load()

from pyllama.capi._cffi import ffi, lib  # noqa: E402

__all__ = ["INCLUDE_DIR", "LIBRARY_DIR", "ffi", "lib"]

INCLUDE_DIR: Path = _FOLDER / "include"
"""The headers that `lib` was generated from."""
LIBRARY_DIR: Path = _FOLDER / "lib"
"""The engine's libraries and its CPU plugins."""
