#!/usr/bin/env bash
# pyllama among other packages, and at both ends of what it declares. Arguments choose among the parts:
#   resolve  It resolves beside each neighbour, as that is now and as it was six months ago.
#   oldest   On the oldest Python: chat with only its own packages, then the quick tests at the lowest
#            versions that pyproject.toml allows, and then at the newest.
#   newest   The quick tests on the newest Python.
# It needs uv, which finds or fetches each Python. The engine's objects come from the usual cache.
set -euo pipefail
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

oldest_python=${OLDEST_PYTHON:-3.10}
newest_python=${NEWEST_PYTHON:-3.15}
neighbours=(transformers sentence-transformers langchain llama-index gradio pydantic-ai)
test_tools=(httpx hypothesis jinja2 langchain langchain-tests openai pytest pytest-timeout sentencepiece)
quick_tests=(
  tests/applications/test_few_packages.py
  tests/chat/test_types.py
  tests/cli/test_cli_run.py
  tests/encoders/test_embedder.py
  tests/langchain_front
  tests/llm/test_media.py
  tests/server/test_server_routes.py
  tests/sources/test_source_hub.py
)

pinned() {
  uv pip compile --quiet --no-header --no-annotate "$@"
}

# The release is chosen alone and then pinned, or the resolver could settle a clash with an older one.
resolve() {
  local name day release failed=0
  for day in $(python -c 'import datetime as d; t = d.date.today(); print(t, t - d.timedelta(183))'); do
    for name in "${neighbours[@]}"; do
      release=$(pinned - --no-deps --exclude-newer "$day" <<< "$name")
      if pinned pyproject.toml - <<< "$release" > /dev/null; then
        echo "$day: resolves beside $release"
      else
        echo "$day: CLASHES with $release"
        failed=1
      fi
    done
  done
  return $failed
}

build_for() {
  export VIRTUAL_ENV=$scratch/$1
  uv venv --quiet --python "$1" "$VIRTUAL_ENV"
  uv pip install --quiet --no-deps --editable .
}

# Only what we name is held to that resolution, so the tests' own tools are recent.
install_at() {
  pinned pyproject.toml --resolution "$@" --only-binary :all: > "$VIRTUAL_ENV/all.txt"
  pinned pyproject.toml "${@:2}" --no-deps --constraint "$VIRTUAL_ENV/all.txt" > "$VIRTUAL_ENV/ours.txt"
  uv pip install --quiet --upgrade --requirement "$VIRTUAL_ENV/ours.txt" "${test_tools[@]}"
}

quick_tests_at() {
  echo "== The quick tests on $("$VIRTUAL_ENV/bin/python" --version), at $1 versions"
  install_at "$1" --extra langchain --extra server
  "$VIRTUAL_ENV/bin/python" -m pytest --quiet "${quick_tests[@]}"
  install_at "$1" --extra mcp  # apart, since it needs a later pydantic than we do
  "$VIRTUAL_ENV/bin/python" -m pytest --quiet tests/mcp_tools
}

oldest() {
  build_for "$oldest_python"
  echo "== Chat, with only the packages that the manual lists"
  local model
  model=$(.venv/bin/python -c 'import sys, pyllama.sources; print(pyllama.sources.resolve(sys.argv[1]))' \
    HuggingFaceTB/SmolLM2-135M-Instruct)
  python tests/applications/few_packages.py | uv pip install --quiet --requirement -
  "$VIRTUAL_ENV/bin/python" tests/applications/few_packages.py "$model" | grep Paris
  quick_tests_at lowest-direct
  quick_tests_at highest
}

newest() {
  build_for "$newest_python"
  quick_tests_at highest
}

[ $# -gt 0 ] || set -- resolve oldest newest
for part in "$@"; do
  case $part in
    resolve | oldest | newest) "$part" ;;
    *) echo "$0 takes resolve, oldest and newest, not $part." >&2; exit 2 ;;
  esac
done
