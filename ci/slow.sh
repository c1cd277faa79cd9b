#!/usr/bin/env bash
# The tests that the default suite leaves out. Arguments go to pytest, to choose among them.
# It needs micromamba, for a llama-cpp-python that is built already.
set -euo pipefail
cd "$(dirname "$0")/.."

python build.py native
.venv/bin/pip install --quiet --group slow
.venv/bin/pip install --quiet --no-deps --group on-llama-cpp

original=$(mktemp -d)
trap 'rm -rf "$original"' EXIT
micromamba create --yes --quiet --prefix "$original/env" --override-channels --channel conda-forge \
  llama-cpp-python 'llama.cpp=*=cpu*' jinja2
export LLAMA_CPP_PYTHON=$original/env/bin/python

python build.py test -m "slow and not gpu" --numprocesses=logical --maxprocesses=4 "$@"
