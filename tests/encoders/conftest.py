import pytest
from support import EXACT
from tiny_heads import bert

import pyllama as pl
from pyllama.encoders.pooler import Pooler


@pytest.fixture
def embedder():
    with pl.Embedder(bert(), **EXACT) as embedder:
        yield embedder


@pytest.fixture
def steps(monkeypatch):
    """What each step gave the engine: a list of texts' tokens."""
    seen, read = [], Pooler.read

    def watch(self, texts, stop):
        seen.append(list(texts))
        return read(self, texts, stop)

    monkeypatch.setattr(Pooler, "read", watch)
    return seen
