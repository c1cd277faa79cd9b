"""Each request is counted, logged and traced once, however it ends, and without its text."""

import asyncio
import contextvars
import logging
import math
import random
import threading
import time

import pytest
from chat.formats import weather
from encoders.tiny_heads import bert, bert_head
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as names
from opentelemetry.semconv.attributes.error_attributes import ERROR_TYPE
from prometheus_client import CollectorRegistry
from server.serving import BRIEF, CHAT, running
from support import EXACT, Gate, run_python, wait_until

import pyllama as pl
from pyllama.capi import _log
from pyllama.prometheus import Collector
from pyllama.server import create_app
from pyllama.testing import call, reply, scripted

LOGGER = logging.getLogger("pyllama.requests")


@pytest.fixture
def logged(caplog):
    caplog.set_level(logging.DEBUG)
    return lambda: [record.pyllama for record in caplog.records if record.name == LOGGER.name]


@pytest.fixture
def spans(monkeypatch):
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return exporter.get_finished_spans


def test_a_record_has_the_replys_figures(llm, logged):
    llm.complete("A long enough start", max_tokens=1)
    stream = llm.stream_complete("A long enough start", max_tokens=3, ignore_eos=True)
    list(stream), stream.result(), stream.cancel()
    usage, timings = stream.result().usage, stream.result().timings
    assert usage.cached_tokens and logged()[1:] == [
        {
            "id": stream.id,
            "operation": "text_completion",
            "model": llm.model.path.stem,
            "outcome": "length",
            "error": None,
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "completion_tokens": 3,
            "queue_seconds": timings.queue,
            "prompt_seconds": timings.prompt,
            "generation_seconds": timings.generation,
        }
    ]


def test_every_way_to_end_is_told_once(model, logged):
    with pl.LLM(model, n_ctx=64, parallel=1, max_queue=1, **EXACT) as llm:
        with pytest.raises(pl.ContextFullError):
            llm.complete("word " * 100)
        with pytest.raises(pl.ContextFullError):
            asyncio.run(llm.acomplete("word " * 100))
        unread = llm.stream_complete("Hi", max_tokens=1, sampler=(gate := Gate()), ignore_eos=True)
        gate.wait()
        with pytest.raises(pl.RequestTimeoutError):
            llm.complete("Hi", timeout=0.01)
        with llm.stream_complete("Hi"), pytest.raises(pl.QueueFullError):
            llm.complete("Hi")
        gate.open()
        wait_until(lambda: llm.metrics().requests == 6)
        del unread
        wait_until(lambda: len(logged()) == 6)
        llm.score("Hi", [" a", " b"])
        asyncio.run(llm.alogprobs([1, 400, 500]))
    assert [each["error"] or each["outcome"] for each in logged()] == [
        *["ContextFullError"] * 2,
        *["RequestTimeoutError", "QueueFullError", "cancelled", "length"],
        *["stop"] * 3,
    ]
    metrics = llm.metrics()
    assert (metrics.requests, metrics.failed, metrics.cancelled) == (9, 4, 1)
    assert metrics.completion_tokens == metrics.first_tokens[math.inf] == 1


def test_a_refusal_is_told_when_it_is_awaited(logged):
    async def main(llm):
        stream = llm.stream_chat("Hi")
        with pytest.raises(pl.QueueFullError):
            await stream
        assert [each["error"] for each in logged()] == ["QueueFullError"]

    with scripted([pl.QueueFullError("busy")]) as llm:
        asyncio.run(main(llm))


