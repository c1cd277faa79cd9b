import pytest
from support import run_python

from architectures.checks import checks_for
from architectures.matrix import MATRIX
from architectures.page import PAGE, refreshed


@pytest.mark.parametrize("name", MATRIX)
def test_architecture(name):
    # In a child, so that an abort in the engine fails this case alone.
    passed = run_python("import sys, architectures.checks as c; c.run(sys.argv[1])", name)
    groups = checks_for(MATRIX[name]).values()
    assert passed.split() == [check.__name__ for group in groups for check in group]


def test_the_documented_table_is_current():
    page = PAGE.read_text("utf-8")
    assert page == refreshed(page), "run: cd tests && python -m architectures.page"
