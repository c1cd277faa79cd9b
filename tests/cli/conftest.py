import io
import json
import sys
from typing import NamedTuple

import pytest
from tiny_models import tiny_model

from pyllama.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def records(self):
        assert self.status == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def refusal(self):
        assert self.status != 0
        assert (self.out, self.err.count("\n")) == ("", 1)
        return self.err


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs the command in this process, in a folder of the test's own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYLLAMA_MODEL", raising=False)

    def call(*arguments, stdin=""):
        data = stdin if isinstance(stdin, bytes) else stdin.encode()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        return Outcome(main(list(map(str, arguments))), *capsys.readouterr())

    return call


@pytest.fixture
def tiny():
    """The flags for a tiny model."""
    return ["-m", str(tiny_model("llama")), "--threads", "1", "--n-ctx", "128"]


@pytest.fixture
def batch(cli, tiny):
    return lambda *more, **streams: cli("batch", *tiny, "-n", 2, *more, **streams)


@pytest.fixture
def pyllama_command(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)  # it would hide a failure at exit
    return [sys.executable, "-m", "pyllama"]
