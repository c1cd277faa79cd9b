"""What real clients send, and what they need to hear."""

import json
import math
import shutil
import socket

import pytest
from serving import BRIEF, CHAT, HELLO, WEATHER, Directed, calling, chat_file, error_of, running
from support import Gate
from tiny_models import tiny_model

from pyllama.server import create_app, exchange, listening


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": -1},
        {"top_k": -1, "seed": -1, "penalty_last_n": -1},
        {"stop": ""},
        {"stop": ["", "never"], "grammar": ""},
    ],
    ids=str,
)
def test_other_servers_ways_to_say_none(server, llm, fields):
    llm.say("Hello there")
    [choice] = server.post(CHAT, messages=HELLO, **fields).json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Hello there", "stop")


@pytest.mark.parametrize("added", [{"reasoning": "Hm."}, {"provider_specific_fields": {"a": 1}}])
def test_a_reply_comes_back_with_what_the_client_added(server, added):
    messages = [*HELLO, {"role": "assistant", "content": "Hi", **added}, *HELLO]
    assert server.post(CHAT, messages=messages, max_tokens=1).status_code == 200


def test_its_own_cut_off_call_comes_back(server, llm):
    llm.say(*calling("Llanfairpwllgwyngyll"))
    asked = {"messages": HELLO, "tools": [WEATHER], "thinking": False}
    whole = server.post(CHAT, **asked).json()["usage"]["completion_tokens"]
    cut = server.post(CHAT, max_tokens=whole - 12, **asked).json()["choices"][0]["message"]
    [call] = cut["tool_calls"]
    with pytest.raises(json.JSONDecodeError):
        json.loads(call["function"]["arguments"])
    result = {"role": "tool", "tool_call_id": call["id"], "content": "That was no JSON."}
    assert server.post(CHAT, **asked | {"messages": [*HELLO, cut, result]}).status_code == 200


@pytest.mark.parametrize(
    ("sent", "read"),
    [
        (r"a\ud83d", "a\ufffd"),
        (r"\ude00\ud83d\ude00", "\ufffd😀"),
        (r"\\ud83d\ud83d", "\\ud83d\ufffd"),
    ],
)
def test_half_an_emoji(server, sent, read):
    response = server.http.post(
        "/v1/completions",
        content=f'{{"prompt": "{sent}", "echo": true, "max_tokens": 0}}',
        headers={"content-type": "application/json"},
    )
    assert response.json()["choices"][0]["text"] == read


def test_a_container_reaches_its_host(server):
    for host, status in [("host.docker.internal:8000", 200), ("docker.internal.example", 403)]:
        assert server.http.get("/v1/models", headers={"host": host}).status_code == status


def test_an_echo_has_an_entry_for_the_token_that_ends_the_text(server, llm):
    asked = {"prompt": "Hi there", "echo": True, "logprobs": 1, "max_tokens": 1}
    going_on = server.post("/v1/completions", **asked).json()["choices"][0]["logprobs"]
    llm.say()
    [choice] = server.post("/v1/completions", **asked).json()["choices"]
    *prompt, last = choice["logprobs"]["token_logprobs"]
    assert (choice["text"], choice["finish_reason"]) == ("Hi there", "stop")
    assert prompt[1:] == pytest.approx(going_on["token_logprobs"][1:-1], abs=1e-3)
    assert -math.inf < last < 0


@pytest.mark.parametrize(("streamed", "sign"), [(True, b": ping\n\n"), (False, b"\n")])
def test_it_speaks_before_the_first_token(server, llm, monkeypatch, streamed, sign):
    monkeypatch.setattr(exchange, "PING_SECONDS", 0.02)
    monkeypatch.setattr(exchange, "DOCUMENT_SECONDS", 0.05)
    llm.sampler = gate = Gate()
    with server.http.stream("POST", CHAT, json=BRIEF | {"stream": streamed}) as response:
        try:
            first = next(parts := response.iter_raw())
        finally:
            gate.open()
        body = first + b"".join(parts)
    assert first.startswith(sign)
    assert body.endswith(b"[DONE]\n\n") if streamed else json.loads(body)["choices"]


