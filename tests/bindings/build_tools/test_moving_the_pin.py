"""`build.py pin` leaves a checkout that fetches the other engine, or else changes nothing."""

import hashlib
import os
import re
import shutil
import subprocess
import tarfile

import pytest

from bindings import ROOT, generate, vendor
from bindings.pin import PIN_FILE, Pin, read_toml

COMMIT = "0123456789" * 4
WRITTEN = [path.relative_to(ROOT) for path in (PIN_FILE, generate.STUBS, generate.abi.MANIFEST)]
needs_git = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


@pytest.fixture
def engine(header_tree):
    """The pinned headers but for one function, and a placeholder for each of the other paths."""
    for name in Pin.read().paths:
        if not (path := header_tree / name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"Made up\n")
    script = (vendor.UPSTREAM / "CMakeLists.txt").read_bytes()
    (header_tree / "CMakeLists.txt").write_bytes(script.replace(b"_MAJOR ", b"_MAJOR 7"))
    header = header_tree / "include" / "llama.h"
    header.write_bytes(header.read_bytes().replace(b"llama_max_devices", b"llama_novelty"))
    return header_tree


@pytest.fixture
def checkout(build_py, engine, tmp_path, monkeypatch):
    """Its only index is a folder, and upstream's repository is `engine`."""
    for name in WRITTEN:
        (build_py.checkout / name).parent.mkdir(parents=True, exist_ok=True)
        text = (ROOT / name).read_text("utf-8")
        text = text.replace(Pin.read().origins["git"]["url"], engine.as_uri())
        (build_py.checkout / name).write_text(text, "utf-8")
    for name in [name for name in os.environ if name.startswith("UV")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", tmp_path.as_uri())
    return build_py.checkout


def pin_of(checkout):
    return Pin(**read_toml(checkout / WRITTEN[0]))


def written(checkout):
    return [(checkout / name).read_text("utf-8") for name in WRITTEN]


def release(engine, head=COMMIT):
    """Publishes carrier==1.0, with `engine` as a submodule."""
    (record := engine.with_name("HEAD")).write_text(f"{head}\n")
    with tarfile.open(file := engine.with_name("carrier-1.0.tar.gz"), "w:gz") as tar:
        tar.add(record, "carrier-1.0/.git/modules/third/engine/HEAD")
        tar.add(engine, "carrier-1.0/third/engine")
    return file


def git(engine, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    return subprocess.check_output(["git", "-C", engine, *identity, *arguments], text=True).strip()


def commit_all(engine):
    for arguments in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "-m", "Add"]):
        git(engine, *arguments)
    return git(engine, "rev-parse", "HEAD")


def test_a_release_is_pinned(build_py, checkout, engine):
    sha256 = hashlib.sha256(release(engine).read_bytes()).hexdigest()
    old, before = pin_of(checkout), written(checkout)

    result = build_py("pin", "carrier==1.0")

    assert result.returncode == 0, result.stderr
    assert "removed  function llama_max_devices: size_t (void)\n" in result.stdout
    assert "1 of 2 differences break the ABI.\n" in result.stdout
    assert "Too deep" not in result.stdout
    new, after = pin_of(checkout), written(checkout)
    assert (new.commit, new.version) == (COMMIT, f"7{old.version}")
    assert (new.paths, new.digest) == (old.paths, old.digest_of(engine))
    origin = {"requirement": "carrier==1.0", "sha256": sha256, "folder": "third/engine"}
    assert (new.default_origin, new.origins["sdist"]) == ("sdist", origin)
    assert len(set(before[0].splitlines()) - set(after[0].splitlines())) == 6
    assert all("llama_novelty" in text and "llama_max_devices" not in text for text in after[1:])
    assert new.digest_of(checkout / vendor.UPSTREAM.relative_to(ROOT)) == new.digest
    assert build_py("vendor", "--origin", "sdist").returncode == 0


