"""A program that was written against a release keeps working."""

import sys

import pytest
import surface


@pytest.fixture(scope="module")
def current():
    if sys.version_info < (3, 11):
        pytest.skip("overloads cannot be listed")
    return surface.current()


def test_nothing_that_was_released_has_broken(current):
    assert surface.breaks(surface.released(), current) == []


def test_the_record_is_what_the_manual_shows(current):
    """`python tests/api/surface.py` records additions, for good."""
    assert surface.shown(current) == surface.released()


def original(text, count=1, *, loud=False): ...
def renamed(words, count=1, *, loud=False): ...
def reordered(text, loud=False, count=1): ...
def another_default(text, count=2, *, loud=False): ...
def stricter(text, count=1, *, loud=False, colour): ...
def wider(text="", count=1, loud_too=None, *, loud=False, colour=None): ...


@pytest.mark.parametrize("changed", [renamed, reordered, another_default, stricter, wider])
def test_a_break_is_told_from_an_addition(changed):
    old, new = ({"f": set(surface.signature_facts(f))} for f in (original, changed))
    assert bool(surface.breaks(old, new)) == (changed is not wider)
