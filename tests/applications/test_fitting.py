"""Defaults fit the free memory, and what cannot fit is refused with both numbers."""

import io
import json
import re
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from core.helpers import feed
from support import SMOLLM, TESTS, run_python
from tiny.files import new_path, write
from tiny_drafters import counting_model, eagle_head
from tiny_models import ARCHITECTURES, KINDS, N_EMBD, tiny_model

import pyllama as pl
from pyllama._base import checks, machine
from pyllama.cli import main
from pyllama.core.context import fitting, gauge
from pyllama.core.model import adapters
from pyllama.core.model.loading import Loader
from pyllama.core.model.model import loaded
from pyllama.core.model.settings import ContextSettings

MIB = 2**20
ON_CPU = {"gpu_layers": 0, "threads": 1}


def long_model(architecture="llama", **keywords):
    return tiny_model(architecture, vocab="test", n_ctx_train=131072, **keywords)


def need(path, **keywords):
    memory = pl.inspect(path, gpu_layers=0, **keywords).memory
    return memory.cache + memory.compute


def both_numbers(error):
    """In MiB."""
    size = r"([\d,.]+) (MiB|GiB)"
    found = re.search(f"needs {size} of memory, and {size} is free", str(error)).groups()
    return [
        float(n.replace(",", "")) * (1024 if unit == "GiB" else 1)
        for n, unit in (found[:2], found[2:])
    ]


@pytest.fixture
def leave(container):
    """Leaves so many bytes free under a container's limit."""
    return lambda free: container({"memory.max": 2**30, "memory.current": 2**30 - int(free)})


V1 = "5:cpu,cpuacct:/\n4:memory:/docker/abc\n0::/"


@pytest.mark.parametrize(
    ("files", "membership", "free"),
    [
        ({"memory.max": 900, "memory.current": 200}, "0::/", 700),
        ({"memory.max": 900, "memory.current": 950}, "0::/", 0),
        ({"memory.max": "max", "memory.high": 500, "memory.current": 200}, "0::/", 300),
        ({"memory.max": "max", "memory.current": 200}, "0::/", 10**6),
        ({"memory.max": 10**7, "memory.current": 200}, "0::/", 10**6),
        (
            {
                "memory.max": 900,
                "memory.current": 800,
                "memory.stat": "anon 100\nfile 700\nshmem 250\nactive_file 400\ninactive_file 50",
            },
            "0::/",
            550,
        ),
        (
            {
                "pod/memory.max": 900,
                "pod/memory.current": 800,
                "pod/app/memory.max": 700,
                "pod/app/memory.current": 100,
            },
            "0::/pod/app",
            100,
        ),
        (
            {
                "memory/memory.limit_in_bytes": 900,
                "memory/memory.usage_in_bytes": 800,
                "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 300",
            },
            V1,
            400,
        ),
    ],
    ids=["v2", "over", "high", "none", "above the host's", "file cache", "a parent's", "v1"],
)
def test_free_memory_is_the_least_of_the_hosts_and_each_groups(
    container, monkeypatch, files, membership, free
):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**6))
    container(files, membership)
    assert machine.free_memory() == free


def test_inspect_counts_the_cache():
    values = 2 * 4 * N_EMBD  # keys and values, in each of four layers
    for tokens in (4096, 2**24):  # the second is extrapolated
        memory = pl.inspect(long_model(), n_ctx=tokens, cache_type="f32", gpu_layers=0).memory
        assert memory.cache == pytest.approx(4 * values * tokens, rel=0.05)
        assert memory.by_device == {"CPU": memory.weights + memory.cache + memory.compute}


@pytest.mark.parametrize("kind", ["attention", "sliding", "hybrid"])
def test_a_default_llm_is_the_largest_that_fits(kind, leave):
    path = long_model(KINDS[kind])
    like_llm = {"n_seq": 4, "swa_full": False}
    small = need(path, n_ctx=2048, cache_tokens=2048, n_ubatch=128, **like_llm)
    leave(1.2 * (small + path.stat().st_size))
    with pytest.warns(RuntimeWarning, match="n_ctx=2048, cache_tokens=2048, n_ubatch=128"):
        llm = pl.LLM(path, **ON_CPU)
    with llm:
        assert (llm.n_ctx, llm.status().cache_tokens) == (2048, 2048)
        assert len(llm.complete([5, 6], max_tokens=2, ignore_eos=True).tokens) == 2


def test_the_pool_gives_way_before_the_length(leave):
    with pl.Model(long_model(), gpu_layers=0) as model:
        leave(1.3 * need(model.path, n_ctx=8192))
        with pytest.warns(RuntimeWarning, match="memory is short"):
            context = pl.Context(model, n_seq=4, threads=1)
        assert (context.n_ctx, context.cache_tokens) == (8192, 8192)


