"""A damaged or unbuilt copy of the package fails at import, and says what is wrong."""

import os
import shutil
import sys
from pathlib import Path

import pytest

import pyllama
from pyllama.capi import LIBRARY_DIR, ffi, lib

from .toolchain import LIBRARIES, SHARED, build, elf_only, run_python

STAMP = ffi.string(lib._PYLLAMA_STAMP).decode()
SCRIPT = """
    try:
        import pyllama.capi
        print(pyllama.capi.LIBRARY_DIR)
    except ImportError as error:
        print("ImportError:", error)
"""


def import_from(package):
    # -S keeps an editable install's import hook from leading back to the real package.
    path = os.pathsep.join([str(package.parent), *filter(None, sys.path)])
    env = os.environ | {"PYTHONPATH": path}
    return run_python(SCRIPT, folder=package.parent, options=["-S"], env=env).strip()


def one(folder, pattern):
    [path] = [path for path in folder.glob(pattern) if path.suffix != ".pyi"]
    return path


@pytest.fixture
def source(tmp_path):
    built = shutil.ignore_patterns("*.so", "*.pyd", "stamp.txt", "lib", "include", "licenses")
    return shutil.copytree(Path(pyllama.__file__).parent, tmp_path / "pyllama", ignore=built)


@pytest.fixture
def package(source):
    shutil.copytree(LIBRARY_DIR.parent, source / "capi", dirs_exist_ok=True)
    yield source
    shutil.rmtree(source)  # pytest would keep every copy of the libraries


def test_an_intact_copy_uses_its_own_libraries(package):
    assert import_from(package) == str(package / "capi" / "lib")


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_library_from_another_engine(name, package):
    library = one(package, f"capi/lib/*pyllama-{name}.*")
    function = f"pyllama_stamp_{name.replace('-', '_')}"
    build(library, f'const char *{function}(void) {{ return "llama.cpp 0.0.1"; }}', *SHARED)

    message = import_from(package)

    assert message.startswith("ImportError:")
    assert f"{one(package, 'capi/_cffi.*')} was generated for {STAMP}" in message
    assert f"{library} is llama.cpp 0.0.1" in message


@pytest.mark.parametrize(
    ("damage", "verdict"),
    [
        (lambda path: build(path, "void llama_free(void) {}", *SHARED), "not one of pyllama's"),
        (lambda path: path.write_text("not a library"), "not loadable"),
        (Path.unlink, "not loadable"),
    ],
    ids=["stock", "garbage", "missing"],
)
def test_a_library_that_is_not_ours(damage, verdict, package):
    library = one(package, "capi/lib/*pyllama-llama.*")
    damage(library)

    message = import_from(package)

    assert message.startswith("ImportError:")
    assert f"{one(package, 'capi/_cffi.*')} was generated for {STAMP}" in message
    assert f"{library} is {verdict}" in message


@elf_only  # elsewhere the edit would break a signature
def test_a_module_from_another_engine(package):
    module, other = one(package, "capi/_cffi.*"), STAMP.upper()
    module.write_bytes(module.read_bytes().replace(STAMP.encode(), other.encode()))

    message = import_from(package)

    assert message.startswith(f"ImportError: The module {module} was generated for {other}")
    assert str(package / "capi" / "lib") in message
    assert STAMP in message


def test_source_that_was_never_built(source):
    message = import_from(source)

    assert message.startswith(f"ImportError: {source} is pyllama's source")
    assert "another folder" in message
    assert "python build.py native" in message
