import importlib
import os

import pytest
from click.testing import CliRunner
from support import TESTS

EXAMPLES = TESTS.parent / "examples"


@pytest.fixture(autouse=True)
def one_cpu():
    """The examples take a thread for each CPU, and those crawl beside other tests."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [sorted(cpus)[os.getpid() % len(cpus)]])
    yield
    os.sched_setaffinity(0, cpus)


@pytest.fixture
def examples():
    return EXAMPLES


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.fixture
def run(load):
    """Run an example's command line in this process, and give the lines that it prints."""

    def run(name, *arguments, status=0, input=None):
        words = list(map(str, arguments))
        result = CliRunner().invoke(load(name).main, words, input, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return (result.stderr if status else result.stdout).splitlines()

    return run
