#!/usr/bin/env bash
# The tests that the default suite leaves out. Arguments go to pytest, to choose among them.
set -euo pipefail
cd "$(dirname "$0")/.."

python build.py native
.venv/bin/pip install --quiet --group slow
python build.py test -m "slow and not gpu" --numprocesses=logical --maxprocesses=4 "$@"
