"""The build backend: scikit-build-core, run on a fetched engine in a cached workspace."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from scikit_build_core import build as scikit_build

from bindings import BuildError, compiler, plugins, vendor, workspace
from bindings.pin import Pin

Settings = dict[str, list[str] | str]
_DEFINE = "cmake.define."


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    with _short_errors():
        toolchains = plugins.toolchains(_backends(config_settings))
    return scikit_build.get_requires_for_build_wheel(_theirs(config_settings)) + toolchains


get_requires_for_build_editable = get_requires_for_build_wheel


def get_requires_for_build_sdist(config_settings: Settings | None = None) -> list[str]:
    return scikit_build.get_requires_for_build_sdist(_theirs(config_settings))


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: Settings | None = None
) -> str:
    return scikit_build.prepare_metadata_for_build_wheel(
        metadata_directory, _theirs(config_settings)
    )


prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel


def build_wheel(
    wheel_directory: str,
    config_settings: Settings | None = None,
    metadata_directory: str | None = None,
) -> str:
    with _short_errors(), _in_workspace(config_settings or {}) as settings:
        return scikit_build.build_wheel(wheel_directory, settings, metadata_directory)


def build_editable(
    wheel_directory: str,
    config_settings: Settings | None = None,
    metadata_directory: str | None = None,
) -> str:
    with _short_errors(), _in_workspace(config_settings or {}) as settings:
        return scikit_build.build_editable(wheel_directory, settings, metadata_directory)


def build_sdist(sdist_directory: str, config_settings: Settings | None = None) -> str:
    with _short_errors():
        vendor.ensure(Pin.read())
        return scikit_build.build_sdist(sdist_directory, _theirs(config_settings))


@contextmanager
def _in_workspace(settings: Settings) -> Iterator[Settings]:
    # CMake must use the compilers that the workspace is keyed by, not Python's own.
    if not compiler.zig_target():  # which cmake/zig.cmake names
        os.environ["CXX"] = " ".join(compiler.cxx_compiler())
        os.environ["CC"] = " ".join(compiler.c_compiler())
    os.environ.setdefault("CMAKE_GENERATOR", "Ninja")  # Visual Studio's would ignore those two
    # ninja's default of two more jobs than cores only costs memory.
    os.environ.setdefault("CMAKE_BUILD_PARALLEL_LEVEL", str(os.cpu_count() or 1))
    backends, settings = _backends(settings), _theirs(settings)
    defines = {
        name.removeprefix(_DEFINE): str(value)
        for name, value in settings.items()
        if name.startswith((_DEFINE, "cmake.args", "cmake.build-type"))
    }
    with workspace.prepared(defines) as place:
        built = [plugins.build(name, place).as_posix() for name in backends]
        yield {
            "cmake.source-dir": str(place.source),
            "build-dir": str(place.folder / "build"),
            f"{_DEFINE}PYLLAMA_CPU": "native",
            f"{_DEFINE}PYLLAMA_PLUGINS": ";".join(built),
            **settings,
        }


def _backends(settings: Settings | None) -> list[str]:
    """`-C backends=cuda,rpc` is the one setting of our own."""
    return plugins.chosen((settings or {}).get("backends"))


def _theirs(settings: Settings | None) -> Settings:
    return {name: value for name, value in (settings or {}).items() if name != "backends"}


@contextmanager
def _short_errors() -> Iterator[None]:
    try:
        yield
    except BuildError as error:
        raise SystemExit(f"error: {error}") from None
