#!/usr/bin/env bash
# Points Codex at the server, with an empty environment and home, where there is only loopback.
# It needs npm, unshare and iproute2, and the .venv that `python build.py test` makes.
set -euo pipefail
cd "$(dirname "$0")/.."

agent=$(mktemp -d)
trap 'rm -rf "$agent"' EXIT
npm install --silent --prefix "$agent" @openai/codex

CODEX="$agent/node_modules/.bin/codex" unshare --map-root-user --net sh -c '
  ip link set lo up && exec .venv/bin/python -m pytest -m slow tests/server/test_server_agents.py'
