#!/usr/bin/env bash
# Cross-compiles a wheel for Windows x86-64, and tests it in Windows' CPython under Wine.
# It needs micromamba and Debian's wine. Arguments go to pytest, in place of the usual tests.
set -euo pipefail
cd "$(dirname "$0")/.."

python build.py vendor
scratch=$PWD/.venv/windows  # always the same, because the workspace is keyed by a path in it
host=$PWD/.venv/bin
version=$("$host/python" -c "import sysconfig; print(sysconfig.get_config_var('py_version_nodot'))")
target=$scratch/python
[ -d "$target" ] || micromamba create --yes --quiet --prefix "$target" --platform win-64 --no-pyc \
  --override-channels --channel conda-forge "python=3.${version#3}"

"$host/python" -m pip install --quiet --no-compile "$(grep -om1 'ziglang[^;]*' pyproject.toml)"
rm -f "$scratch"/*.whl
# The last two are for a shorter compile: for a wheel to use, put PYLLAMA_CPU=all in their place.
PATH=$host:$PATH _PYTHON_HOST_PLATFORM=win-amd64 SETUPTOOLS_EXT_SUFFIX=.cp$version-win_amd64.pyd \
  "$host/python" -m pip wheel --verbose --no-deps --no-build-isolation --wheel-dir "$scratch" . \
  -C cmake.define.CMAKE_SYSTEM_NAME=Windows \
  -C cmake.define.CMAKE_SYSTEM_PROCESSOR=AMD64 \
  -C cmake.define.Python_INCLUDE_DIR="$target/include" \
  -C cmake.define.Python_LIBRARY="$target/libs/python$version.lib" \
  -C cmake.define.PYLLAMA_RUNS_HERE=ON \
  -C cmake.define.PYLLAMA_QUICK_FLAGS="-Xclang;-O0"
wheel=$(echo "$scratch"/*win_amd64.whl)

site=$target/Lib/site-packages
install() { "$host/python" -m pip install --quiet --no-compile --upgrade --target "$site" --only-binary :all: --platform win_amd64 "$@"; }
if ! cmp --silent pyproject.toml "$target/installed.toml"; then
  # pip reads markers as this machine would, so it has to be told of colorama.
  install "${wheel}[server]" colorama httpx hypothesis jinja2 openai pefile pyelftools pytest pytest-timeout
  cp pyproject.toml "$target/installed.toml"
fi
install --no-deps "$wheel"

# With the build's flags, zig has its runtimes already.
zig=$("$host/python" -c "import ziglang; print(ziglang.__path__[0])")/zig
flags=(-target x86_64-windows-gnu -O2 -s -fomit-frame-pointer)
# Rust's libraries need this of Windows, and Wine 8 lacks it.
"$zig" cc "${flags[@]}" -shared -x c - -o "$target/bcryptprimitives.dll" <<'END'
int SystemFunction036(void *, unsigned long);
__declspec(dllexport) int ProcessPrng(void *data, unsigned long long size) { return SystemFunction036(data, size); }
END

# Microsoft's own C runtime comes with that Python, and is used in place of Wine's.
export WINEPREFIX=$scratch/wine WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml,winedbg.exe=" LC_ALL=C.UTF-8
trap 'wineserver --kill || true' EXIT
wine winecfg /v win10

relay="Z:$target/python.exe Z:$PWD/ci/wine_compiler.py $zig"
export CC="$relay cc ${flags[*]}" CXX="$relay c++ ${flags[*]}"
export HOST_ZIG_CACHE=${ZIG_GLOBAL_CACHE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/zig}
export PYTHONSAFEPATH=1  # or it would import the checkout's unbuilt package
[ $# -gt 0 ] || set -- tests/windows tests/capi --ignore tests/capi/test_import.py \
  tests/bindings/kernels/test_{products,attention,delta_net,rows}.py \
  "tests/bindings/kernels/test_same_bits.py::test_in_traffic[dots1]" \
  tests/chat/test_constraints.py::test_no_grammar_or_schema_kills_or_hangs_the_process \
  tests/core/test_trials.py::test_what_would_abort_the_engine_is_an_error \
  tests/core/test_states.py::test_a_file_of_version_1_opens_in_this_release \
  tests/llm/test_conversations.py::test_a_file_of_version_1_opens \
  tests/cli/test_cli_{run,batch}.py tests/server/test_server_routes.py
# Under Wine, Python's streams must be pipes.
: | wine "$target/python.exe" -m pytest -p no:cacheprovider --basetemp "Z:$scratch/tests" "$@" 2>&1 | cat
