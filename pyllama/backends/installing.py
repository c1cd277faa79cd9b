"""Adds and removes a user's plugins."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from pyllama._base import checks
from pyllama._base.progress import Progress, Report, reporting
from pyllama.backends import compiling, store
from pyllama.backends.plugins import NAMES, Backend, Name, examine
from pyllama.errors import BackendError

logger = logging.getLogger("pyllama.backends")
logger.addHandler(logging.NullHandler())

_name = checks.Choice({name: name for name in NAMES})


def status() -> list[Backend]:
    """Every backend. Those that are installed are tried again, in a child process."""
    return [examine(name, afresh=True) for name in NAMES]


def install(name: Name, *, progress: Progress = False) -> Backend:
    """Compile a backend's plugin, unless a sound one is there. It may need a driver yet.

    An interrupted build installs nothing, and goes on where it stopped. A second build of the same
    backend waits for the first. A running program notices the plugin when it next loads a model.

    Args:
        name: `"cuda"`, `"vulkan"`, `"metal"` or `"rpc"`.
        progress: True for a bar, or a function of the fraction done.

    Raises:
        BackendError: It does not compile. A missing package, or a driver or card that is too old, is
            named before anything is compiled.
    """
    name = _name("backend", name)
    with reporting(progress, f"Compiling {name}") as report:
        if not _is_sound(name):
            if not store.KIT.is_dir():  # as in a frozen program
                raise BackendError(f"this copy of pyllama has no sources to compile {name} from")
            with _lock(name):
                if not _is_sound(name):  # or it was the process that this one waited for
                    _build(name, report)
    return examine(name, afresh=True)


def remove(name: Name) -> bool:
    """Remove a plugin, and tell whether there was one. A process that has loaded it keeps it.

    Raises:
        BackendError: It was built into the package.
    """
    name = _name("backend", name)
    if not store.installed(name) and store.bundled(name):
        raise BackendError(f"the {name} backend was built with pyllama: reinstall that without it")
    if not store.installed(name) and not os.path.exists(store.work_folder(name)):  # noqa: PTH110
        return False
    with _lock(name), _writing():
        shutil.rmtree(store.work_folder(name), ignore_errors=True)
        for path in (paths := store.installed(name)):
            path.unlink()
    return bool(paths)


def _is_sound(name: Name) -> bool:
    path = store.find(name)
    return path is not None and store.fault(path) is None


def _build(name: Name, report: Report) -> None:
    work = store.work_folder(name)
    with _writing():  # a copy, so that the objects outlast this environment's files
        compiling.copy_changes(store.KIT, kit := work / "kit")
    built = compiling.compile_plugin(
        name, compiling.Sources(kit, kit / "ggml", store.STAMP), work, report
    )
    with _writing():
        store.publish(name, built)


@contextmanager
def _lock(name: Name) -> Iterator[None]:
    from filelock import FileLock, Timeout  # slow to import

    with _writing():
        store.folder().mkdir(parents=True, exist_ok=True)
        lock = FileLock(store.folder() / f"{name}.lock")
        try:
            held = lock.acquire(timeout=0)
        except Timeout:
            logger.warning("Another process is building the %s backend: waiting for it", name)
            held = lock.acquire()
    with held:
        yield


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BackendError(
            f"cannot write to {store.folder()}: {error.strerror or error}. "
            "Set PYLLAMA_CACHE to a folder that you can write to."
        ) from error
