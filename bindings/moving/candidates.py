"""Fetches an engine that is not pinned yet, with what it tells of itself."""

import re
import tarfile
from dataclasses import dataclass
from pathlib import Path

from bindings import BuildError, environment
from bindings.origins import git, sdist
from bindings.pin import Pin


@dataclass(frozen=True)
class Candidate:
    tree: Path
    commit: str | None
    sdist_origin: dict[str, str] | None = None


def fetch(pin: Pin, engine: str | None, revision: str | None, scratch: Path) -> Candidate:
    tree = scratch / "tree"
    if engine is None:
        url = pin.origins["git"]["url"]
        return Candidate(tree, git.check_out(url, revision or "HEAD", pin.paths, tree))
    folder = Path(engine).resolve()
    if (folder / ".git").exists():
        # Its working files may be edited or have other line ends, and no origin would match those.
        return Candidate(tree, git.check_out(str(folder), "HEAD", pin.paths, tree))
    if folder.is_dir():
        return Candidate(folder, None)
    if not re.fullmatch(r"\w[\w.-]*==\d[\w.!+]*", engine):
        raise BuildError(f"{engine} is neither a folder nor a release, given as NAME==VERSION.")
    return _from_release(pin, engine, scratch)


def _from_release(pin: Pin, requirement: str, scratch: Path) -> Candidate:
    from bindings.origins import index  # slow to import

    download, tree = scratch / "sdist.tar.gz", scratch / "tree"
    environment.announce(f"Fetching {requirement}")
    sha256 = index.download(requirement, None, download)
    with tarfile.open(download) as tar:
        archive = sdist.Archive(tar)
        inside = archive.engine_folder()
        archive.unpack(inside, pin, tree)
        origin = {"requirement": requirement, "sha256": sha256, "folder": inside}
        return Candidate(tree, archive.commit(inside), origin)
