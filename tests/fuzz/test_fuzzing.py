"""The quick runs are the first steps of the full ones."""

import json
from collections import Counter

import pytest
from fuzz.campaign import TARGETS
from support import run_python

HOUR = 3600
FULL = [pytest.mark.slow, pytest.mark.timeout(HOUR)]


def run_module(name, *arguments):
    script = f"import runpy; runpy.run_module('fuzz.{name}', run_name='__main__')"
    return run_python(script, *arguments, timeout=HOUR)


@pytest.mark.parametrize("calls", [1800, pytest.param(100_000, marks=FULL)])
def test_random_use_agrees_with_a_plain_model_and_fresh_contexts(kind, calls):
    counts = json.loads(run_module("random_use", kind, calls))
    assert counts["calls"] > counts["hostile calls"] >= calls
    assert min(counts["rows compared"], counts["edits"]) > calls / 1000


@pytest.mark.parametrize("count", ["quick", pytest.param(2000, marks=FULL)])
@pytest.mark.parametrize("target", TARGETS)
def test_damaged_input_loads_or_raises(target, count):
    count = TARGETS[target][1] if count == "quick" else count
    outcomes = Counter(run_module("campaign", target, 0, count).splitlines())
    assert outcomes.keys() == {"loaded", "refused"}
    assert outcomes.total() == count
    assert outcomes["loaded"] > count / 8, "the damage is too shallow to test much"
