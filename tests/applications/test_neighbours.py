"""pyllama works in one process with torch, and with a stock build of the same engine."""

import json
import sys

import pytest
from support import EXACT, needs_torch, run_python
from tiny_models import tiny_model

import pyllama as pl
from pyllama._base import folders

pytestmark = pytest.mark.slow

# It goes through the trial's child process, the chat templates and a pool of threads.
ANSWER = f"""
import json, sys

def answer():
    import pyllama as pl
    with pl.LLM(sys.argv[1], n_ctx=64, **{EXACT | {"threads": None}}) as llm:
        return llm.chat("Hello", temperature=0, max_tokens=4).tokens
"""


@pytest.fixture
def expected(model):
    with pl.LLM(model, n_ctx=64, **EXACT) as llm:
        return llm.chat("Hello", temperature=0, max_tokens=4).tokens


@needs_torch
@pytest.mark.parametrize("modules", ["torch, pyllama", "pyllama, torch"])
def test_beside_torch(modules, expected):
    script = f"""{ANSWER}
import {modules}

def product():
    return (torch.ones(256, 256) @ torch.ones(256, 256)).sum().item()

print(json.dumps([product(), answer(), product()]))
"""
    seen = json.loads(run_python(script, tiny_model("llama"), timeout=280))
    assert seen == [256**3, expected, 256**3]


STOCK = f"""{ANSWER}
import ctypes

heard = []
listener = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(
    lambda level, text, _: heard.append(text)
)

def open_stock():
    stock = ctypes.CDLL(sys.argv[2], ctypes.RTLD_GLOBAL)
    stock.llama_log_set(listener, None)
    stock.llama_backend_init()
    return stock

def parameters_by_stock():
    from pyllama.capi import ffi

    def function(name, signature):
        return ffi.cast(signature, ctypes.cast(stock[name], ctypes.c_void_p).value)

    params = function("llama_model_default_params", "struct llama_model_params(*)(void)")()
    load = function("llama_model_load_from_file", "void *(*)(char *, struct llama_model_params)")
    return function("llama_model_n_params", "uint64_t(*)(void *)")(load(sys.argv[1].encode(), params))

if sys.argv[3] == "second":
    import pyllama
if sys.argv[3] != "never":
    stock = open_stock()
heard.clear()
seen = {{"tokens": answer(), "heard": len(heard)}}
with open("/proc/self/maps") as maps:
    seen["mapped"] = any("/libllama.so" in line or "/libggml-base.so" in line for line in maps)
if sys.argv[3] != "never":
    seen |= {{"parameters": parameters_by_stock(), "speaks": bool(heard)}}
print(json.dumps(seen))
"""


@pytest.fixture
def stock():
    commit = pl.system_info().commit[:7]
    built = sorted(folders.folder("peers").glob(f"{commit}-*/bin/libllama.so"))
    if not built or sys.platform != "linux":
        pytest.skip("there is no stock build: benchmarks/against_llama_bench.py makes one")
    return built[0]


@pytest.mark.parametrize("loaded", ["never", "first", "second"])
def test_beside_a_stock_build(stock, loaded, model, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(stock.parent))
    monkeypatch.setenv("PYLLAMA_CACHE", str(tmp_path))  # which has no record of a trial
    seen = json.loads(run_python(STOCK, model.path, stock, loaded))
    own = {} if loaded == "never" else {"parameters": model.n_params, "speaks": True}
    assert seen == {"tokens": expected, "heard": 0, "mapped": loaded != "never", **own}
