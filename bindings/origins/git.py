"""Takes one commit's files from a git repository."""

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from bindings import BuildError

# A git hook sets these, and they would have us write into the repository that runs it.
_OF_A_REPOSITORY = {
    *("GIT_DIR", "GIT_COMMON_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"),
    *("GIT_OBJECT_DIRECTORY", "GIT_ALTERNATE_OBJECT_DIRECTORIES", "GIT_SHALLOW_FILE"),
}


def check_out(repository: str, revision: str, paths: Sequence[str], tree: Path) -> str:
    """Write those of `paths` that the revision has into `tree`, and return its commit."""
    tree.mkdir(exist_ok=True)
    _git(tree, "init", "--quiet")
    _git(tree, "fetch", "--depth=1", "--", repository, revision)
    _git(tree, "read-tree", "FETCH_HEAD")
    if present := _git(tree, "ls-tree", "--name-only", "FETCH_HEAD", "--", *paths):
        _git(tree, "checkout", "--quiet", "--", *present.splitlines())
    return _git(tree, "rev-parse", "FETCH_HEAD^{commit}")


def _git(tree: Path, verb: str, *arguments: str) -> str:
    # Line ends are part of the digest, whatever the user's git is set to do with them.
    command = ["git", "-C", str(tree), "-c", "core.autocrlf=false", "-c", "core.eol=lf", verb]
    own = {name: value for name, value in os.environ.items() if name not in _OF_A_REPOSITORY}
    result = subprocess.run(
        [*command, *arguments], stdout=subprocess.PIPE, encoding="utf-8", env=own
    )
    if result.returncode:
        raise BuildError(f"git {verb} failed; its output is above.")
    return result.stdout.strip()
