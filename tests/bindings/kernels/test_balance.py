"""Work divides evenly among 64 threads. Tasks are only counted, so any machine will do."""

import ctypes
import heapq
import shlex
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from graphs import Graph, needs_kernels
from support import TESTS, UPSTREAM

from pyllama.core.native import engine

pytestmark = needs_kernels
THREADS = 64


@pytest.fixture(scope="module")
def planner(tmp_path_factory):
    library = tmp_path_factory.mktemp("balance") / "balance.so"
    folders = [
        TESTS.parent / "bindings/kernels",
        *(UPSTREAM / f for f in ("ggml/include", "include", "src")),
    ]
    command = [
        *shlex.split(sysconfig.get_config_var("CXX")),
        "-std=c++17",
        "-DNDEBUG",
        "-shared",
        "-fPIC",
    ]
    command += [f"-I{folder}" for folder in folders]
    subprocess.run([*command, Path(__file__).with_name("balance.cpp"), "-o", library], check=True)
    return ctypes.CDLL(str(library))


def efficiency(tasks_of, op, tokens):
    """The share of the threads' time that is work, if each takes the next task when it is free."""
    costs, ends = np.zeros(2**16), [0.0] * THREADS
    count = tasks_of(
        ctypes.c_void_p(engine.address(op)), THREADS, 16 if tokens <= 8 else 32, costs.ctypes
    )
    for cost in costs[:count]:
        heapq.heapreplace(ends, ends[0] + cost)
    return sum(ends) / THREADS / max(ends)


@pytest.mark.parametrize("tokens", [1, 8, 64, 512])
@pytest.mark.parametrize("rows", [1024, 2560, 4096, 9728, 151936])
def test_dense_products(planner, rows, tokens):
    with Graph() as graph:
        weights, inputs = (
            graph.tensor(np.zeros((n, 32), "f4")) for n in (rows, min(tokens, 2**25 // rows))
        )
        assert efficiency(planner.product_tasks, graph.op("mul_mat", weights, inputs), tokens) > 0.8


@pytest.mark.parametrize("tokens", [1, 8, 512])
def test_experts_however_unevenly_they_are_chosen(planner, tokens):
    rng, odds = np.random.default_rng(0), 1 / np.arange(1, 129)
    choices = np.int32([rng.choice(128, 8, False, odds / odds.sum()) for _ in range(tokens)])
    with Graph() as graph:
        arrays = np.zeros((128, 768, 32), "f4"), np.zeros((tokens, 1, 32), "f4"), choices
        assert (
            efficiency(
                planner.product_tasks, graph.op("mul_mat_id", *map(graph.tensor, arrays)), tokens
            )
            > 0.8
        )


@pytest.mark.parametrize(
    ("tokens", "keys"), [(1, 4096), (1, 9000), (16, 8192), (512, 512), (512, 8192)]
)
@pytest.mark.parametrize("key_heads", [4, 8])
def test_attention(planner, tokens, keys, key_heads):
    mask = np.where(np.arange(keys - tokens, keys)[:, None] >= np.arange(keys), 0, -np.inf)
    with Graph() as graph:
        cache = graph.tensor(np.zeros((key_heads, keys, 4), "f2"))
        queries = graph.tensor(np.zeros((32, tokens, 4), "f4"))
        op = graph.op(
            "flash_attn_ext", queries, cache, cache, graph.tensor(mask.astype("f2")), 1.0, 0.0, 0.0
        )
        assert efficiency(planner.attention_tasks, op, tokens) > 0.7
