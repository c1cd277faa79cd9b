"""The wheel has what macOS needs to load it, beside any other llama.cpp."""

import json
import os
import re
import runpy
import stat
import sys
import zipfile
from functools import cache
from pathlib import Path
from unittest import mock

import mach_o
import pytest
from packaging.utils import parse_wheel_filename

ROOT = Path(__file__).parents[2]
WHEEL = Path(os.environ["MACOS_WHEEL"])
UNPACKED = Path(os.environ["MACOS_UNPACKED"])
PYTHON = Path(os.environ["MACOS_PYTHON"])
SDK = Path(os.environ["SDKROOT"])
MAJOR, MINOR = map(int, os.environ["MACOSX_DEPLOYMENT_TARGET"].split("."))
VERSION = f"{sys.version_info.major}{sys.version_info.minor}"

CAPI = UNPACKED / "pyllama" / "capi"
with mock.patch("sys.platform", "darwin"):
    LOADER = runpy.run_path(str(CAPI / "_libraries.py"))
ENGINE = {name: CAPI / "lib" / LOADER["_FILE_NAME"].format(name) for name in LOADER["_LIBRARIES"]}
MODULES = [CAPI / f"{name}.cpython-{VERSION}-darwin.so" for name in ("_cffi", "_native")]
# The engine looks for `.so` on macOS too.
CPU_PLUGINS = [CAPI / "lib" / f"libggml-cpu-apple_{chip}.so" for chip in ("m1", "m2_m3", "m4")]
RPC_PLUGIN = CAPI / "lib" / "ggml-rpc.plugin"
CHILD = CAPI / "lib" / "pyllama-child"
BINARIES = [*ENGINE.values(), *MODULES, *CPU_PLUGINS, RPC_PLUGIN, CHILD]
ON_EVERY_MAC = {
    "/usr/lib/libSystem.B.dylib": "libSystem.tbd",
    "/usr/lib/libc++.1.dylib": "libc++.tbd",
}
ENGINE_NAME = re.compile(r"(?<![a-z])(llama|ggml|gguf|mtmd|clip|common|(de)?quantize|iq\dxs)_")
OPERATOR_NEW = "__Znwm"

every_binary = pytest.mark.parametrize("binary", BINARIES, ids=lambda path: path.name)


def resolved(binary, need):
    """The file of the wheel that the loader would open, if there is one."""
    for rpath in mach_o.linkage(binary).rpaths:
        path = Path(need.replace("@rpath", rpath).replace("@loader_path", str(binary.parent)))
        if path in BINARIES:
            return path
    return None


@cache
def offered(binary, place):
    if place in ON_EVERY_MAC:
        return set(re.findall(r"[\w$]+", (SDK / "usr" / "lib" / ON_EVERY_MAC[place]).read_text()))
    if place == mach_o.ANYWHERE and binary in MODULES:
        return {name for name in mach_o.linkage(PYTHON).exports if re.match("__?Py", name)}
    if place == mach_o.FIRST_LOADED:  # only the C++ runtime's may come from whoever has it
        return offered(binary, "/usr/lib/libc++.1.dylib")
    library = resolved(binary, place)
    return mach_o.linkage(library).exports if library else set()


def test_the_tag():
    *_, tags = parse_wheel_filename(WHEEL.name)

    # From macOS 11, pip takes no tag with a minor version.
    assert set(map(str, tags)) == {f"cp{VERSION}-cp{VERSION}-macosx_{MAJOR}_0_arm64"}


def test_the_binaries_have_the_names_that_are_looked_for():
    assert set(filter(mach_o.is_mach_o, UNPACKED.rglob("*"))) == set(BINARIES)
    assert {*(CAPI / "lib").iterdir(), *CAPI.glob("*.so")} == set(BINARIES)


