import os
import shutil
import subprocess
import sys

import pytest

from bindings import ROOT, headers, vendor


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PYLLAMA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def git_settings(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)  # inside a git hook, these lead to the real repository
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    return tmp_path / "gitconfig"


@pytest.fixture
def header_tree(tmp_path):
    """A copy of the pinned headers, laid out as in upstream's tree."""
    tree = tmp_path / "tree"
    for folder in headers.INCLUDE_FOLDERS:
        (tree / folder).mkdir(parents=True)
        for header in (vendor.UPSTREAM / folder).glob("*.h"):
            shutil.copy(header, tree / folder)
    return tree


@pytest.fixture
def build_py(tmp_path):
    """Runs a copy of build.py that takes the running interpreter for its ready environment."""
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT / "bindings", checkout / "bindings")
    shutil.copy(ROOT / "build.py", checkout)
    with (checkout / "bindings" / "environment.py").open("a", encoding="utf-8") as environment:
        # An empty .venv is left as the sign that build.py got as far as its set-up.
        environment.write("\ncreate = lambda: FOLDER.mkdir(exist_ok=True)\n")
        environment.write("is_active = lambda: True\ninstall_group = lambda name: None\n")

    def run(*arguments):
        command = [sys.executable, "build.py", *arguments]
        return subprocess.run(command, cwd=checkout, capture_output=True, encoding="utf-8")

    run.checkout = checkout
    return run