def test_the_metrics_are_the_sum_of_the_records_in_any_traffic(logged):
    def use(seed):
        chance = random.Random(seed)
        for _ in range(25):
            stream = llm.stream_complete("x" * chance.randint(1, 40))
            chance.choice([stream.result, stream.cancel, stream.__next__, llm.metrics])()

    with scripted(lambda request: request.prompt, n_ctx=256) as llm:
        threads = [threading.Thread(target=use, args=[seed]) for seed in range(4)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    metrics, records = llm.metrics(), logged()
    assert metrics.requests == len({each["id"] for each in records}) == len(records) == 100
    assert metrics.cancelled == sum(each["outcome"] == "cancelled" for each in records) > 0
    for name in ("prompt_tokens", "cached_tokens", "completion_tokens", "generation_seconds"):
        assert getattr(metrics, name) == pytest.approx(sum(each[name] for each in records))


def test_debug_has_one_record_for_each_request_and_no_text(logged, caplog, spans):
    script = [reply("secret", call("weather", city="secret")), ValueError("secret"), "secret"]
    with scripted(script) as llm:
        caplog.clear()
        llm.chat("secret", tools=[weather], stop="secret!", cache_salt="secret")
        with pytest.raises(ValueError):
            llm.chat("secret")
        llm.chat("secret", tools=[weather], template="chatml")
        assert [record.name for record in caplog.records] == [LOGGER.name] * 3
    assert [each["outcome"] for each in logged()] == ["tool_calls", "error", "stop"]
    told = [*map(vars, caplog.records), *(span.to_json() for span in spans())]
    assert len(spans()) == 3 and "secret" not in repr(told)


def test_the_engines_chatter_is_below_debug_and_quotes_no_reply(llm, caplog):
    caplog.set_level(5, "pyllama.engine")
    llm.complete("Hi", max_tokens=2)
    _log.receive(3, "common_chat_peg_parse: unparsed peg-native output: secret\nsecret\n")
    assert len(caplog.records) > 1 and {record.levelno for record in caplog.records} == {5}
    assert "unparsed" in caplog.text and "secret" not in caplog.text


def test_a_handler_runs_in_the_reader_with_the_callers_context_and_may_fail(logged, capsys):
    user, seen = contextvars.ContextVar("user"), []

    def look(record):
        seen.append((user.get(None), threading.current_thread()))
        raise RuntimeError("a broken filter")

    with scripted(["Hi"]) as llm, pytest.MonkeyPatch.context() as patch:
        patch.setattr(LOGGER, "filters", [look])
        user.set("Ada")
        stream = llm.stream_chat("Hi")
        user.set("Bo")
        assert stream.result().text == "Hi"
    assert seen == [("Ada", threading.current_thread())]
    assert "a broken filter" in capsys.readouterr().err


def test_a_span_keeps_to_the_conventions(spans):
    numbers = {"temperature": 0, "top_p": 0.5, "frequency_penalty": 1, "presence_penalty": 2}
    with scripted([12, pl.EngineError()]) as llm:
        before = time.time_ns()
        with trace.get_tracer("app").start_as_current_span("handler") as parent:
            stream = llm.stream_chat("Hi", schema=int, max_tokens=9, seed=1, top_k=3, **numbers)
        answer = stream.result()
        with pytest.raises(pl.EngineError):
            llm.complete("Hi")
    _, span, failed = spans()
    assert (span.name, span.kind) == ("chat scripted", trace.SpanKind.INTERNAL)
    assert span.parent.span_id == parent.get_span_context().span_id and failed.parent is None
    assert before - 1e6 < span.start_time < span.end_time < time.time_ns()
    assert (span.end_time - span.start_time) / 1e9 == pytest.approx(answer.timings.total, abs=1e-6)
    assert dict(span.attributes) == {
        names.GEN_AI_OPERATION_NAME: names.GenAiOperationNameValues.CHAT.value,
        names.GEN_AI_PROVIDER_NAME: "pyllama",
        names.GEN_AI_OUTPUT_TYPE: names.GenAiOutputTypeValues.JSON.value,
        names.GEN_AI_REQUEST_MODEL: "scripted",
        names.GEN_AI_REQUEST_MAX_TOKENS: 9,
        names.GEN_AI_REQUEST_SEED: 1,
        names.GEN_AI_REQUEST_TEMPERATURE: 0,
        names.GEN_AI_REQUEST_TOP_K: 3,
        names.GEN_AI_REQUEST_TOP_P: 0.5,
        names.GEN_AI_REQUEST_FREQUENCY_PENALTY: 1,
        names.GEN_AI_REQUEST_PRESENCE_PENALTY: 2,
        names.GEN_AI_RESPONSE_FINISH_REASONS: ("stop",),
        names.GEN_AI_RESPONSE_TIME_TO_FIRST_CHUNK: answer.timings.queue + answer.timings.prompt,
        names.GEN_AI_USAGE_INPUT_TOKENS: answer.usage.prompt_tokens,
        names.GEN_AI_USAGE_CACHE_READ_INPUT_TOKENS: 0,
        names.GEN_AI_USAGE_OUTPUT_TOKENS: 2,
    }
    assert failed.name == f"{names.GenAiOperationNameValues.TEXT_COMPLETION.value} scripted"
    assert (failed.attributes[ERROR_TYPE], failed.status.is_ok) == ("EngineError", False)


def test_encoders_are_watched_too(logged, spans):
    texts, registry = ["one tide", "two gates"], CollectorRegistry()
    with pl.Embedder(bert(), **EXACT) as embedder, pl.Reranker(bert_head(), **EXACT) as reranker:
        embedder.embed(texts), asyncio.run(reranker.arank("tide", texts))
        with pytest.raises(pl.ContextFullError):
            embedder.embed("word " * 9000)
        counts = [embedder.count_tokens(texts), reranker.count_tokens("tide", texts)]
    registry.register(Collector(embedder, reranker, embedder))
    value = registry.get_sample_value
    assert [each["prompt_tokens"] for each in logged()] == [*counts, 0]
    assert [value("pyllama_tokens_total", {"kind": k}) for k in ("embedding", "rerank")] == counts
    assert value("pyllama_model_requests_total", {"outcome": "failed"}) == 1
    assert spans()[0].name.split()[0] == names.GenAiOperationNameValues.EMBEDDINGS.value


def test_an_encoders_totals_are_the_sum_of_its_records_however_calls_end(logged):
    def interrupt(fraction):
        raise KeyboardInterrupt

    with pl.Embedder(bert(), **EXACT) as embedder:
        for count in range(70):  # more than are summed at once
            embedder.embed("tide " * (count % 5 + 1))
        with pytest.raises(KeyboardInterrupt):
            embedder.embed("tide", progress=interrupt)
        with pytest.raises(pl.ContextFullError):
            embedder.embed("word " * 9000)
    metrics, records = embedder.metrics(), logged()
    endings = [(each["outcome"], each["error"]) for each in records[-3:]]
    assert endings == [("stop", None), ("cancelled", None), ("error", "ContextFullError")]
    assert (metrics.requests, metrics.cancelled, metrics.failed) == (72, 1, 1)
    assert len({each["id"] for each in records}) == 72
    for name in ("prompt_tokens", "queue_seconds", "prompt_seconds"):
        assert getattr(metrics, name) == pytest.approx(sum(each[name] for each in records))
        assert getattr(metrics, name) > 0


def test_the_server_counts_direct_calls_and_its_own_once(logged):
    with scripted(["direct", "served"]) as llm, running(create_app(llm)) as server:
        llm.chat("Hi")
        server.post(CHAT, **BRIEF)
        text = server.http.get("/metrics").text
    assert 'pyllama_tokens_total{kind="completion"} 7.0' in text and len(logged()) == 2
    assert 'pyllama_first_token_seconds_bucket{le="+Inf"} 2.0' in text


@pytest.mark.parametrize("fields", [{}, {"n": 2}, {"stream": True}, {"user": "x" * 50_000}])
def test_a_served_request_has_its_middlewares_context(logged, monkeypatch, fields):
    user, seen = contextvars.ContextVar("user"), []

    async def signed_in(scope, receive, send):
        user.set("Ada")
        await app(scope, receive, send)

    monkeypatch.setattr(LOGGER, "filters", [lambda record: seen.append(user.get(None))])
    with scripted(lambda request: "Hi") as llm:
        app = create_app(llm)
        with running(signed_in) as server:
            assert server.post(CHAT, **BRIEF, **fields).status_code == 200
    assert seen == ["Ada"] * fields.get("n", 1)


def test_a_pools_totals_outlive_its_models(model):
    with pl.LLMPool({"a": model.path}, idle_timeout=0, n_ctx=64, **EXACT) as pool:
        for _ in range(2):
            with pool.lease("a") as llm:
                llm.complete("Hi", max_tokens=2, ignore_eos=True)
            wait_until(lambda: not pool.loaded)
        metrics = pool.metrics()
    assert (metrics.requests, metrics.completion_tokens, metrics.first_tokens[600]) == (2, 4, 2)


def test_nothing_is_imported_until_it_is_used():
    script = """
        import sys, pyllama as pl

        assert not {"pyllama.watching", "pyllama.testing", "numpy"} & set(sys.modules)
        (llm := pl.testing.scripted(["a", "b"])).chat("Hi")
        assert not {"opentelemetry", "prometheus_client"} & set(sys.modules)
        import opentelemetry.trace  # the API alone, with no provider
        llm.chat("Hi")
    """
    run_python(script)
