import os
import shlex
import subprocess

import pytest
from plugin_tools import HERE

from pyllama.backends import hardware, store
from pyllama.capi import INCLUDE_DIR, LIBRARY_DIR


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A user who has installed nothing, on a machine that shows no trace of a GPU."""
    if any(LIBRARY_DIR.glob("*.plugin")):
        pytest.skip("this pyllama was built with a backend")
    monkeypatch.setenv("PYLLAMA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("MACHINE", str(tmp_path / "machine"))  # for `run` in plugin_tools
    monkeypatch.setattr(hardware, "_ROOT", tmp_path / "machine")
    return tmp_path / "cache"


@pytest.fixture
def add_to_machine(cache):
    def add(name, text=""):
        (path := hardware._ROOT / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    return add


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """The compiled stand_in.c."""
    path = tmp_path_factory.mktemp("stand-in") / "stand-in.plugin"
    command = [*shlex.split(os.environ.get("CC", "cc")), "-shared", "-fPIC", HERE / "stand_in.c"]
    command += [f'-DSTAMP="{store.STAMP}"', "-include", INCLUDE_DIR / "renamed.h"]
    command += [f"-I{INCLUDE_DIR}", f"-I{store.KIT / 'ggml/src'}", f"-L{LIBRARY_DIR}"]
    subprocess.run([*command, "-lpyllama-ggml", "-lpyllama-ggml-base", "-o", path], check=True)
    return path


@pytest.fixture
def plant(cache, stand_in):
    """Installs the stand-in as a backend, after an edit of its bytes."""

    def install(name="vulkan", edit=lambda content: content):
        store.folder().mkdir(parents=True, exist_ok=True)
        (built := store.folder() / "built").write_bytes(edit(stand_in.read_bytes()))
        return store.publish(name, built)

    return install
