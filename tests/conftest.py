import functools
import os

import pytest
from hypothesis import settings
from support import EXACT
from tiny_models import KINDS, tiny_model

import pyllama as pl

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """A GPU without its plugin must fail no test, here or in a child whose stderr is checked."""
    idle_gpu = "ignore:running on the CPU:RuntimeWarning"
    config.addinivalue_line("filterwarnings", idle_gpu)
    os.environ["PYTHONWARNINGS"] = idle_gpu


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