def test_a_recurrent_model_keeps_its_length_since_that_costs_nothing(leave):
    with pl.Model(long_model("mamba"), gpu_layers=0) as model:
        leave(1.02 * need(model.path))
        assert pl.Context(model, threads=1).n_ctx == 8192


def test_a_draft_models_cache_counts(leave):
    path, sizes = long_model(), {"parallel": 1, "n_ubatch": 128, **ON_CPU}
    leave(1.4 * need(path, n_ubatch=128))
    with pl.LLM(path, **sizes) as alone:
        assert alone.n_ctx == 8192
    with pytest.warns(RuntimeWarning, match="n_ctx=4096"):
        pl.LLM(path, draft=long_model(seed=1), **sizes).close()


def test_a_draft_heads_cache_counts(leave):
    path, head = counting_model("llama"), eagle_head()
    sizes = {"parallel": 1, "n_batch": 128, "n_ubatch": 128}
    weights, cache = path.stat().st_size + head.stat().st_size, 4096 * 2 * N_EMBD * 2
    all_else = need(path, n_batch=128, n_ubatch=128) + weights
    leave((all_else + 1.5 * cache) / 0.9)
    with pl.LLM(path, draft=head, **sizes, **ON_CPU) as llm:
        assert llm.n_ctx == 4096
    leave((all_else + 0.5 * cache) / 0.9)
    with pytest.warns(RuntimeWarning, match="n_ctx=2048"):
        pl.LLM(path, draft=head, **sizes, **ON_CPU).close()


@pytest.mark.filterwarnings("always:memory is short")
def test_an_adapter_is_loaded_before_the_sizes_are_chosen(monkeypatch, capsys):
    path, sizes = long_model(), {"parallel": 1, **ON_CPU}
    room = int(1.2 * (need(path) + path.stat().st_size))
    rank = room // 2 // (8 * N_EMBD)  # it takes half
    shapes = {"a": (rank, N_EMBD), "b": (N_EMBD, rank)}
    factors = {f"blk.0.attn_q.weight.lora_{side}": np.zeros(shapes[side], "f4") for side in shapes}
    keys = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"}
    lora = write(new_path("large.gguf"), keys, factors)

    def free():
        held = (each for each in adapters._opened if getattr(each, "path", None) == lora)
        return room - sum(each.weight_bytes for each in held if not each.closed)

    monkeypatch.setattr(machine, "free_memory", free)
    with pl.LLM(path, **sizes) as alone:
        assert alone.n_ctx == 8192
    with pytest.warns(RuntimeWarning, match="memory is short"):
        tuned = pl.LLM(path, adapters=lora, **sizes)
    with tuned:
        assert tuned.n_ctx < 8192
    flags = ["-m", str(path), "--gpu-layers=0", "--threads=1", "--lora", str(lora), "-n1"]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))
    assert main(["run", *flags, "Hi"]) == 0
    assert f"memory is short: using n_ctx={tuned.n_ctx}" in capsys.readouterr().err


def test_an_encoders_default_length_fits(leave):
    leave(1.5 * need(long_model(), n_ctx=1024, n_ubatch=1024, pooling="last"))
    with pytest.warns(RuntimeWarning, match="n_ctx=1024"):
        embedder = pl.Embedder(long_model(), pooling="last", **ON_CPU)
    with embedder:
        assert embedder.n_ctx == 1024
        assert embedder.embed(["some text"]).shape == (1, N_EMBD)


def test_checkpoints_take_a_share_of_what_is_left(leave):
    leave(40 * MIB)
    with pl.LLM(long_model("mamba"), **ON_CPU) as llm:
        assert llm._host.worker.scheduler.cache.allowance.size == 10 * MIB


def test_the_gpus_are_fitted_for_the_pool_that_was_asked_for():
    for sizes, tokens in [({"n_ctx": 300}, 600), ({"n_ctx": 300, "cache_tokens": 900}, 900)]:
        with pl.LLM(long_model(), **sizes, **ON_CPU) as llm:
            assert loaded(llm.model).settings["fit_tokens"] == tokens


@pytest.mark.parametrize("task", [pl.Context, pl.LLM, pl.Embedder])
def test_a_length_that_cannot_fit_gives_both_numbers(task, leave):
    pooling = {"pooling": "last"} if task is pl.Embedder else {}
    with pl.Model(long_model(), gpu_layers=0) as model:
        leave(20 * MIB)
        with pytest.raises(pl.BackendError) as raised:
            task(model, n_ctx=2**16, threads=1, **pooling)
    needed, free = both_numbers(raised.value)
    assert free == 20
    assert needed > 2**16 * 2 * 4 * N_EMBD * 2 / MIB


def test_a_default_that_cannot_fit_raises_and_does_not_warn(leave):
    with pl.Model(long_model(), gpu_layers=0) as model:
        leave(0)
        with pytest.raises(pl.BackendError, match=r"n_ctx=512.* 0.0 MiB is free"):
            pl.LLM(model)


