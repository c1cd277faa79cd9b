"""What the build backend hands to scikit-build-core, and what it keeps in its workspace."""

import os
import platform
from contextlib import contextmanager

import pytest

from bindings import backend, plugins, workspace


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Compiles nothing, and returns the workspace's definitions and scikit-build-core's settings."""
    seen = []

    @contextmanager
    def prepared(defines):
        seen.append(defines)
        yield workspace.Workspace(tmp_path, tmp_path / "engine", "stamp")

    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setattr(workspace, "prepared", prepared)
    monkeypatch.setattr(plugins, "build", lambda name, place: place.folder / name)
    monkeypatch.setattr(
        backend.scikit_build, "build_wheel", lambda _, given, __: seen.append(given)
    )

    def build(settings):
        backend.build_wheel(str(tmp_path), settings)
        return seen[-2:]

    return build


def test_the_default_is_this_processor_and_no_plugin(build):
    defines, settings = build(None)

    assert defines == {}
    assert settings["cmake.define.PYLLAMA_CPU"] == "native"
    assert settings["cmake.define.PYLLAMA_PLUGINS"] == ""


def test_only_what_changes_objects_chooses_the_workspace(build):
    given = {"cmake.define.GGML_X": "ON", "cmake.build-type": "Debug", "build.verbose": "true"}

    defines, settings = build(given | {"backends": "rpc"})

    assert defines == {"GGML_X": "ON", "cmake.build-type": "Debug"}
    assert given.items() <= settings.items()


@pytest.mark.parametrize("spelled", ["rpc,cuda", "CUDA rpc", ["cuda", "rpc"]])
def test_backends_become_plugin_files(build, spelled, tmp_path):
    _, settings = build({"backends": spelled})

    folder = tmp_path.as_posix()
    assert settings["cmake.define.PYLLAMA_PLUGINS"] == f"{folder}/cuda;{folder}/rpc"
    assert "backends" not in settings  # scikit-build-core refuses what it does not know


def test_an_unknown_backend_gets_one_short_message(build):
    with pytest.raises(SystemExit, match=r"^error: There is no backend 'rocm'\. There are: cuda"):
        build({"backends": "rocm"})


def test_an_isolated_build_gets_the_backends_toolchain(monkeypatch):
    monkeypatch.setattr(backend.scikit_build, "get_requires_for_build_wheel", lambda settings: [])

    needs = backend.get_requires_for_build_wheel({"backends": "cuda"})

    assert any(need.startswith("cuda-toolkit") for need in needs)
    assert backend.get_requires_for_build_wheel({"backends": "none"}) == []


def test_the_mirror_touches_only_what_changed(tmp_path):
    workspace._mirror({"same": b"1", "in/changed": b"1", "gone": b"1"}, tmp_path)
    for name in ("same", "in/changed"):
        os.utime(tmp_path / name, (0, 0))

    workspace._mirror({"same": b"1", "in/changed": b"2"}, tmp_path)

    assert (tmp_path / "same").stat().st_mtime == 0
    assert (tmp_path / "in/changed").read_bytes() == b"2"
    assert not (tmp_path / "gone").exists()