def test_what_is_left_to_mend_is_listed(build_py, checkout, engine):
    header = engine / "include" / "llama.h"
    text = header.read_text("utf-8").replace("LLAMA_POOLING_TYPE_MEAN", "LLAMA_POOLING_TYPE_NOVEL")
    text = re.sub(r"(LLAMA_POOLING_TYPE_CLS\s*=) \d+", r"\1 77", text)
    header.write_text(re.sub(r"(#define LLAMA_STATE_SEQ_VERSION) ", r"\1 7", text), "utf-8")
    (checkout / "pyllama" / "caller.py").write_text(
        "lib.llama_max_devices_too(lib.LLAMA_POOLING_TYPE_CLS, lib.llama_novelty())\n"
        "lib.llama_max_devices(lib.LLAMA_POOLING_TYPE_MEAN)\n"
    )
    (checkout / "bindings" / "caller.cpp").write_text("int v = LLAMA_STATE_SEQ_VERSION;\n")
    (engine / "tools" / "web").mkdir()
    (engine / "tools" / "web" / ("x" * 111)).touch()

    lines = build_py("pin", engine, "--commit", COMMIT).stdout.splitlines()

    assert [line for line in lines if "caller" in line or "_cffi.pyi" in line] == [
        "  bindings/caller.cpp:1: LLAMA_STATE_SEQ_VERSION",
        "  pyllama/caller.py:2: LLAMA_POOLING_TYPE_MEAN, llama_max_devices",
    ]
    assert "Too deep for Windows, so narrow `paths` to leave them out: tools/web" in lines


@needs_git
def test_a_clone_gives_its_commit_without_its_edits(build_py, checkout, engine):
    (engine / "LICENSE").unlink()
    commit, paths = commit_all(engine), pin_of(checkout).paths
    (engine / "include" / "llama.h").write_text("Edited")

    result = build_py("pin", engine)

    assert "they have left `paths`: LICENSE\n" in result.stdout
    new = pin_of(checkout)
    assert (new.commit, new.default_origin, list(new.origins)) == (commit, "git", ["git"])
    assert new.paths == [name for name in paths if name != "LICENSE"]
    assert build_py("vendor", "--origin", "git").returncode == 0


@needs_git
@pytest.mark.slow
def test_a_tag_is_pinned_and_then_a_release_of_it(build_py, checkout, engine):
    commit = commit_all(engine)
    git(engine, "tag", "--annotate", "v7", "-m", "Release")
    release(engine, commit)
    (engine / "LICENSE").write_text("A later commit")
    commit_all(engine)

    assert build_py("pin", "--git", "v7").returncode == 0
    tagged = pin_of(checkout)
    assert build_py("pin", "carrier==1.0").returncode == 0
    released = pin_of(checkout)
    assert build_py("pin", "--git", "v7").returncode == 0

    assert (tagged.commit, tagged.default_origin) == (commit, "git")
    assert (released.stamp, released.default_origin) == (tagged.stamp, "sdist")
    assert pin_of(checkout) == released


def test_a_plain_folder_is_told_its_commit(build_py, checkout, engine):
    assert build_py("pin", engine, "--commit", COMMIT).returncode == 0

    assert pin_of(checkout).commit == COMMIT


@pytest.mark.parametrize(
    ("arguments", "head", "message"),
    [
        (["carrier==1.0"], "ref: refs/heads/main", "does not name its commit: give --commit"),
        (["carrier==1.0", "--commit", "a" * 40], COMMIT, f"is commit {COMMIT}, not aaa"),
        (["carrier==1.0", "--commit", "0123456"], COMMIT, "all 40 digits"),
        (["carrier==2.0"], COMMIT, "No index gave carrier==2.0"),
        (["carrier"], COMMIT, "neither a folder nor a release"),
        (["bindings"], COMMIT, "is not a llama.cpp tree"),
    ],
)
def test_a_refusal_changes_nothing(build_py, checkout, engine, arguments, head, message):
    release(engine, head)
    before = written(checkout)

    result = build_py("pin", *arguments)

    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert written(checkout) == before
    assert not (checkout / vendor.UPSTREAM.relative_to(ROOT)).exists()
