import contextlib
import functools

import pytest
from tiny_speakers import tiny_speaker

import pyllama as pl


@pytest.fixture(scope="session")
def speakers():
    """Gives a family's. Tests share them, so none may close one."""
    with contextlib.ExitStack() as owned:
        yield functools.cache(
            lambda family: owned.enter_context(pl.Speaker(tiny_speaker(family), threads=1))
        )
