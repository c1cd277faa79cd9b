"""Reads a wheel for macOS, and runs none of it. ci/macos.sh builds one, and sets the variables."""

import os

collect_ignore_glob = [] if "MACOS_WHEEL" in os.environ else ["test_*.py"]