def test_the_kit_has_what_a_plugins_link_reads():
    project = CAPI / "kit" / "cmake"
    names = re.findall(r"/cmake/([\w.]+)", (project / "isolation.cmake").read_text())

    assert names
    assert [name for name in names if not (project / name).exists()] == []


def test_the_child_may_be_run():
    with zipfile.ZipFile(WHEEL) as wheel:
        mode = wheel.getinfo(CHILD.relative_to(UNPACKED).as_posix()).external_attr >> 16

    assert mode & stat.S_IXUSR


@every_binary
def test_its_kind_processor_and_system(binary):
    header, build = mach_o.parse(binary).header, mach_o.parse(binary).build_version
    kind = "EXECUTE" if binary == CHILD else "DYLIB" if binary in ENGINE.values() else "BUNDLE"

    assert (header.file_type.name, header.cpu_type.name) == (kind, "ARM64")
    assert (build.platform.name, build.minos) == ("MACOS", [MAJOR, MINOR, 0])


@every_binary
def test_it_is_signed(binary):
    assert mach_o.is_signed(binary)


def test_a_signature_fails_once_a_byte_changes(tmp_path):
    content = bytearray(CHILD.read_bytes())
    content[mach_o.parse(CHILD).get_section("__text").offset] ^= 1
    (tmp_path / "edited").write_bytes(content)

    assert not mach_o.is_signed(tmp_path / "edited")


@every_binary
def test_it_names_no_folder_but_the_wheels(binary):
    linkage = mach_o.linkage(binary)

    assert linkage.rpaths == ["@loader_path/lib" if binary in MODULES else "@loader_path"]
    assert linkage.install_name == (f"@rpath/{binary.name}" if binary in ENGINE.values() else None)


@every_binary
def test_it_needs_only_the_system_and_the_engine(binary):
    needs = set(mach_o.linkage(binary).needs) - ON_EVERY_MAC.keys()

    assert {need for need in needs if resolved(binary, need) not in ENGINE.values()} == set()


@every_binary
def test_each_import_is_where_it_is_looked_for(binary):
    imports = mach_o.linkage(binary).imports

    assert imports
    assert {(name, place) for name, place in imports if name not in offered(binary, place)} == set()


@every_binary
def test_only_entry_points_are_exported_without_the_prefix(binary):
    exports = {name for name in mach_o.linkage(binary).exports if "pyllama_" not in name}

    if binary in CPU_PLUGINS:
        assert exports == {"_ggml_backend_init", "_ggml_backend_score"}
    elif binary == RPC_PLUGIN:
        assert exports == {"_ggml_backend_init"}
    elif binary in MODULES:
        assert exports == {f"_PyInit_{binary.name.partition('.')[0]}"}
    else:
        assert exports == set()


@every_binary
def test_no_engine_function_is_imported_by_its_stock_name(binary):
    names = {name for name, _ in mach_o.linkage(binary).imports if "pyllama_" not in name}

    assert set(filter(ENGINE_NAME.search, names)) == set()


def test_every_bound_function_is_exported():
    manifest = json.loads((ROOT / "bindings" / "abi.json").read_text())
    functions = {key.split()[1] for key in manifest if key.startswith("function ")}
    exports = set().union(*(mach_o.linkage(library).exports for library in ENGINE.values()))

    assert "llama_decode" in functions
    assert {f"_pyllama_{name}" for name in functions} - exports == set()


@pytest.mark.parametrize("name", ENGINE)
def test_a_library_has_the_stamp_that_the_import_asks_for(name):
    assert f"_pyllama_stamp_{name.replace('-', '_')}" in mach_o.linkage(ENGINE[name]).exports
    assert (CAPI / "stamp.txt").read_bytes() in ENGINE[name].read_bytes()


def test_llama_alone_allocates_through_the_watchdog():
    importers = {
        library
        for library, path in ENGINE.items()
        if any(name == OPERATOR_NEW for name, _ in mach_o.linkage(path).imports)
    }

    assert importers == ENGINE.keys() - {"llama"}
