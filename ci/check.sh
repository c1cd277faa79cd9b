#!/usr/bin/env bash
# The linters, then the README's test command. build.py installs all else that they need.
set -euo pipefail
cd "$(dirname "$0")/.."

python build.py lint
python build.py test
