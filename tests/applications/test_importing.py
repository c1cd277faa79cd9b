"""Importing pyllama leaves the program as it was."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from capi.toolchain import SHARED, build
from capi.toolchain import run_python as run_isolated
from support import run_python
from tiny_models import tiny_model

import pyllama
from pyllama.capi import LIBRARY_DIR

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

DECOY = """
#include <unistd.h>
__attribute__((constructor)) static void announce(void) { write(1, "decoy ", 6); }
"""


@pytest.fixture
def trap(tmp_path):
    """A folder in which every name that the engine might look for is a library that speaks up."""
    decoy = build(tmp_path / "decoy.so", DECOY, *SHARED)
    (folder := tmp_path / "trap").mkdir()
    plugins = [f"libggml-{name}.so" for name in ("cpu", "cpu-x64", "cuda", "vulkan", "rpc", "blas")]
    for name in {*plugins, "libstdc++.so.6", *os.listdir(LIBRARY_DIR)}:  # noqa: PTH208
        shutil.copy(decoy, folder / name)
    return folder


def test_no_handler_thread_variable_or_output():
    script = """
        import ctypes, os, sys

        def state():
            with open("/proc/self/status") as status:
                lines = [line for line in status if line.startswith(("Sig", "Threads", "Cpus_"))]
            terminate = ctypes.CDLL("libstdc++.so.6")._ZSt13get_terminatev
            terminate.restype = ctypes.c_void_p
            return [line for line in lines if "SigQ" not in line], terminate(), dict(os.environ)

        before = state()
        import pyllama
        assert state() == before, (state(), before)
        assert "numpy" not in sys.modules

        import numpy  # whose BLAS starts threads of its own
        before = state()
        from pyllama import *
        assert state() == before, (state(), before)
    """
    assert run_python(script) == ""


def test_nothing_is_loaded_from_the_current_folder(trap, monkeypatch):
    script = """
        import sys, pyllama as pl
        pl.Model(sys.argv[1], gpu_layers=0)
        pl.devices()
        print("clean", end=" ", flush=True)
        pl.capi.lib.ggml_backend_load_all()  # the engine's own search
    """
    monkeypatch.setenv("GGML_BACKEND_PATH", "./libggml-cuda.so")
    assert run_python(script, tiny_model("llama", vocab="test"), cwd=trap).startswith("clean decoy")


def test_without_a_cpu_plugin_the_import_fails_and_looks_nowhere_else(trap, tmp_path):
    package = shutil.copytree(Path(pyllama.__file__).parent, tmp_path / "copy" / "pyllama")
    left_out = shutil.ignore_patterns("*ggml-cpu*", "kit", "converter")
    shutil.copytree(LIBRARY_DIR.parent, package / "capi", ignore=left_out, dirs_exist_ok=True)
    script = """
        try:
            import pyllama
        except ImportError as error:
            print(error)
    """
    # -S keeps an editable install's import hook from leading back to the real package.
    path = os.pathsep.join([str(package.parent), *filter(None, sys.path)])
    output = run_isolated(
        script, folder=trap, options=["-S"], env=os.environ | {"PYTHONPATH": path}
    )
    shutil.rmtree(package)
    assert output.startswith(f"{package / 'capi' / 'lib'} has no CPU plugin")
