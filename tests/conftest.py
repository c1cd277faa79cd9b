import functools

import pytest
from hypothesis import settings
from support import EXACT
from tiny_models import KINDS, tiny_model

import pyllama as pl

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@functools.cache
def _open(kind):
    return pl.Model(tiny_model(KINDS[kind]))


@pytest.fixture
def model():
    """A tiny model with attention memory. Tests share it, so none may close it."""
    return _open("attention")


@pytest.fixture(params=list(KINDS))
def kind(request):
    return request.param


@pytest.fixture
def any_model(kind):
    """The same, for each kind of memory."""
    return _open(kind)


@pytest.fixture
def llm(model):
    with pl.LLM(model, n_ctx=512, **EXACT) as llm:
        yield llm
