"""A request as a span of OpenTelemetry, in its conventions for generative AI."""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import pyllama
from pyllama.watching.records import CHAT, COMPLETION, Record

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer, TracerProvider

_NAMES_A_PROVIDER = "OTEL_PYTHON_TRACER_PROVIDER" in os.environ
_NUMBERS = {
    **dict.fromkeys(["max_tokens", "seed"], int),
    **dict.fromkeys(["temperature", "top_k", "top_p"], float),
    **dict.fromkeys(["frequency_penalty", "presence_penalty"], float),
}


def parameters(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that were set and hold no text. An attribute's integer has 64 bits."""
    found: dict[str, Any] = {
        f"gen_ai.request.{name}": kind(value)
        for name, kind in _NUMBERS.items()
        if (value := options.get(name)) is not None and abs(value) < 2**63
    }
    return found | ({"gen_ai.output.type": "json"} if "schema" in options else {})


def may_trace() -> bool:
    """It is slow to import, and has no provider unless the program or its environment gives it one."""
    return _NAMES_A_PROVIDER or "opentelemetry.trace" in sys.modules


def tracer() -> Tracer | None:
    if not may_trace():
        return None
    try:
        from opentelemetry import trace
    except ImportError:
        return None
    provider = trace.get_tracer_provider()
    return None if isinstance(provider, trace.ProxyTracerProvider) else _tracer_of(provider)


def make(tracer: Tracer, record: Record, asked: Mapping[str, Any], created: float) -> None:
    """After the event, under the current span. `created` is from `time.perf_counter`."""
    from opentelemetry.trace import StatusCode

    attributes = {
        **asked,
        "gen_ai.operation.name": record.operation,
        "gen_ai.provider.name": "pyllama",
        "gen_ai.request.model": record.model,
        "gen_ai.usage.input_tokens": record.prompt_tokens,
    }
    wait = record.queue_seconds + record.prompt_seconds
    if record.operation in (CHAT, COMPLETION):
        attributes["gen_ai.response.finish_reasons"] = [record.outcome]
        attributes["gen_ai.usage.cache_read.input_tokens"] = record.cached_tokens
        attributes["gen_ai.usage.output_tokens"] = record.completion_tokens
    if record.completion_tokens:
        attributes["gen_ai.response.time_to_first_chunk"] = wait
    if record.error:
        attributes["error.type"] = record.error
    start = time.time_ns() - round((time.perf_counter() - created) * 1e9)
    # The default kind, INTERNAL, is what the conventions give a model in the same process.
    span = tracer.start_span(
        f"{record.operation} {record.model}", attributes=attributes, start_time=start
    )
    if record.error:
        span.set_status(StatusCode.ERROR)
    span.end(start + round((wait + record.generation_seconds) * 1e9))


@functools.lru_cache(1)
def _tracer_of(provider: TracerProvider) -> Tracer:
    return provider.get_tracer("pyllama", pyllama.__version__)
