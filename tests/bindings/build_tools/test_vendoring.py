"""Only a tree with the pinned digest gets into the cache and the checkout, whatever its origin."""

import dataclasses
import shutil
import subprocess

import pytest

from bindings import BuildError, vendor
from bindings.pin import Pin

FILES = {"LICENSE": "Made up\n", "include/llama.h": "int llama_answer(void);\n"}
needs_git = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and path.name != ".digest")
    return {path.relative_to(folder).as_posix(): path.read_bytes().decode() for path in found}


def committed(pin, source):
    """`pin`, with a commit of what `source` holds now."""
    git = ["git", "-C", source, "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "-m", "Add"]):
        subprocess.run([*git, *arguments], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    return dataclasses.replace(pin, commit=commit)


@pytest.fixture(autouse=True)
def upstream(tmp_path, monkeypatch):
    monkeypatch.setattr(vendor, "UPSTREAM", tmp_path / "upstream")
    return vendor.UPSTREAM


@pytest.fixture
def source(tmp_path):
    tree = tmp_path / "source"
    (tree / "include").mkdir(parents=True)
    for name, text in (FILES | {"README.md": "Not one of the pin's paths\n"}).items():
        (tree / name).write_bytes(text.encode())
    return tree


@pytest.fixture
def pin(source):
    origins = {"git": {"url": source.as_uri()}}
    draft = Pin("a" * 40, "0.0.1", "", ["LICENSE", "include"], "git", origins)
    return dataclasses.replace(draft, digest=draft.digest_of(source))


def test_a_matching_source_fills_the_cache_and_the_checkout(pin, source, upstream, private_cache):
    cached = vendor.ensure(pin, source=source)

    assert cached.is_relative_to(private_cache)
    assert files_in(cached) == files_in(upstream) == FILES


@pytest.mark.parametrize(
    "change",
    [
        lambda header: header.write_text("long llama_answer(void);\n"),
        lambda header: header.with_name("extra.h").touch(),
        lambda header: header.rename(header.with_name("renamed.h")),
        lambda header: header.unlink(),
    ],
    ids=["edited", "added", "renamed", "removed"],
)
def test_a_source_with_a_wrong_digest_is_refused(change, pin, source, upstream, private_cache):
    change(source / "include" / "llama.h")

    with pytest.raises(BuildError, match=f"{pin.digest_of(source)}.*pin.toml says {pin.digest}"):
        vendor.ensure(pin, source=source)

    assert not upstream.exists()
    assert not list(private_cache.rglob("LICENSE"))


def test_a_warm_cache_does_not_excuse_a_wrong_source(pin, source):
    vendor.ensure(pin, source=source)
    (source / "LICENSE").write_text("Edited")

    with pytest.raises(BuildError, match="its digest is"):
        vendor.ensure(pin, source=source)


def test_a_source_that_lacks_a_path(pin, source):
    shutil.rmtree(source / "include")

    with pytest.raises(BuildError, match="it has no include"):
        vendor.ensure(pin, source=source)


def test_an_edited_checkout_is_refused_and_left_as_it_is(pin, source, upstream):
    vendor.ensure(pin, source=source)
    (upstream / "LICENSE").write_text("Edited")

    with pytest.raises(BuildError, match="It was edited"):
        vendor.ensure(pin)

    assert (upstream / "LICENSE").read_text() == "Edited"


def test_a_damaged_cache_is_refused(pin, source):
    (vendor.ensure(pin, source=source) / "LICENSE").write_text("Damaged")

    with pytest.raises(BuildError, match="The cache is damaged"):
        vendor.ensure(pin)


@pytest.mark.parametrize("lost", ["upstream", "private_cache"])
def test_either_copy_restores_the_other_with_no_origin(lost, pin, source, upstream, request):
    vendor.ensure(pin, source=source)
    shutil.rmtree(source)
    shutil.rmtree(request.getfixturevalue(lost))

    assert files_in(vendor.ensure(pin)) == files_in(upstream) == FILES


def test_a_new_pin_replaces_the_checkouts_tree(pin, source, upstream):
    vendor.ensure(pin, source=source)
    (source / "include" / "llama.h").rename(source / "include" / "newer.h")

    vendor.ensure(dataclasses.replace(pin, digest=pin.digest_of(source)), source=source)

    assert files_in(upstream).keys() == {"LICENSE", "include/newer.h"}


@needs_git
def test_git_gives_the_pinned_commit_whatever_its_line_ends(pin, source, upstream, git_settings):
    pin = committed(pin, source)
    (source / "LICENSE").write_text("A later commit")
    committed(pin, source)
    git_settings.write_text("[core]\nautocrlf = true\n")

    assert files_in(vendor.ensure(pin)) == files_in(upstream) == FILES


@needs_git
def test_a_build_in_a_git_hook_leaves_that_repository_alone(pin, source, monkeypatch):
    pin = committed(pin, source)
    (source / "LICENSE").write_text("A later commit")
    committed(pin, source)
    staged = (index := source / ".git" / "index").read_bytes()
    monkeypatch.setenv("GIT_DIR", str(index.parent))
    monkeypatch.setenv("GIT_INDEX_FILE", str(index))

    assert files_in(vendor.ensure(pin)) == FILES
    assert index.read_bytes() == staged


@needs_git
def test_a_commit_with_a_wrong_digest_is_refused(pin, source, upstream, private_cache):
    (source / "LICENSE").write_text("Edited")

    with pytest.raises(BuildError, match=f"pin.toml says {pin.digest}"):
        vendor.ensure(committed(pin, source), origin="git")

    assert not upstream.exists()
    assert not list(private_cache.rglob("LICENSE"))


def test_an_origin_that_fails_points_to_the_others(pin):
    with pytest.raises(BuildError, match=r"Could not fetch .* git origin.*other origins"):
        vendor.ensure(pin, origin="git")


def test_an_origin_that_the_pin_lacks(pin):
    with pytest.raises(BuildError, match=r"sdist origin: pin\.toml names none"):
        vendor.ensure(pin, origin="sdist")


@needs_git
def test_git_writes_only_what_the_pin_needs(pin, source, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()

    tree = vendor._from_git(committed(pin, source), scratch)

    assert {path.name for path in tree.iterdir()} == {".git", *pin.paths}
