"""Prometheus metrics. Each application has a registry of its own, so a process can hold several."""

import time
from collections.abc import Collection
from typing import TypedDict

from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pyllama.prometheus import Collector
from pyllama.watching.metrics import SECONDS


class _Own(TypedDict):
    namespace: str
    registry: CollectorRegistry


class Metrics:
    def __init__(self, models: Collector) -> None:
        self.registry = CollectorRegistry()
        own = _Own(namespace="pyllama", registry=self.registry)
        self.requests = Counter("requests", "Requests that ended.", ["route", "status"], **own)
        self.seconds = Histogram(
            "request_seconds", "From arrival to the last byte.", ["route"], buckets=SECONDS, **own
        )
        self.registry.register(models)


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
