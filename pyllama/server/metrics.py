"""Prometheus metrics. Each application has a registry of its own, so a process can hold several."""

import contextlib
import functools
import time
from collections.abc import Callable, Collection
from typing import Any, TypedDict

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pyllama.errors import ClosedError
from pyllama.llm.llm import LLM
from pyllama.llm.results import Reply

Tasks = Callable[[], Collection[object]]
"""Gives those that are loaded now."""

_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)


class _Own(TypedDict):
    namespace: str
    registry: CollectorRegistry


class Metrics:
    def __init__(self, tasks: Tasks) -> None:
        self.registry = CollectorRegistry()
        own = _Own(namespace="pyllama", registry=self.registry)
        self.requests = Counter("requests", "Requests that ended.", ["route", "status"], **own)
        self.seconds = Histogram(
            "request_seconds", "From arrival to the last byte.", ["route"], buckets=_SECONDS, **own
        )
        self.tokens = Counter("tokens", "Tokens of answered requests.", ["kind"], **own)
        self._first_token = Histogram(
            "first_token_seconds", "Queueing and reading the prompt.", buckets=_SECONDS, **own
        )
        for name, field, about in (
            ("generations_running", "running", "Generations in the batch."),
            ("generations_queued", "queued", "Generations that wait for a slot."),
            ("cached_tokens", "cached_tokens", "Tokens that the slots hold."),
            ("ram_cache_bytes", "ram_bytes", "Prompts that have left their slots."),
        ):
            Gauge(name, about, **own).set_function(functools.partial(_total, tasks, field))

    def count(self, reply: Reply[Any]) -> None:
        self.tokens.labels("prompt").inc(reply.usage.prompt_tokens)
        self.tokens.labels("cached").inc(reply.usage.cached_tokens)
        self.tokens.labels("completion").inc(reply.usage.completion_tokens)
        self._first_token.observe(reply.timings.queue + reply.timings.prompt)


def _total(tasks: Tasks, field: str) -> float:
    total = 0
    for llm in (task for task in tasks() if isinstance(task, LLM)):
        with contextlib.suppress(ClosedError):
            total += getattr(llm.status(), field)
    return total


class Measured:
    """Labels come from `routes` and never from the request, so clients cannot add to them."""

    def __init__(self, app: ASGIApp, metrics: Metrics, routes: Collection[str]) -> None:
        self._app = app
        self._metrics = metrics
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status, is_complete = time.perf_counter(), 500, False

        async def watch(message: Message) -> None:
            nonlocal status, is_complete
            status = message.get("status", status)
            is_complete = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            return await self._app(scope, receive, watch)
        finally:
            path = getattr(scope.get("route"), "path", None)
            route = path if path in self._routes else "other"
            self._metrics.requests.labels(
                route, 499 if status == 200 and not is_complete else status
            ).inc()
            self._metrics.seconds.labels(route).observe(time.perf_counter() - start)