def test_an_overflow_is_told_in_openais_words(server):
    error = error_of(server.post("/v1/completions", prompt="word " * 2000), 400)
    assert "maximum context length is 1024 tokens" in error["message"]


def test_a_server_may_truncate_for_clients_that_cannot_ask(server, served_models):
    long = "tide gate " * 2000
    error_of(server.post("/v1/embeddings", input=long), 400)
    expected = server.post("/v1/embeddings", input=long, truncate=True).json()["data"]
    with running(create_app(**served_models, truncate=True)) as lenient:
        assert lenient.post("/v1/embeddings", input=long).json()["data"] == expected
        assert lenient.post("/v1/rerank", query="tide", documents=[long]).status_code == 200
        error_of(lenient.post("/v1/embeddings", input=long, truncate=False), 400)


def test_health_and_requests_say_when_the_model_was_overwritten(tmp_path):
    path = shutil.copyfile(chat_file(), tmp_path / "model.gguf")
    with Directed(path) as llm, running(create_app(llm)) as server:
        assert server.http.get("/health").status_code == 200
        with path.open("r+b") as file:
            file.seek(-4096, 2)
            file.write(bytes(4096))
        assert "has changed" in error_of(server.http.get("/health"), 503)["message"]
        assert "has changed" in error_of(server.post(CHAT, **BRIEF), 500)["message"]


def waiting_callers(listener, count=5):
    callers = [socket.create_connection(listener.getsockname(), 60) for _ in range(count)]
    for caller in callers:
        caller.sendall(b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n")
    return callers


def status_of(caller):
    with caller, caller.makefile("rb") as answer:
        return int(answer.readline().split()[1])


def test_those_who_have_connected_are_answered_at_a_stop(llm):
    with listening.listen("127.0.0.1", 0) as listener:
        server, callers = listening.Server(create_app(llm), 60, lambda: None), []

        async def stop_as_they_arrive():
            callers.extend(waiting_callers(listener))

        server.main_loop = stop_as_they_arrive
        server.run([listener])
    assert list(map(status_of, callers)) == [200] * 5


def test_or_told_that_it_never_started():
    with listening.listen("127.0.0.1", 0) as listener:
        callers = waiting_callers(listener)
    assert list(map(status_of, callers)) == [503] * 5


def test_suffix(server):
    assert (
        "fill-in-the-middle"
        in error_of(server.post("/v1/completions", prompt="a", suffix="b"), 400)["message"]
    )
    assert server.post("/v1/completions", prompt="a", suffix="", max_tokens=1).status_code == 200
    markers = dict.fromkeys(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], "control")
    with (
        Directed(tiny_model("llama", extra_tokens=markers)) as coder,
        running(create_app(coder)) as editor,
    ):
        for suffix in ("", "b"):
            fields = {"prompt": "a", "suffix": suffix, "max_tokens": 3, "temperature": 0}
            [choice] = editor.post("/v1/completions", **fields).json()["choices"]
            assert choice["text"] == coder.complete(**fields).text


def test_confidence_a_timeout_and_the_librarys_own_queue(server, llm):
    asked = {"messages": HELLO, "choices": ["yes", "no"], "confidence": True, "thinking": False}
    assert 0 < server.post(CHAT, **asked).json()["choices"][0]["confidence"][""] < 1
    with Directed(llm.model, parallel=1, max_queue=0) as small, running(create_app(small)) as busy:
        small.sampler = gate = Gate()
        assert (
            error_of(busy.post(CHAT, timeout=0.05, priority=1, **BRIEF), 408)["code"] == "timeout"
        )
        with small.stream_chat("Hi"):
            error_of(busy.post(CHAT, **BRIEF), 429)
        gate.open()
