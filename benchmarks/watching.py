"""What counting, logging and tracing add to the time of a request, against none of them.

Records go to a file. The row `spans` adds OpenTelemetry's SDK, with a batching exporter.
"""

import contextlib
import logging
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from harness import alternate, arguments
from workloads import STORIES, THREADS

import pyllama as pl
from pyllama.watching.metrics import Meter

SETTINGS: dict[str, Any] = {"ignore_eos": True, "temperature": 0, "cache": False}


class Unwatched:
    """Stands in for a request's report."""

    def send(self, **_: object) -> None:
        pass


def short(llm: pl.LLM) -> None:
    """The cost is the same for each request, so it shows most in brief ones."""
    for story in STORIES[:8]:
        llm.chat(story, max_tokens=4, **SETTINGS)


def stream(llm: pl.LLM) -> None:
    list(llm.stream_chat(STORIES[0], max_tokens=64, **SETTINGS))


def batch(llm: pl.LLM) -> None:
    llm.chat_many(STORIES[:8], max_tokens=16, **SETTINGS)


ROWS = {"short": short, "stream": stream, "batch": batch, "spans": short}


def start_tracing() -> None:
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(InMemorySpanExporter()))
    trace.set_tracer_provider(provider)


def measure(row: str, llm: pl.LLM, rounds: int) -> None:
    def timed(setting: Callable[[], Any]) -> Callable[[int], float]:
        def one_pass(_: int) -> float:
            with setting():
                start = time.perf_counter()
                ROWS[row](llm)
                return time.perf_counter() - start

        return one_pass

    def bare() -> Any:
        return mock.patch.object(Meter, "watch", lambda *_: Unwatched())

    seconds = alternate({"watched": timed(contextlib.nullcontext), "bare": timed(bare)}, rounds)
    costs = [a / b - 1 for a, b in zip(seconds["watched"], seconds["bare"], strict=True)]
    low, middle, high = statistics.quantiles(costs, n=4, method="inclusive")
    print(f"{row:<7} costs {middle:+.2%} (quartiles {low:+.2%} to {high:+.2%})", flush=True)


def main() -> None:
    options = arguments(__doc__, list(ROWS))
    with tempfile.TemporaryDirectory() as folder, pl.LLM(options.model, threads=THREADS) as llm:
        logging.basicConfig(filename=(log := Path(folder, "log")), level=logging.DEBUG)
        for row in (row for row in ROWS if row in options.rows):  # a provider cannot be unset
            if row == "spans":
                start_tracing()
            measure(row, llm, options.rounds)
        logging.shutdown()
        print(
            f"{llm.metrics().requests} requests, {len(log.read_text().splitlines())} lines logged"
        )


if __name__ == "__main__":
    main()
