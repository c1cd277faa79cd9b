#!/usr/bin/env bash
# Cross-compiles a wheel for Linux aarch64, and runs the ABI tests, our kernels and tiny models under qemu-user.
# It needs micromamba, and Debian's g++-aarch64-linux-gnu and qemu-user.
set -euo pipefail
cd "$(dirname "$0")/.."

python build.py vendor
scratch=$PWD/.venv/aarch64  # always the same, because the workspace is keyed by a path in it
rm -rf "$scratch"
host=$PWD/.venv/bin
version=$("$host/python" -c "import sysconfig; print(sysconfig.get_python_version())")
target=$scratch/python
micromamba create --yes --quiet --prefix "$target" --platform linux-aarch64 --no-pyc \
  --override-channels --channel conda-forge "python=$version"

export CC=aarch64-linux-gnu-gcc CXX=aarch64-linux-gnu-g++
# -O1 is for a shorter compile: leave out that and the build type for a wheel to use.
flags="-O1 -DNDEBUG -march=armv8.2-a+dotprod"
PATH=$host:$PATH CFLAGS=$flags CXXFLAGS=$flags _PYTHON_HOST_PLATFORM=linux-aarch64 \
  SETUPTOOLS_EXT_SUFFIX=.cpython-${version/./}-aarch64-linux-gnu.so \
  pip wheel --verbose --no-deps --no-build-isolation --wheel-dir "$scratch" . -C cmake.build-type=None \
  -C cmake.define.CMAKE_SYSTEM_NAME=Linux \
  -C cmake.define.CMAKE_SYSTEM_PROCESSOR=aarch64 \
  -C cmake.define.Python_INCLUDE_DIR="$target/include/python$version"
wheel=$(echo "$scratch"/*aarch64.whl)

site=$target/lib/python$version/site-packages
platforms=()
for glibc in 2014 _2_{17..36}; do platforms+=(--platform "manylinux${glibc}_aarch64"); done
"$host/pip" install --quiet --no-compile --upgrade --target "$site" --only-binary :all: \
  "${platforms[@]}" --platform linux_aarch64 "$wheel" hypothesis jinja2 pytest pytest-timeout pyelftools

# The kernel may not know how to start an aarch64 program, so each gets a script in its place.
export EMULATOR="qemu-aarch64 -L /usr/aarch64-linux-gnu"
for program in "$target/bin/python$version" "$site/pyllama/capi/lib/pyllama-child"; do
  mv "$program" "$program.real"
  # shellcheck disable=SC2016
  printf '#!/bin/sh\nexec %s -0 "$0" %s "$@"\n' "$EMULATOR" "$program.real" >"$program"
  chmod +x "$program"
done

# Not `python -m pytest`, which would import the checkout's unbuilt package.
"$target/bin/python" "$site/bin/pyllama" doctor | grep "CPU kernels *neon"
"$target/bin/python" "$site/bin/pytest" tests/capi tests/bindings/kernels/test_{products,attention,delta_net,rows}.py \
  "tests/bindings/kernels/test_same_bits.py::test_in_traffic[dots1]" \
  tests/core/test_context.py::test_interleaved_sequences_each_get_their_own_rows \
  tests/runtime/test_sharing.py::test_two_streams_read_in_turn
