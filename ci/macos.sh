#!/usr/bin/env bash
# Cross-compiles a wheel for macOS arm64, and checks what the loader would read of it. Nothing is run.
# It needs micromamba. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

python build.py vendor
scratch=$PWD/.venv/macos  # always the same, because the workspace is keyed by a path in it
host=$PWD/.venv/bin
version=$("$host/python" -c "import sysconfig; print(sysconfig.get_python_version())")
tools=$scratch/tools target=$scratch/python
create() { [ -d "$1" ] || micromamba create --yes --quiet --no-pyc --override-channels --channel conda-forge --prefix "$@"; }
# Apple's own linker takes the flags that a Mac's build gives. zig's would put a C++ runtime in each library.
create "$tools" clang=21 libcxx-headers=21 cctools_osx-arm64
create "$target" --platform osx-arm64 "python=$version" libcxx=16
"$host/python" -m pip install --quiet --no-compile "$(grep -om1 'ziglang[^;]*' pyproject.toml)" lief pytest pytest-timeout

# An SDK with no frameworks: zig's copy of the system's headers and symbols, and an old libc++'s symbols.
export SDKROOT=$scratch/sdk
libc=$("$host/python" -c "import ziglang; print(ziglang.__path__[0])")/lib/libc
stubs=$SDKROOT/usr/lib
mkdir -p "$stubs"
ln -sfn "$libc/include/any-darwin-any" "$SDKROOT/usr/include"
sed 's/arm64e\.x1-/arm64-/g' "$libc/darwin/libSystem.tbd" >"$stubs/libSystem.tbd"  # a processor newer than this linker
ln -sf libSystem.tbd "$stubs/libm.tbd"
"$tools/bin/llvm-readtapi" -stubify --filetype=tbd-v4 "$target/lib/libc++.1.0.dylib" -o "$stubs/libc++.tbd"
sed -i 's|@rpath|/usr/lib|' "$stubs/libc++.tbd"

# clang takes its target from its name, and it and CMake find the other tools by that prefix.
linker=$(echo "$tools"/bin/arm64-apple-*-ld)
export CC=${linker%ld}clang CXX=${linker%ld}clang++
ln -sf clang-21 "$CC"
ln -sf clang-21 "$CXX"
MACOSX_DEPLOYMENT_TARGET=$(grep -oP 'MACOSX_DEPLOYMENT_TARGET = "\K[0-9.]+' ci/cibuildwheel.toml)
export MACOSX_DEPLOYMENT_TARGET
# A plugin's build reads these too. Nothing is optimized, for a shorter compile.
export CMAKE_ARGS="-DCMAKE_SYSTEM_NAME=Darwin -DCMAKE_SYSTEM_PROCESSOR=arm64 -DCMAKE_C_FLAGS_RELEASE=-DNDEBUG -DCMAKE_CXX_FLAGS_RELEASE=-DNDEBUG"
export CFLAGS=-Werror=unguarded-availability CXXFLAGS=-Werror=unguarded-availability
export LDFLAGS=-mlinker-version=900  # or clang takes it for an ancient one

rm -rf "$scratch"/*.whl "$scratch/unpacked"
# RPC stands in for Metal: it is built in the same way, and needs no framework.
PATH=$host:$PATH:$tools/bin _PYTHON_HOST_PLATFORM=macosx-${MACOSX_DEPLOYMENT_TARGET%.*}.0-arm64 \
  SETUPTOOLS_EXT_SUFFIX=.cpython-${version/./}-darwin.so \
  "$host/python" -m pip wheel --verbose --no-deps --no-build-isolation --wheel-dir "$scratch" . \
  -C backends=rpc \
  -C cmake.define.CMAKE_SYSTEM_NAME=Darwin \
  -C cmake.define.Python_INCLUDE_DIR="$target/include/python$version" \
  -C cmake.define.PYLLAMA_CPU=all \
  -C cmake.define.PYLLAMA_QUICK_FLAGS=-O0
wheel=$(echo "$scratch"/*.whl)

"$host/python" -m zipfile --extract "$wheel" "$scratch/unpacked"
MACOS_WHEEL=$wheel MACOS_UNPACKED=$scratch/unpacked MACOS_PYTHON=$target/bin/python$version \
  "$host/python" -m pytest -p no:cacheprovider --confcutdir tests/macos tests/macos "$@"
