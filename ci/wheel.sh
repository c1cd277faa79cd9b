#!/usr/bin/env bash
# Builds the wheel and the sdist into dist/, and uses each as someone without the checkout would.
# It needs Linux x86-64, qemu-user and util-linux's unshare.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
question=(run --temperature 0 --max-tokens 7 "What is the capital of France?")

rm -rf dist
python build.py wheel
cd "$scratch"

echo "The wheel installs and answers with no compiler"
python -m venv env
bare=(env PATH="$scratch/env/bin")
"${bare[@]}" pip install --quiet --no-compile --only-binary :all: "$root"/dist/*manylinux*.whl
"${bare[@]}" pyllama "${question[@]}" | grep Paris

echo "It picks a variant that a processor with no AVX can run"
# NumPy's OpenBLAS mistakes the emulated processor for another, unless it is told.
emulated=(env OPENBLAS_CORETYPE=Nehalem qemu-x86_64 -cpu Nehalem env/bin/python -m pyllama)
"${emulated[@]}" doctor --json | grep --only-matching '"cpu_variant": "sse42"'
"${emulated[@]}" "${question[@]}" | grep Paris

echo "It holds all that a plugin is compiled from"
env/bin/pip install --quiet --no-compile "$(echo "$root"/dist/*.whl)[rpc]" pytest pyelftools
PYLLAMA_CACHE=$scratch/plugins env/bin/pyllama backend install rpc | grep ready

echo "Its binding matches the C compiler's"
cp -r "$root/tests/capi" .
env/bin/pytest --quiet capi

echo "The sdist builds with no network"
tar --extract --file "$root"/dist/*.tar.gz
offline=(unshare --map-root-user --net env PATH="$root/.venv/bin:$PATH")
# An empty cache must be filled from the sdist alone. Those are then the pinned bytes, so the objects
# that the usual cache holds for them are the ones that a first build would make.
(cd pyllama_cffi-*/ && PYLLAMA_CACHE=$scratch/empty "${offline[@]}" \
  python -c "from bindings import commands; commands.fetch()")
"${offline[@]}" pip wheel --quiet --no-index --no-deps --no-build-isolation --wheel-dir built "$root"/dist/*.tar.gz
env/bin/pip install --quiet --no-deps --force-reinstall built/*.whl
env/bin/pyllama doctor --json | grep --only-matching '"cpu_variant": "native"'
env/bin/pyllama "${question[@]}" | grep Paris
