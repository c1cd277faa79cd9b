"""Moves the pin to another engine: all of docs/moving-the-pin.md that takes no judgement."""

import dataclasses
import re
import tarfile
import tempfile
from pathlib import Path

import tomlkit

from bindings import BuildError, abi, environment, generate, headers, vendor
from bindings.origins import git, index, sdist
from bindings.pin import COMMIT, PIN_FILE, Pin


@dataclasses.dataclass(frozen=True)
class Candidate:
    tree: Path
    commit: str | None
    sdist_origin: dict[str, str] | None = None


def move(engine: str | None, revision: str | None, commit: str | None) -> None:
    """Take `engine`, which is a folder or a requirement, or else upstream's `revision`."""
    if commit and not re.fullmatch(COMMIT, commit):
        raise BuildError(f"--commit takes all 40 digits of a commit's hash, not {commit!r}.")
    old = Pin.read()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            candidate = _fetch(old, engine, revision, Path(scratch))
        except (tarfile.TarError, EOFError, OSError) as error:
            raise BuildError(f"Could not fetch {engine or revision}: {error}") from error
        # Whatever can refuse the tree comes before the first write.
        manifest = abi.measure(headers.parse(candidate.tree), candidate.tree)
        differences = abi.compare(abi.read(), manifest)
        new = _pin_of(candidate, old, commit)
        files = {PIN_FILE: _to_toml(new)} | generate.committed_files(candidate.tree)
        vendor.ensure(new, source=candidate.tree)
    generate.write(files)
    _report(old, new, differences)


def _fetch(pin: Pin, engine: str | None, revision: str | None, scratch: Path) -> Candidate:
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
    environment.announce(f"Fetching {engine}")
    sha256 = index.download(engine, None, scratch / "sdist.tar.gz")
    with tarfile.open(scratch / "sdist.tar.gz") as tar:
        archive = sdist.Archive(tar)
        inside = archive.engine_folder()
        archive.unpack(inside, pin, tree)
        origin = {"requirement": engine, "sha256": sha256, "folder": inside}
        return Candidate(tree, archive.commit(inside), origin)


def _pin_of(candidate: Candidate, old: Pin, given_commit: str | None) -> Pin:
    tree, commit = candidate.tree, candidate.commit or given_commit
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
    script = tree / "CMakeLists.txt"
    text = script.read_text(encoding="utf-8") if script.is_file() else ""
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


def _report(old: Pin, new: Pin, differences: list[abi.Difference]) -> None:
    for difference in differences:
        print(difference)
    breaks = sum(difference.breaks for difference in differences)
    print(f"{breaks} of {len(differences)} differences break the ABI.")
    if dropped := [name for name in old.paths if name not in new.paths]:
        print(f"This engine lacks these, so they have left `paths`: {', '.join(dropped)}")
    if "sdist" not in new.origins:
        print("No source distribution is named for it, so builds must reach upstream's repository.")
    print(f"Pinned {new.stamp}.")
