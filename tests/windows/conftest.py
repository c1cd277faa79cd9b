"""What only Windows does. ci/windows.sh runs these under Wine."""

import sys

import pytest

collect_ignore_glob = [] if sys.platform == "win32" else ["test_*.py"]


def pytest_runtest_setup():
    """A file that is named on the command line is collected in spite of the glob."""
    if sys.platform != "win32":
        pytest.skip("it needs Windows")
