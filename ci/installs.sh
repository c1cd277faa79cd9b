#!/usr/bin/env bash
# Each way to install the last commit, with the newest pip and the newest uv, as on a machine that has
# never seen it: the environment, the installer's cache and pyllama's cache all start empty. Only
# ccache is shared, so that six installs compile the engine once.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python}
command -v ccache > /dev/null || { echo "$0 needs ccache." >&2; exit 1; }
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

export PIP_CACHE_DIR=$scratch/caches/pip UV_CACHE_DIR=$scratch/caches/uv
export CMAKE_C_COMPILER_LAUNCHER=ccache CMAKE_CXX_COMPILER_LAUNCHER=ccache
"$python" -m venv tools
tools/bin/pip install --quiet uv

with_pip() {
  "$python" -m venv "$scratch/env"
  "$scratch/env/bin/pip" install --quiet --no-cache-dir --upgrade pip
  "$scratch/env/bin/pip" --version
  "$scratch/env/bin/pip" install --quiet "$@"
}

with_uv() {
  "$python" -m venv --without-pip "$scratch/env"
  "$scratch/tools/bin/uv" --version
  "$scratch/tools/bin/uv" pip install --quiet --python "$scratch/env" "$@"
}

try() {
  echo "== $*"
  rm -rf caches clone env
  git clone --quiet "$root" clone
  (cd clone && PYLLAMA_CACHE=$scratch/caches/pyllama "$@")
  test -d caches/pyllama/source  # a clone has no engine, so the build fetched this
  # With the usual cache, which spares importing the model each time.
  env/bin/pyllama run --temperature 0 "What is the capital of France?" | grep Paris
}

for installer in with_uv with_pip; do
  try $installer .
  try $installer -e .
  try $installer "pyllama-cffi @ git+file://$root"
done

env/bin/pip install --quiet pytest pyelftools
cp -r clone/tests/capi .
env/bin/pytest --quiet capi
