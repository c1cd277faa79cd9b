"""A CMake source and build folder in the cache, shared by every checkout and environment.

ninja keeps an object for as long as its command and its inputs' timestamps stay the same. So all that
the compiler reads is mirrored to fixed paths here, and a file is touched only when its bytes change.
"""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pybind11
from filelock import FileLock

from bindings import ROOT, cache_folder, compiler, emit_cffi, headers, symbols, vendor
from bindings.pin import Pin

_PROJECT = ROOT / "bindings"
_PROJECT_FOLDERS = ("capi", "child", "cmake", "engine", "kernels", "native", "plugin")


@dataclass(frozen=True)
class Workspace:
    folder: Path
    engine: Path
    stamp: str

    @property
    def source(self) -> Path:
        return self.folder / "source"


@contextmanager
def prepared(defines: Mapping[str, str]) -> Iterator[Workspace]:
    """Hold the workspace for these CMake definitions."""
    compiler.require_toolchain()  # before the download, so that what is missing is reported at once
    pin = Pin.read()
    tree = vendor.ensure(pin)
    workspace = Workspace(cache_folder() / "build" / key(pin, defines), tree, pin.stamp)
    workspace.folder.mkdir(parents=True, exist_ok=True)
    with FileLock(workspace.folder / "lock"):
        _mirror(_sources(pin, tree), workspace.source)
        yield workspace


def key(pin: Pin, defines: Mapping[str, str]) -> str:
    # Our own definitions only choose plugins, so a wheel shares every other object with `native`.
    shared = sorted(item for item in defines.items() if not item[0].startswith("PYLLAMA_"))
    native = "CMAKE_SYSTEM_NAME" not in defines  # which is how CMake is told to cross-compile
    identity = f"{pin.digest}\n{shared}\n{compiler.identity(native=native)}"
    return f"{pin.commit[:7]}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"


def _sources(pin: Pin, tree: Path) -> dict[str, bytes]:
    settings = {
        "ENGINE_SOURCE": tree.as_posix(),
        "ENGINE_COMMIT": pin.commit[:7],
        "ENGINE_STAMP": pin.stamp,
        "NATIVE_FLAG": compiler.native_flag(),
        "ZIG": compiler.c_compiler()[0] if compiler.zig_target() else "",
        "ZIG_TARGET": compiler.zig_target(),
    }
    generated = {
        "pin.cmake": "".join(f"set({name} [[{value}]])\n" for name, value in settings.items()),
        "renamed.h": symbols.renaming_header(tree),
        "cffi.cpp": emit_cffi.source(headers.parse(tree)),
    }
    sources = {f"generated/{name}": text.encode() for name, text in generated.items()}
    sources["CMakeLists.txt"] = (_PROJECT / "CMakeLists.txt").read_bytes()
    for folder in _PROJECT_FOLDERS:
        sources |= _read_folder(_PROJECT / folder, folder)
    return sources | _read_folder(Path(pybind11.get_include()), "pybind11")


def _read_folder(folder: Path, prefix: str) -> dict[str, bytes]:
    files = filter(Path.is_file, folder.rglob("*"))
    return {f"{prefix}/{file.relative_to(folder).as_posix()}": file.read_bytes() for file in files}


def _mirror(files: Mapping[str, bytes], folder: Path) -> None:
    for path in filter(Path.is_file, list(folder.rglob("*"))):
        if path.relative_to(folder).as_posix() not in files:
            path.unlink()
    for name, content in files.items():
        path = folder / name
        if not path.exists() or path.read_bytes() != content:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
