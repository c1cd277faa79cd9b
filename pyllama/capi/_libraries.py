"""Opens the engine's libraries, and makes sure that they are the ones the module was built for."""

import ctypes
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_MODULE = "pyllama.capi._cffi"
_LIBRARIES = ("ggml-base", "ggml", "llama", "mtmd")  # each needs the ones before it
_FILE_NAME = {"win32": "pyllama-{}.dll", "darwin": "libpyllama-{}.dylib"}.get(
    sys.platform, "libpyllama-{}.so"
)


def load() -> Path:
    """Load the libraries, the generated module and the CPU plugin. Returns their folder."""
    spec = importlib.util.find_spec(_MODULE)
    if spec is None or spec.origin is None:
        raise ImportError(
            f"{Path(__file__).parents[1]} is pyllama's source, which has not been built. "
            "If pyllama is installed, run Python from another folder. "
            "Otherwise run `python build.py native`, and use the Python in .venv."
        )
    folder = Path(spec.origin).parent
    expected = (folder / "stamp.txt").read_text(encoding="utf-8")
    # On loading, ggml takes over the whole process's std::terminate unless this is set.
    with _variable("GGML_NO_BACKTRACE", "1"):
        for name in _LIBRARIES:
            path = folder / "lib" / _FILE_NAME.format(name)
            _require(spec.origin, expected, path, _stamp_of(path, name))
    module = importlib.import_module(_MODULE)
    _require(spec.origin, module.ffi.string(module.lib._PYLLAMA_STAMP).decode(), path, expected)  # noqa: SLF001
    _start(module.lib, folder / "lib")
    return folder


def _start(lib: Any, folder: Path) -> None:
    with _variable("GGML_BACKEND_PATH", None):  # it names a plugin of some other build
        lib.ggml_backend_load_all_from_path(os.fsencode(folder))
    # With no plugin registered, llama_backend_init would search the current folder for one.
    if not lib.ggml_backend_dev_by_type(lib.GGML_BACKEND_DEVICE_TYPE_CPU):
        raise ImportError(
            f"{folder} has no CPU plugin that loads on this processor. Reinstall pyllama, "
            "and do not copy a build from source to another machine."
        )
    lib.llama_backend_init()


def _stamp_of(path: Path, name: str) -> str:
    try:
        stamp = ctypes.CDLL(str(path))[f"pyllama_stamp_{name.replace('-', '_')}"]
    except OSError as error:
        return f"not loadable ({error})"
    except AttributeError:
        return "not one of pyllama's builds"
    stamp.restype = ctypes.c_char_p
    return str(stamp().decode())


def _require(module: str, expected: str, library: Path, found: str) -> None:
    if found != expected:
        raise ImportError(
            f"The module {module} was generated for {expected}, "
            f"but the library {library} is {found}. Reinstall pyllama."
        )


@contextmanager
def _variable(name: str, value: str | None) -> Iterator[None]:
    def put(text: str | None) -> None:
        if text is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = text

    before = os.environ.get(name)
    put(value)
    try:
        yield
    finally:
        put(before)
