"""Backend plugins that are built with the package, by the code behind `pyllama backend install`."""

import importlib
import platform
import sys
import types
from collections.abc import Sequence
from pathlib import Path

from bindings import ROOT, BuildError, environment
from bindings.pin import read_toml
from bindings.workspace import Workspace

_NAMES = ("cuda", "vulkan", "metal", "rpc")


def chosen(setting: str | Sequence[str] | None) -> list[str]:
    if setting is None:
        return ["metal"] if (platform.system(), platform.machine()) == ("Darwin", "arm64") else []
    spelled = setting if isinstance(setting, str) else " ".join(setting)
    names = set(spelled.lower().replace(",", " ").split()) - {"none"}
    if unknown := names.difference(_NAMES):
        raise BuildError(f"There is no backend {min(unknown)!r}. There are: {', '.join(_NAMES)}.")
    return sorted(names)


def toolchains(names: Sequence[str]) -> list[str]:
    """What the backends' extras bring."""
    extras = read_toml(ROOT / "pyproject.toml")["project"]["optional-dependencies"]
    return [requirement for name in names for requirement in extras[name]]


def build(name: str, workspace: Workspace) -> Path:
    # The packages' own __init__ files need the built engine, so empty ones stand in.
    for package in ("pyllama", "pyllama.backends"):
        sys.modules[package] = stand_in = types.ModuleType(package)
        stand_in.__path__ = [str(ROOT.joinpath(*package.split(".")))]
    compiling = importlib.import_module("pyllama.backends.compiling")

    work = workspace.folder / f"plugin-{name}"
    environment.announce(f"Compiling the {name} backend; its log is {work / 'log.txt'}")
    sources = compiling.Sources(workspace.source, workspace.engine / "ggml", workspace.stamp)
    try:
        return Path(compiling.compile_plugin(name, sources, work, lambda fraction: None))
    except compiling.BackendError as error:
        raise BuildError(str(error)) from error
