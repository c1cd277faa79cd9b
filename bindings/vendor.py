"""Gets the pinned source tree, and lets no other through.

One verified copy lives in the cache, where its paths and timestamps outlast every checkout, so that
compiled objects stay valid. The checkout gets a second copy for tests, readers and the sdist.
"""

import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from filelock import FileLock

from bindings import BuildError, cache_folder
from bindings.origins import git, sdist
from bindings.pin import PIN_FILE, Pin

UPSTREAM = PIN_FILE.parent / "upstream"
_MARKER = ".digest"


def cached_tree(pin: Pin) -> Path:
    return cache_folder() / "source" / pin.digest[:16]


def ensure(pin: Pin, origin: str | None = None, source: Path | None = None) -> Path:
    """Fill the cache and the checkout's upstream/, and return the cached tree."""
    cached = cached_tree(pin)
    cached.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(cached.with_suffix(".lock")), tempfile.TemporaryDirectory() as scratch:
        # An unpacked sdist, or a checkout whose cache was cleared, needs no network.
        in_checkout = _was_copied(pin, UPSTREAM)
        if in_checkout:
            pin.verify(UPSTREAM, "It was edited: delete it, and it will be fetched again.")
        if source is None and (origin or not (in_checkout or cached.exists())):
            source = _fetch(pin, origin or pin.default_origin, Path(scratch))
        if source is not None:
            pin.verify(source, "To take another commit, see docs/moving-the-pin.md.")
        if not cached.exists():
            _copy(pin, source or UPSTREAM, cached)
        pin.verify(cached, "The cache is damaged: delete that folder.")
        if not in_checkout:
            _copy(pin, cached, UPSTREAM)
    return cached


def _was_copied(pin: Pin, tree: Path) -> bool:
    marker = tree / _MARKER
    return marker.is_file() and marker.read_text() == pin.digest


def _copy(pin: Pin, source: Path, target: Path) -> None:
    partial = target.with_name(target.name + ".partial")
    shutil.rmtree(partial, ignore_errors=True)
    for name in pin.files(source):
        (partial / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, partial / name)
    (partial / _MARKER).write_text(pin.digest)
    shutil.rmtree(target, ignore_errors=True)
    partial.rename(target)


def _fetch(pin: Pin, origin: str, scratch: Path) -> Path:
    print(f"Fetching llama.cpp {pin.commit[:7]} ({origin})", file=sys.stderr, flush=True)
    try:
        if origin not in pin.origins:
            raise BuildError("pin.toml names none.")
        return {"git": _from_git, "sdist": _from_sdist}[origin](pin, scratch)
    except (BuildError, tarfile.TarError, OSError) as error:
        raise BuildError(
            f"Could not fetch llama.cpp from its {origin} origin: {error} "
            "`python build.py vendor --help` lists the other origins."
        ) from error


def _from_git(pin: Pin, scratch: Path) -> Path:
    git.check_out(pin.origins["git"]["url"], pin.commit, pin.paths, scratch)
    return scratch


def _from_sdist(pin: Pin, scratch: Path) -> Path:
    from bindings.origins import index  # slow to import, and most builds fetch nothing

    origin = pin.origins["sdist"]
    download, tree = scratch / "sdist.tar.gz", scratch / "tree"
    index.download(origin["requirement"], origin["sha256"], download)
    with tarfile.open(download) as tar:
        sdist.Archive(tar).unpack(origin["folder"], pin, tree)
    return tree
