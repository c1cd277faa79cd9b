#!/usr/bin/env bash
# Thirty minutes of mixed traffic on a real model and, beside it, on a tiny hybrid one: direct, through
# a pool, and through a server on loopback. It needs the environment that `python build.py test` makes.
# Arguments go to tests/soak/soak.py.
set -euo pipefail
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

export PYTHONPATH=tests
.venv/bin/python -c '
import shutil, sys
from tiny_models import KINDS, tiny_model
shutil.copy(tiny_model(KINDS["hybrid"]), sys.argv[1])' "$scratch/hybrid.gguf"

soak() {
  .venv/bin/python tests/soak/soak.py "${@:2}" 2>&1 | while read -r line; do echo "$1: $line"; done
}

soak SmolLM2 HuggingFaceTB/SmolLM2-135M-Instruct "$@" &
real=$!
status=0
soak hybrid "$scratch/hybrid.gguf" "$@" || status=1
wait "$real" || status=1
exit "$status"
