#!/usr/bin/env bash
# Each way to pip install, into an empty environment, then run from another folder. It tests the last
# commit, and takes a few minutes even with a warm cache, so it is not part of check.sh.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

try() {
  rm -rf "$scratch/clone" "$scratch/env"
  git clone --quiet "$root" "$scratch/clone"
  "${PYTHON:-python}" -m venv "$scratch/env"
  echo "pip install $*"
  (cd "$scratch/clone" && "$scratch/env/bin/pip" install --quiet "$@")
  (cd "$scratch" && env/bin/pyllama run --temperature 0 "What is the capital of France?" | grep Paris)
}

try .
try -e .
try "pyllama-cffi @ git+file://localhost$root"  # older pips refuse a URL with no host

"$scratch/env/bin/pip" install --quiet pytest pyelftools
cp -r "$root/tests/abi" "$scratch/abi"
(cd "$scratch" && env/bin/pytest --quiet abi)
