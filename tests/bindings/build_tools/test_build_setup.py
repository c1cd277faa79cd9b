"""What a build needs before it compiles: a compiler, its tools and a workspace of its own."""

import dataclasses
import shlex
import sysconfig
from pathlib import Path

import pytest

from bindings import ROOT, BuildError, compiler, symbols, workspace
from bindings.pin import Pin, tomllib


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"PATH": "", "CXX": ""}, "error: No C++ compiler found: "),
        ({"CXX": "absent-c++ -O2"}, "error: No C++ compiler: CXX names absent-c++, "),
    ],
)
def test_a_missing_compiler_gets_one_short_message(variables, message, build_py, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    result = build_py("native")

    [line] = (result.stdout + result.stderr).splitlines()
    assert result.returncode == 1
    assert line.startswith(message)
    assert len(line) < 120
    assert not (build_py.checkout / ".venv").exists()


def test_a_python_without_headers_is_told_the_package(monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_path", lambda name: tmp_path)
    compiler.require_toolchain()
    monkeypatch.setitem(sysconfig.get_config_vars(), "INCLUDEPY", str(tmp_path))

    with pytest.raises(BuildError, match=r"no headers: install python3\.\d+-dev "):
        compiler.require_toolchain()


def test_the_build_group_equals_the_build_requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))

    assert project["dependency-groups"]["build"] == project["build-system"]["requires"]


def test_the_workspace_key_follows_the_pin_and_the_definitions():
    pin = Pin.read()
    keys = {
        workspace.key(pin, {}),
        workspace.key(dataclasses.replace(pin, digest="0" * 64), {}),
        workspace.key(dataclasses.replace(pin, commit="0" * 40), {}),
        workspace.key(pin, {"CMAKE_SYSTEM_NAME": "Linux"}),
        workspace.key(pin, {"GGML_VULKAN": "ON"}),
        workspace.key(pin, {"GGML_VULKAN": "OFF"}),
    }
    assert len(keys) == 6


def test_a_wheel_shares_the_native_workspace():
    pin = Pin.read()

    assert workspace.key(pin, {"PYLLAMA_CPU": "all"}) == workspace.key(pin, {})


def test_a_cross_compiler_is_not_asked_about_this_processor(monkeypatch):
    monkeypatch.setattr(compiler, "native_flag", lambda: "-march=unknown-to-the-compiler")

    assert workspace.key(Pin.read(), {"CMAKE_SYSTEM_NAME": "Linux"})
    with pytest.raises(BuildError, match="unknown-to-the-compiler"):
        workspace.key(Pin.read(), {})


def test_a_compiler_may_have_a_space_in_its_path(tmp_path, monkeypatch):
    program = tmp_path / "Program Files" / "clang.exe"
    program.parent.mkdir()
    program.touch(0o755)
    monkeypatch.setenv("CC", str(program))

    assert compiler.c_compiler() == [str(program)]


def test_windows_builds_with_the_clang_of_a_build_requirement(tmp_path, monkeypatch):
    def installed_in(environment, version):
        (package := tmp_path / environment / "ziglang").mkdir(parents=True)
        (package / "__init__.py").touch()
        (record := package.with_name(f"ziglang-{version}.dist-info")).mkdir()
        (record / "METADATA").write_text(f"Name: ziglang\nVersion: {version}\n")
        monkeypatch.syspath_prepend(package.parent)
        return package / "zig"

    def command_with(zig):
        zig.write_text(zig.parent.parent.name)
        zig.chmod(0o755)
        program, *rest = compiler.cxx_compiler()
        assert rest == ["c++", "-target", "x86_64-windows-gnu"]
        return Path(program)

    monkeypatch.setattr(sysconfig, "get_platform", lambda: "win-amd64")
    monkeypatch.setenv("PYLLAMA_CACHE", str(tmp_path / "My Cache"))
    zig = installed_in("first build", "0.17.1")
    with pytest.raises(BuildError, match="pip install ziglang"):
        compiler.cxx_compiler()

    kept = command_with(zig)
    assert command_with(installed_in("second build", "0.17.1")) == kept
    assert command_with(installed_in("third build", "0.17.2")).read_text() == "third build"
    assert kept.read_text() == "first build"


def test_a_deprecated_function_is_renamed_in_either_spelling(tmp_path):
    (tmp_path / "include").mkdir()
    (tmp_path / "include" / "llama.h").write_text(
        'DEPRECATED(LLAMA_API int one(void), "no");\nLLAMA_API DEPRECATED(int two(void), "no");'
    )

    assert symbols.renaming_header(tmp_path).split()[1::3] == ["one", "two"]


def test_the_workspace_key_ignores_the_order_of_definitions():
    pin = Pin.read()

    assert workspace.key(pin, {"A": "1", "B": "2"}) == workspace.key(pin, {"B": "2", "A": "1"})


@pytest.mark.parametrize("variable", ["CFLAGS", "CXXFLAGS", "LDFLAGS", "CMAKE_ARGS"])
def test_the_workspace_key_follows_flags(variable, monkeypatch):
    before = workspace.key(Pin.read(), {})
    monkeypatch.setenv(variable, "-DANOTHER")

    assert workspace.key(Pin.read(), {}) != before


@pytest.mark.parametrize(
    ("variable", "find"), [("CC", compiler.c_compiler), ("CXX", compiler.cxx_compiler)]
)
def test_the_workspace_key_follows_an_upgraded_compiler(variable, find, tmp_path, monkeypatch):
    real, wrapper = shlex.join(find()), tmp_path / "compiler"
    wrapper.touch(0o755)
    monkeypatch.setenv(variable, str(wrapper))

    def key_at(version):
        script = f'[ "$1" = --version ] && exec echo {version}\nexec {real} "$@"\n'
        wrapper.write_text(f"#!/bin/sh\n{script}")
        return workspace.key(Pin.read(), {})

    assert key_at(1) == key_at(1) != key_at(2)
