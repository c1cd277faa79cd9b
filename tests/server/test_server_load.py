"""Queues, clients that leave, and work that must stay off the event loop."""

import asyncio
import contextlib
import http.client
import json
import socket

import httpx
import pytest
from serving import BRIEF, CHAT, HELLO, Directed, error_of, running
from support import Gate, wait_until

from pyllama.core.media.image import Image
from pyllama.core.text.vocab import Vocab
from pyllama.encoders.pooler import Pooler
from pyllama.server import bodies, create_app, listening

ENDLESS = {"messages": HELLO, "ignore_eos": True}


def sent(server, path=CHAT, **body):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    connection.request("POST", path, json.dumps(body))
    return contextlib.closing(connection)


@contextlib.contextmanager
def held(llm, at=0):
    llm.sampler = gate = Gate(at)
    try:
        yield gate
    finally:
        gate.open()


@pytest.mark.parametrize(("stream", "at"), [(False, 0), (True, 0), (True, 3)])
@pytest.mark.parametrize("n", [1, 6])
def test_a_disconnect_cancels_running_and_queued_choices(stream, at, n, server, llm):
    with held(llm, at) as gate:
        with sent(server, **ENDLESS, stream=stream, n=n) as connection:
            gate.wait()
            wait_until(lambda: len(llm.streams) == n)
            if at:
                with connection.getresponse() as response:
                    assert response.readline().startswith(b"data: ")
        assert [s.result().finish_reason for s in llm.streams] == ["cancelled"] * n


def test_a_disconnect_stops_an_encoder(server, monkeypatch):
    flags, gate, read = [], Gate(), Pooler.read

    def watch(self, texts, stop):
        flags.append(stop)
        gate(None, [])
        return read(self, texts, stop)

    monkeypatch.setattr(Pooler, "read", watch)
    with sent(server, "/v1/embeddings", input=["salt " * 200] * 4):
        gate.wait()
    wait_until(lambda: 'route="/v1/embeddings",status="499"' in server.http.get("/metrics").text)
    gate.open()
    assert server.post("/v1/embeddings", input="salt").status_code == 200
    assert len(flags) == 2


def test_two_hundred_clients_each_get_an_answer_or_a_429(llm):
    with running(create_app(llm, max_queue=16)) as server, contextlib.ExitStack() as clients:
        with held(llm):
            connections = [
                clients.enter_context(sent(server, **BRIEF, stream=index % 2 == 1))
                for index in range(200)
            ]
            wait_until(lambda: 'status="429"} 180.0' in server.http.get("/metrics").text)
            busy = server.post(CHAT, **BRIEF)
            assert (error_of(busy, 429)["type"], busy.headers["retry-after"]) == (
                "rate_limit_error",
                "1",
            )
            assert server.http.get("/health").status_code == 200
            assert server.post("/tokenize", content="a").status_code == 200
        statuses = [connection.getresponse().status for connection in connections]
        assert sorted(statuses) == [200] * (llm.parallel + 16) + [429] * 180


def test_health_overtakes_a_burst(llm):
    app = create_app(llm)

    async def burst():
        order = []
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(app), base_url="http://localhost"
        ) as client:

            async def ask(method, path):
                await client.request(method, path, content=b"{}")
                order.append(path)

            crowd = [asyncio.create_task(ask("POST", CHAT)) for _ in range(40)]
            await asyncio.sleep(0)
            crowd.pop(20).cancel()
            for _ in range(12):  # more turns than a request takes
                await asyncio.sleep(0)
            await asyncio.gather(ask("GET", "/health"), *crowd)
        return order

    for _ in range(2):  # an app may outlive a loop
        assert asyncio.run(burst()).index("/health") < 20


def test_choices_take_places_and_every_ending_frees_them(llm):
    def is_free():
        return server.post(CHAT, messages=[]).status_code == 400

    with running(create_app(llm, max_queue=0)) as server:
        with held(llm), sent(server, **BRIEF, n=llm.parallel + 1):
            wait_until(lambda: llm.streams)
            assert not is_free()
        wait_until(is_free)
        for fields, status in [({}, 200), ({"stream": True}, 200), ({"top_k": -2}, 400)] * 2:
            assert server.post(CHAT, **BRIEF, n=llm.parallel, **fields).status_code == status


def test_a_client_that_stops_reading_is_dropped(llm, monkeypatch):
    monkeypatch.setattr(bodies, "PATIENCE", 0.2)
    inbox = [{"type": "http.request", "body": json.dumps(ENDLESS | {"stream": True}).encode()}]
    scope = {"type": "http", "method": "POST", "path": CHAT, "headers": [], "query_string": b""}

    async def never(*message):
        await asyncio.Event().wait()

    async def receive():
        return inbox.pop() if inbox else await never()

    with held(llm, at=3):
        asyncio.run(create_app(llm)(scope, receive, never))
        assert llm.streams[0].result().finish_reason == "cancelled"


def test_a_shutdown_ends_what_outlasts_its_timeout(llm, monkeypatch):
    monkeypatch.setattr(listening, "_LAST_WORDS", 0.5)
    gate = Gate(at=1)

    def close():
        own.cancel()
        gate.open()
        own.close()

    with Directed(llm.model, parallel=1) as own, contextlib.ExitStack() as clients:
        own.say("a" * 9)
        say = own.sampler
        own.sampler = lambda *step: (say(*step), gate(*step))[0]
        with running(create_app(own), timeout=0, on_timeout=close) as server:
            silent = clients.enter_context(socket.create_connection(("127.0.0.1", server.port), 30))
            silent.sendall(b"POST /tokenize HTTP/1.1\r\nContent-Length: 9\r\n\r\n")
            streamed = clients.enter_context(sent(server, **ENDLESS, stream=True)).getresponse()
            queued = clients.enter_context(sent(server, **ENDLESS))
            wait_until(lambda: len(own.streams) == 2)
        with streamed, queued.getresponse() as refused:
            assert b"has been closed" in streamed.read().split(b"data: ")[-1]
            assert refused.status == 503
        assert silent.recv(1) == b""  # and no 408, for which it would have had to wait


def test_the_loop_neither_tokenizes_nor_decodes_nor_parses_much(server, monkeypatch):
    on_loop = {}

    def watch(owner, name):
        original = getattr(owner, name)

        def watched(*arguments, **keywords):
            on_loop.setdefault(name, set()).add(asyncio._get_running_loop() is not None)
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, watched)

    for owner, name in [(Vocab, "encode"), (Vocab, "decode"), (Image, "__init__")]:
        watch(owner, name)
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    server.post(CHAT, messages=[{"role": "user", "content": [image]}])
    server.post(CHAT, **BRIEF, stream=True)
    server.post("/v1/completions", prompt="Hi", echo=True, logprobs=1, max_tokens=1)
    server.post("/v1/embeddings", input="Hi")
    server.post("/v1/rerank", query="Hi", documents=["Ho"])
    server.post("/tokenize", content="Hi")
    server.post("/detokenize", tokens=[1])
    watch(bodies, "parse")
    server.post(CHAT, **BRIEF, user="a" * 2**16)
    assert on_loop == {name: {False} for name in ("encode", "decode", "__init__", "parse")}
