"""Awaiting a stream or a turn, so that a route can refuse a request before it sends a status."""

import asyncio

import pytest
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse, StreamingResponse
from starlette.routing import Route
from starlette.testclient import TestClient
from support import EXACT, Gate

import pyllama as pl
from pyllama.llm import prepare

GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}
STARTS = {
    "chat": pl.LLM.stream_chat,
    "complete": pl.LLM.stream_complete,
    "turn": lambda llm, text, **options: llm.conversation().stream(text, **options),
}
pytestmark = [
    pytest.mark.timeout(60),
    pytest.mark.parametrize("start", STARTS.values(), ids=list(STARTS)),
]


def test_a_route_answers_400_or_streams_the_whole_reply(llm, start):
    async def route(request):
        body = await request.json()
        try:
            stream = await start(llm, body.pop("text"), **body, **GREEDY)
        except (pl.ContextFullError, pl.InvalidArgumentError) as error:
            return PlainTextResponse(str(error), 400)
        return StreamingResponse(chunk.text async for chunk in stream)

    with TestClient(Starlette(routes=[Route("/", route, methods=["POST"])])) as client:
        long, bad, good = (
            client.post("/", json=body)
            for body in ({"text": "word " * 600}, {"text": "Hi", "regex": "("}, {"text": "Hi"})
        )
    assert [each.status_code for each in (long, bad, good)] == [400, 400, 200]
    assert "n_ctx is 512" in long.text
    assert good.text == start(llm, "Hi", **GREEDY).result().text


def test_it_is_accepted_while_it_is_still_queued(model, start):
    async def behind(gate):
        try:
            stream = start(llm, "Hi", **GREEDY)
            assert await asyncio.wait_for(stream, 20) is await stream is stream
            assert [request.state for request in llm.status().requests] == ["generating", "queued"]
            with pytest.raises(pl.QueueFullError):
                await start(llm, "Ho")
        finally:
            gate.open()
        reply = await stream.aresult()
        assert await stream is stream
        return reply

    with pl.LLM(model, n_ctx=64, parallel=1, max_queue=1, **EXACT) as llm:
        first = llm.stream_complete("First", sampler=(gate := Gate()), **GREEDY)
        gate.wait()
        assert asyncio.run(behind(gate)).finish_reason == first.result().finish_reason == "length"


def test_a_refusal_is_raised_again_by_a_reader(llm, start):
    async def refused():
        stream = start(llm, "word " * 600)
        for wait in (lambda: stream, lambda: stream, stream.aresult):
            with pytest.raises(pl.ContextFullError):
                await wait()

    asyncio.run(refused())


def test_cancelling_the_wait_cancels_the_request(llm, start, monkeypatch):
    gate, require_room = Gate(), prepare.require_room
    monkeypatch.setattr(prepare, "require_room", lambda *a: gate(None, ()) or require_room(*a))

    async def given_up():
        waiting = asyncio.ensure_future(stream := start(llm, "Hi"))
        await asyncio.to_thread(gate.wait)
        try:
            assert waiting.cancel()
            await asyncio.wait([waiting])
            assert llm.status().requests == []
        finally:
            gate.open()
        assert "cancelled" in repr(stream).lower()

    asyncio.run(given_up())
