"""The wheel runs on a new Windows, beside any other llama.cpp."""

import re

import pytest

from pyllama.capi import LIBRARY_DIR, ffi, lib

BINARIES = sorted([*LIBRARY_DIR.iterdir(), *LIBRARY_DIR.parent.glob("*.pyd")])
ON_EVERY_WINDOWS = re.compile(r"(kernel32|advapi32|ntdll|api-ms-win-crt-.*|python3\d+)\.dll")


def read(path, directory):
    import pefile  # which is installed only for Windows

    with pefile.PE(path, fast_load=True) as binary:
        binary.parse_data_directories(
            [pefile.DIRECTORY_ENTRY[f"IMAGE_DIRECTORY_ENTRY_{directory}"]]
        )
        return getattr(binary, f"DIRECTORY_ENTRY_{directory}")


@pytest.mark.parametrize("binary", BINARIES, ids=lambda path: path.name)
def test_it_needs_no_runtime_but_the_systems(binary):
    needs = {entry.dll.decode().lower() for entry in read(binary, "IMPORT")}
    ours = {path.name for path in LIBRARY_DIR.glob("pyllama-*.dll")}

    assert {name for name in needs - ours if not ON_EVERY_WINDOWS.fullmatch(name)} == set()


def test_every_bound_function_is_exported():
    libraries = [read(path, "EXPORT") for path in LIBRARY_DIR.glob("pyllama-*.dll")]
    exports = {symbol.name.decode() for library in libraries for symbol in library.symbols}
    functions = {name for name in dir(lib) if type(getattr(lib, name)) is type(ffi.new)}

    assert "llama_decode" in functions
    assert {f"pyllama_{name}" for name in functions} - exports == set()
