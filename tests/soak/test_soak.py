import subprocess
import sys

import pytest
import soak
from soak import Sample, faults
from tiny_models import KINDS, tiny_model


def test_a_moment_of_the_soak():
    command = [sys.executable, soak.__file__, tiny_model(KINDS["hybrid"]), "--seconds", "1"]
    result = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert (result.returncode, result.stderr) == (0, ""), result.stdout + result.stderr
    for kind in ("replies", "cancelled", "refused", "files", "scores", "tool runs"):
        assert kind in result.stdout


@pytest.mark.parametrize(
    ("last", "found"),
    [
        (Sample(900, 1009, 4, 3), []),
        (Sample(900, 1011, 4, 3), ["memory grew by 1.10%"]),
        (Sample(900, 1000, 5, 4), ["threads grew from 4 to 5", "descriptors grew from 3 to 4"]),
    ],
)
def test_growth_fails_the_soak(last, found):
    assert faults([Sample(10, 500, 4, 3), Sample(290, 1000, 4, 3), last], warm_up=300) == found
