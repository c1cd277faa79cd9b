"""Rewrites pin.toml and the generated files for another engine."""

import dataclasses
import json
import re
import tarfile
import tempfile
from pathlib import Path

import tomlkit

from bindings import BuildError, abi, generate, vendor
from bindings.moving import candidates, review
from bindings.pin import COMMIT, PIN_FILE, Pin


def move(engine: str | None, revision: str | None, commit: str | None) -> None:
    """Take `engine`, which is a folder or a requirement, or else upstream's `revision`."""
    if commit and not re.fullmatch(COMMIT, commit):
        raise BuildError(f"--commit takes all 40 digits of a commit's hash, not {commit!r}.")
    old = Pin.read()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            candidate = candidates.fetch(old, engine, revision, Path(scratch))
        except (tarfile.TarError, EOFError, OSError) as error:
            raise BuildError(f"Could not fetch {engine or revision}: {error}") from error
        # Whatever can refuse the tree comes before the first write.
        new = _pin_of(candidate, old, commit)
        files = {PIN_FILE: _to_toml(new)} | generate.committed_files(candidate.tree)
        differences = abi.compare(abi.read(), json.loads(files[abi.MANIFEST]))
        tree = vendor.ensure(new, source=candidate.tree)
    generate.write(files)
    print(*review.lines(old, new, tree, differences), sep="\n")


def _pin_of(candidate: candidates.Candidate, old: Pin, given_commit: str | None) -> Pin:
    tree, commit = candidate.tree, candidate.commit or given_commit
    if not (tree / "CMakeLists.txt").is_file() or not (tree / "include" / "llama.h").is_file():
        raise BuildError(
            "That is not a llama.cpp tree: it lacks CMakeLists.txt or include/llama.h."
        )
    if commit is None:
        raise BuildError("That copy of llama.cpp does not name its commit: give --commit.")
    if given_commit not in (None, commit):
        raise BuildError(f"That copy of llama.cpp is commit {commit}, not {given_commit}.")
    paths = [name for name in old.paths if (tree / name).exists()]
    digest = dataclasses.replace(old, paths=paths).digest_of(tree)
    origins = {"git": old.origins["git"]}
    still_fits = old.origins.get("sdist") if digest == old.digest else None
    if sdist_origin := candidate.sdist_origin or still_fits:
        origins["sdist"] = sdist_origin
    return Pin(commit, _version(tree), digest, paths, "sdist" if sdist_origin else "git", origins)


def _version(tree: Path) -> str:
    """As `llama_version` will give it."""
    text = (tree / "CMakeLists.txt").read_text(encoding="utf-8")
    numbers = re.findall(r"^set\(LLAMA_VERSION_(?:MAJOR|MINOR|PATCH) (\d+)\)", text, re.MULTILINE)
    if len(numbers) != 3:
        raise BuildError("CMakeLists.txt does not set LLAMA_VERSION_MAJOR, _MINOR and _PATCH.")
    is_dev = re.search(r'option\(LLAMA_BUILD_IS_DEV "[^"]*" ON\)', text)
    return ".".join(numbers) + ("-dev" if is_dev else "")


def _to_toml(pin: Pin) -> str:
    """pin.toml with these values, and its comments and layout as they are."""
    document = tomlkit.parse(PIN_FILE.read_text(encoding="utf-8-sig"))
    for name in ("commit", "version", "digest", "default_origin"):
        document[name] = getattr(pin, name)
    for name in set(document["paths"]) - set(pin.paths):
        document["paths"].remove(name)
    if "sdist" in pin.origins:
        document["origins"].setdefault("sdist", {}).update(pin.origins["sdist"])
    else:
        document["origins"].pop("sdist", None)
    return tomlkit.dumps(document)
