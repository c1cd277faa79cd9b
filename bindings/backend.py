"""The build backend: scikit-build-core, run on a fetched engine in a cached workspace."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from scikit_build_core import build as scikit_build
from scikit_build_core.build import (
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

from bindings import BuildError, compiler, vendor, workspace
from bindings.pin import Pin

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

Settings = dict[str, list[str] | str]
_DEFINE = "cmake.define."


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
        return scikit_build.build_sdist(sdist_directory, config_settings)


@contextmanager
def _in_workspace(settings: Settings) -> Iterator[Settings]:
    # CMake must use the compilers that the workspace is keyed by, not Python's own.
    os.environ["CXX"] = " ".join(compiler.cxx_compiler())
    os.environ["CC"] = " ".join(compiler.c_compiler())
    # ninja's default of two more jobs than cores only costs memory.
    os.environ.setdefault("CMAKE_BUILD_PARALLEL_LEVEL", str(os.cpu_count() or 1))
    defines = {
        name.removeprefix(_DEFINE): str(value)
        for name, value in settings.items()
        if name.startswith((_DEFINE, "cmake.args", "cmake.build-type"))
    }
    with workspace.prepared(defines) as folders:
        yield {f"{_DEFINE}PYLLAMA_CPU": "native", **folders, **settings}


@contextmanager
def _short_errors() -> Iterator[None]:
    try:
        yield
    except BuildError as error:
        raise SystemExit(f"error: {error}") from None
