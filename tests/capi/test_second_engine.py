"""Another llama.cpp, loaded first and globally, supplies none of our functions and loses none."""

import json

import pytest

from . import elf
from .toolchain import LIBRARIES, PREFIX, SHARED, build, elf_only, run_python

pytestmark = elf_only

DECOY = """
#include <stdio.h>
#include <unistd.h>
int armed = 1;
static long call(const char *name) {
    if (!armed) return 12345;
    fprintf(stderr, "the decoy's %s was called\\n", name);
    _exit(1);
}
"""
# The work crosses every boundary: module to library, library to library, and plugin to library.
SCRIPT = """
    import ctypes, json, sys
    decoys = [ctypes.CDLL(path, ctypes.RTLD_GLOBAL) for path in sys.argv[1:]]
    from pyllama.capi import ffi, lib

    backend = lib.ggml_backend_init_by_type(lib.GGML_BACKEND_DEVICE_TYPE_CPU, ffi.NULL)
    model = lib.llama_model_load_from_file(b"absent.gguf", lib.llama_model_default_params())
    seen = {
        "backend": ffi.string(lib.ggml_backend_name(backend)).decode(),
        "buffer": lib.ggml_backend_buffer_get_size(lib.ggml_backend_alloc_buffer(backend, 256)),
        "model": bool(model),
        "projector": bool(
            lib.mtmd_init_from_file(b"absent.gguf", model, lib.mtmd_context_params_default())
        ),
    }
    ctypes.c_int.in_dll(decoys[0], "armed").value = 0
    print(json.dumps(seen | {"global": ctypes.CDLL(None).llama_max_devices()}))
"""


@pytest.fixture
def decoys(tmp_path):
    """Libraries with the stock SONAMEs. The first defines every function under its stock name."""
    names = {name.removeprefix(PREFIX) for name in elf.engine_exports() if name.startswith(PREFIX)}
    names |= {"ggml_backend_init", "ggml_backend_score"}
    functions = "".join(f'long {name}(void) {{ return call("{name}"); }}\n' for name in names)
    sonames = [f"lib{name}.so{version}" for name in LIBRARIES for version in ("", ".1")]
    sonames.append("libggml-cpu.so")
    sources = [DECOY + functions] + ["int nothing;"] * (len(sonames) - 1)
    return [
        build(tmp_path / soname, source, *SHARED, f"-Wl,-soname,{soname}")
        for soname, source in zip(sonames, sources, strict=True)
    ]


def test_both_engines_keep_their_own_functions(decoys, tmp_path):
    seen = json.loads(run_python(SCRIPT, *decoys, folder=tmp_path))

    assert seen == {
        "backend": "CPU",
        "buffer": 256,
        "model": False,
        "projector": False,
        "global": 12345,
    }
