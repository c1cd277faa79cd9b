"""The share of a request's time that goes to counting, logging and tracing it.

Whole requests vary by more than that share, so two runs could not show it. Instead each function that
watches has a stopwatch around it while real requests run, and so finds the processor's caches as cold
as it would in use. The stopwatches' own time counts as a cost.

Each row is measured `counted`, which is the default; `logged` too, with every logger at DEBUG to a
file; and `traced` too, by OpenTelemetry's SDK into memory. The row `start` is a new process's first
scripted reply.
"""

import logging
import statistics
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any
from unittest import mock

from harness import arguments
from workloads import ENCODER, SENTENCES, STORIES, THREADS

import pyllama as pl
from pyllama.capi import _log
from pyllama.watching.metrics import Call, Meter
from pyllama.watching.reports import Report

SETTINGS: dict[str, Any] = {"ignore_eos": True, "temperature": 0, "cache": False}
WATCHERS = {
    Meter: ["watch", "_count_ended"],
    Report: ["send", "_send_if_cancelled", "__exit__", "__del__"],
    Call: ["__init__", "__enter__", "__exit__"],
    _log: ["receive"],
}
FIRST_REPLY = "from pyllama.testing import scripted; scripted(['Hi']).chat('Hi')"


def short(llm: pl.LLM) -> None:
    """The cost is the same for each request, so it shows most in brief ones."""
    for story in STORIES[:4]:
        llm.chat(story, max_tokens=1, **SETTINGS)


def stream(llm: pl.LLM) -> None:
    list(llm.stream_chat(STORIES[0], max_tokens=64, **SETTINGS))


def batch(llm: pl.LLM) -> None:
    llm.chat_many(STORIES, max_tokens=16, **SETTINGS)


def query(embedder: pl.Embedder) -> None:
    for sentence in SENTENCES[:32]:
        embedder.embed(sentence)


def embed(embedder: pl.Embedder) -> None:
    embedder.embed(SENTENCES[:32])


ROWS: dict[str, Callable[[Any], None]] = {
    work.__name__: work for work in (short, stream, batch, query, embed)
}


class Stopwatch(threading.local):
    is_running = False

    def around(self, function: Callable[..., Any], laps: list[float]) -> Callable[..., Any]:
        def timed(*args: Any, **keywords: Any) -> Any:
            start = perf_counter()
            if self.is_running:  # one watcher has called another
                return function(*args, **keywords)
            self.is_running = True
            try:
                return function(*args, **keywords)
            finally:
                self.is_running = False
                laps.append(perf_counter() - start)

        return timed


def measure(label: str, work: Callable[[Any], None], model: Any, rounds: int) -> None:
    stopwatch, laps = Stopwatch(), list[float]()
    costs, times = [], []
    work(model)
    with ExitStack() as patches:
        for owner, names in WATCHERS.items():
            for name in names:
                timed = stopwatch.around(getattr(owner, name), laps)
                patches.enter_context(mock.patch.object(owner, name, timed))
        for _ in range(rounds):
            before = model.metrics().requests
            laps.clear()
            start = perf_counter()
            work(model)
            seconds, cost = perf_counter() - start, sum(laps)
            requests = model.metrics().requests - before
            assert len(laps) >= 3 * requests > 0, "the stopwatches have missed a request"
            costs.append(cost / requests)
            times.append(seconds / requests)
    shares = [cost / (time - cost) for cost, time in zip(costs, times, strict=True)]
    low, middle, high = statistics.quantiles(shares, n=4, method="inclusive")
    print(
        f"{label} {statistics.median(costs) * 1e6:5.0f} µs of {statistics.median(times) * 1e3:7.1f} ms"
        f" a request: {middle:.3%} (quartiles {low:.3%} to {high:.3%})",
        flush=True,
    )


def start_tracing() -> None:
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(InMemorySpanExporter()))
    trace.set_tracer_provider(provider)


def first_reply() -> float:
    start = perf_counter()
    subprocess.run([sys.executable, "-c", FIRST_REPLY], check=True)
    return perf_counter() - start


def main() -> None:
    options = arguments(__doc__, [*ROWS, "start"])
    if "start" in options.rows:
        seconds = statistics.median(first_reply() for _ in range(options.rounds))
        print(f"start   {seconds:.2f} s for the whole process", flush=True)
    with ExitStack() as owned:
        log = Path(owned.enter_context(tempfile.TemporaryDirectory()), "log")
        owned.callback(logging.basicConfig, level=logging.WARNING, force=True)  # closes the file
        llm = owned.enter_context(pl.LLM(options.model, threads=THREADS))
        embedder = owned.enter_context(pl.Embedder(ENCODER, threads=THREADS))
        levels: dict[str, Callable[[], object]] = {
            "counted": lambda: None,
            "logged": partial(logging.basicConfig, filename=log, level=logging.DEBUG),
            "traced": start_tracing,
        }
        for level, begin in levels.items():
            begin()
            for row in (row for row in ROWS if row in options.rows):
                model = embedder if ROWS[row] in (query, embed) else llm
                measure(f"{row:<7} {level:<7}", ROWS[row], model, options.rounds)


if __name__ == "__main__":
    main()
