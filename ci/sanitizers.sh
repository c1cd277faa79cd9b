#!/usr/bin/env bash
# The tests of our C++ and of closing, under AddressSanitizer and UBSan. It needs Linux and GCC.
# Arguments, if any, go to pytest in place of that list.
set -euo pipefail
cd "$(dirname "$0")/.."
env=$PWD/.venv/sanitizers
reports=$env/reports

python build.py vendor
python -m venv "$env"
"$env/bin/pip" install --quiet 'pip>=25.1'
"$env/bin/pip" install --quiet --no-compile --group build \
  hypothesis jinja2 pytest pytest-timeout pyelftools transformers

# The flags give this build a workspace of its own. UBSan covers only the files that are ours to mend,
# and its vptr check would need the types that the libraries hide.
flags="-O1 -g1 -DNDEBUG -fno-omit-frame-pointer -fsanitize=address"
PATH=$env/bin:$PATH CFLAGS=$flags CXXFLAGS=$flags LDFLAGS=-fsanitize=undefined \
  pip install --verbose --no-compile --no-build-isolation --editable . -C cmake.build-type=None \
  -C cmake.define.PYLLAMA_OWN_FLAGS="-fsanitize=undefined,float-cast-overflow -fno-sanitize=vptr"

# Reports go to files, because some tests expect their child process to die, and would hide why it did.
# Python is not instrumented: it needs the runtime loaded first, and does not free all that it holds.
sanitized() {
  rm -rf "$reports" && mkdir "$reports"
  LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)" \
    ASAN_OPTIONS=log_path=$reports/asan:detect_leaks=0:allocator_may_return_null=1 \
    UBSAN_OPTIONS=log_path=$reports/ubsan:print_stacktrace=1:halt_on_error=1 \
    PYTHONMALLOC=malloc "$env/bin/python" "$@"
}

echo "A use after free must be reported"
sanitized - <<'PYTHON' || true
from pyllama.capi import lib

chain = lib.llama_sampler_chain_init(lib.llama_sampler_chain_default_params())
lib.llama_sampler_free(chain)
lib.llama_sampler_chain_n(chain)
PYTHON
grep --no-filename "SUMMARY.*heap-use-after-free" "$reports"/*

# The sanitizer holds on to freed memory, so the tests that watch it grow are left out. So are
# the real model and 64 spinning threads, which take minutes a test here and reach no other code.
(($#)) || set -- -k "not (are_flat or no_memory or stay_in_their_file or smollm2 or (number_of_threads and 64))" \
  tests/bindings/kernels tests/core/test_sampler.py tests/capi/test_{guards,engine_callbacks}.py \
  tests/core/test_{context,lifetime,settings,vocab}.py tests/runtime/test_stopping.py \
  tests/chat/test_{constraints,templates,tools}.py tests/chat/test_histories.py::test_each_roles_text_stays_text
status=0
# UBSan writes to stderr whatever it is told, and a capture of that descriptor would die with the test.
sanitized -m pytest --capture=sys "$@" || status=$?
if grep --recursive --no-filename "" "$reports"; then status=1; fi
exit $status
