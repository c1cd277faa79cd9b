"""Several chat models behind one server, and the pool that holds them."""

import asyncio
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from serving import BRIEF, CHAT, HELLO, Running, error_of, running
from support import EXACT, Gate, wait_until
from tiny_models import tiny_model

import pyllama as pl
from pyllama._base import machine
from pyllama.server import create_app

GREEDY = {"max_tokens": 4, "temperature": 0}


def sources():
    return {name: tiny_model("llama", seed=seed) for seed, name in enumerate("abc")}


def pool_of(**settings):
    return pl.LLMPool(sources(), n_ctx=128, **EXACT, **settings)


def test_each_is_served_by_name_and_loaded_on_demand():
    with pool_of() as pool, running(create_app(pool)) as server:
        assert [model["id"] for model in server.http.get("/v1/models").json()["data"]] == [*"abc"]
        assert server.http.get("/health").status_code == 200 and not pool.loaded
        for name in "ba":
            body = server.post(CHAT, model=name, messages=HELLO, **GREEDY).json()
            with pl.LLM(sources()[name], n_ctx=128, **EXACT) as alone:
                assert body["choices"][0]["message"]["content"] == alone.chat(HELLO, **GREEDY).text
        assert server.post(CHAT, **BRIEF).json()["model"] == "a"
        for name in ("gpt-4o", str(sources()["c"])):
            assert (
                error_of(server.post(CHAT, model=name, **BRIEF), 404)["code"] == "model_not_found"
            )
        assert (
            error_of(server.post("/v1/messages", model="d", **BRIEF), 404)["type"]
            == "not_found_error"
        )
        assert [*pool.loaded] == ["a", "b"]


def test_an_idle_model_goes_but_never_under_a_request():
    gate = Gate()
    with pool_of(idle_timeout=0.05) as pool:
        with pool.lease("a") as leased:
            with pool.lease("b") as llm:
                stream = llm.stream_complete([1], sampler=gate, max_tokens=1)
            with pool.lease("c"):
                pass
            wait_until(lambda: [*pool.loaded] == ["a", "b"])
            gate.open()
            assert stream.result().finish_reason == "length"
            wait_until(lambda: llm.closed)
            assert leased.complete([1], max_tokens=1).tokens
        wait_until(lambda: leased.closed)


def test_when_memory_is_short_the_longest_idle_goes(monkeypatch):
    with pool_of() as pool:
        one = pl.inspect(sources()["a"], n_ctx=128, n_seq=2, **EXACT).memory.total
        real = machine.free_memory
        monkeypatch.setattr(machine, "free_memory", lambda: real() if len(pool.loaded) < 2 else one)
        for name in "abac":
            with pool.lease(name):
                pass
        assert [*pool.loaded] == ["a", "c"]
        with pool.lease("a"), pool.lease("b"):
            assert [*pool.loaded] == ["a", "b"]


def test_many_clients_while_models_come_and_go():
    def ask(index):
        return server.post(CHAT, model="abc"[index % 3], stream=index % 2 == 0, **BRIEF)

    with pool_of(idle_timeout=0) as pool, running(create_app(pool)) as server:
        with ThreadPoolExecutor(6) as clients:
            answers = list(clients.map(ask, range(30)))
        assert all(each.status_code == 200 and '"error"' not in each.text for each in answers)
        wait_until(lambda: not pool.loaded)


def test_a_lease_that_is_cancelled_while_it_loads_holds_nothing():
    gate = Gate()

    async def main():
        async def use():
            async with pool.alease("a"):
                pass

        task = asyncio.create_task(use())
        await asyncio.to_thread(gate.wait)
        task.cancel()
        await asyncio.wait([task])

    with pool_of(idle_timeout=0.1, on_load=lambda llm: gate(None, [])) as pool:
        asyncio.run(main())
        gate.open()
        wait_until(lambda: pool.loaded)
        wait_until(lambda: not pool.loaded)


def test_a_model_that_does_not_load_harms_no_other(tmp_path):
    gone = shutil.copy(sources()["b"], tmp_path / "gone.gguf")
    with (
        pl.LLMPool({"a": sources()["a"], "b": gone}, n_ctx=64) as pool,
        running(create_app(pool)) as server,
    ):
        gone.unlink()
        assert "gone" not in error_of(server.post(CHAT, model="b", **BRIEF), 500)["message"]
        assert server.post(CHAT, model="a", **BRIEF).status_code == 200
    with pytest.raises(pl.ClosedError), pool.lease("a"):
        pass


def test_the_command(tmp_path):
    flags = [
        "--port",
        "0",
        "--n-ctx",
        "64",
        "--idle-timeout",
        "9",
        "--api-key",
        "k",
        "--api-key",
        "l",
    ]
    for name, path in sources().items():
        flags += ["-m", shutil.copy(path, tmp_path / f"{name}.gguf")]
    command = [sys.executable, "-m", "pyllama", "serve", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            server = Running(process.stderr.readline().split()[-1], 0)
            with server.http:
                server.http.headers["x-api-key"] = "l"
                assert server.post(CHAT, model="c", **BRIEF).json()["model"] == "c"
        finally:
            process.terminate()
    assert process.returncode == 0