def test_a_size_is_measured_once(leave, monkeypatch):
    shells, shell = [], Loader.shell
    with pl.Model(long_model(), gpu_layers=0) as model:
        leave(1.5 * need(model.path, n_seq=4, cache_tokens=16384))
        monkeypatch.setattr(Loader, "shell", lambda self: shells.append(self) or shell(self))
        for _ in range(2):
            pl.LLM(model, threads=1).close()
    assert len(shells) == 1


def test_a_model_whose_file_is_gone_is_fitted_by_an_estimate(leave, tmp_path):
    path = shutil.copy(long_model(), tmp_path / "brief.gguf")
    with pl.Model(path, gpu_layers=0) as model:
        path.unlink()
        leave(64 * MIB)
        with pytest.warns(RuntimeWarning, match="memory is short"):
            feed(pl.Context(model, threads=1), [5])
        with pytest.raises(pl.BackendError, match=r"64\.0 MiB is free"):
            pl.Context(model, n_ctx=2**20)


def test_weights_need_room_unless_they_are_mapped(model, leave):
    leave(10 * MIB)
    pl.Model(model.path, gpu_layers=0).close()
    with pytest.raises(pl.BackendError) as raised:
        pl.Model(model.path, gpu_layers=0, load_mode="none")
    needed, free = both_numbers(raised.value)
    assert free == 10 < model.weight_bytes / MIB < needed


def test_rows_of_logits_need_room(model, leave):
    with pl.Context(model, n_ctx=4096, threads=1) as context:
        leave(128 * MIB)
        with pytest.raises(pl.BackendError, match="4,000 rows of logits"):
            feed(context, [5] * 4000, output="all")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak of virtual memory")
def test_a_refusal_comes_before_any_allocation():
    script = """
        import re, sys, pyllama as pl

        def peak():
            with open("/proc/self/status") as status:
                return int(re.search(r"VmPeak:\\s*(\\d+)", status.read())[1]) // 1024

        model = pl.Model(sys.argv[1], gpu_layers=0)
        attempts = [
            (pl.Context, {"n_ctx": 2**30, "cache_type": "f32"}),
            (pl.LLM, {"n_ctx": 2**30, "cache_type": "f32"}),
            (pl.Embedder, {"n_ctx": 2**20, "pooling": "last"}),
        ]
        before = peak()
        for task, keywords in attempts:
            try:
                task(model, threads=1, **keywords)
            except pl.BackendError as error:
                print(error)
        print(peak() - before)
    """
    *messages, grown = run_python(script, long_model()).splitlines()
    assert [both_numbers(message)[0] >= 2**21 for message in messages] == [True] * 3
    assert int(grown) < 256


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_estimate_that_saves_measuring_is_never_too_low(architecture):
    path = tiny_model(architecture, vocab="none" if "wav" in architecture else "test")
    with pl.Model(path, gpu_layers=0) as model:
        for n_seq, pool, ubatch in [(1, 256, 256), (1, 4096, 512), (1, 4096, 1), (64, 256, 64)]:
            settings = {"n_ubatch": ubatch, "cache_type": "f32", "flash_attention": False}
            keywords = {"n_ctx": 256, "n_seq": n_seq, "cache_tokens": pool, **settings}
            checked = checks.checked(settings, ContextSettings)
            params = fitting.Blueprint(model, 256, n_seq, pool, checked).params()
            assert 0 < need(path, **keywords) <= gauge.at_most(model, params)


def resident(*arguments):
    script = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    return run_python(script, TESTS / "applications" / "resident.py", *arguments, timeout=280)


def assert_within_a_tenth(path, **keywords):
    seen = json.loads(resident("measure", path, json.dumps(keywords)))
    print(keywords, seen)
    assert seen["total"] == pytest.approx(seen["measured"], rel=0.1)
    assert min(seen["weights"], seen["cache"]) > 0.15 * seen["total"]  # so that both are tested
    return seen["kind"]


@pytest.mark.slow
def test_inspect_is_within_a_tenth_of_resident_memory(kind, tmp_path):
    resident("write", tmp_path, KINDS[kind])
    path = tmp_path / f"{KINDS[kind]}.gguf"
    sizes = {"n_seq": 256, "cache_tokens": 1024} if kind == "recurrent" else {"cache_tokens": 8192}
    keywords = {"n_ctx": 512, "cache_type": "f32", "swa_full": False, **sizes}
    assert assert_within_a_tenth(path, **keywords) == kind
    path.unlink()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "load_mode"), [("Q8_0", "mmap"), ("Q4_0", "none")])
def test_and_so_it_is_for_a_real_model(kind, load_mode, tmp_path):
    path = pl.inspect(SMOLLM).path
    if kind != "Q8_0":
        path = pl.quantize(path, tmp_path / "small.gguf", kind)
    assert_within_a_tenth(path, n_ctx=512, cache_tokens=4096, load_mode=load_mode)
