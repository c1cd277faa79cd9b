"""What the routes share: the models with their names and queues, the metrics and some threads."""

import asyncio
import contextvars
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from typing import Generic, TypeVar

from pyllama.core.model.model import loaded
from pyllama.dialects.errors import Refusal, invalid
from pyllama.dialects.store import Store
from pyllama.encoders.embedder import Embedder
from pyllama.encoders.reranker import Reranker
from pyllama.llm.llm import LLM
from pyllama.llm.pool import LLMPool
from pyllama.prometheus import Collector
from pyllama.server.exchange import Exchange
from pyllama.server.metrics import Metrics
from pyllama.server.queues import Queue, Share
from pyllama.speech.speaker import Speaker

AnyTask = LLM | Embedder | Reranker | Speaker
T = TypeVar("T")
Task = TypeVar("Task", bound=AnyTask, covariant=True)

STORED_BYTES = 2**28
_THREADS = 2  # few, since each may need a lot of memory
_FLAGS = {LLM: "--model", Embedder: "--embedding", Reranker: "--reranker", Speaker: "--speaker"}


@dataclass(frozen=True)
class Served:
    name: str
    source: AnyTask | LLMPool
    queue: Queue

    @property
    def kind(self) -> type:
        return LLM if isinstance(self.source, LLMPool) else type(self.source)

    @property
    def loaded(self) -> AnyTask | None:
        return (
            self.source.loaded.get(self.name) if isinstance(self.source, LLMPool) else self.source
        )

    def lease(self) -> AbstractAsyncContextManager[AnyTask]:
        source = self.source
        return source.alease(self.name) if isinstance(source, LLMPool) else nullcontext(source)


class Service:
    def __init__(
        self,
        models: list[Served],
        tenants: Collection[str],
        max_body_bytes: int,
        max_queue: int,
        *,
        truncate: bool,
    ) -> None:
        self._truncate = truncate
        self.models = models
        self.metrics = Metrics(Collector(*(model.source for model in models)))
        self.stores = {tenant: Store(STORED_BYTES // len(tenants)) for tenant in tenants}
        self.max_body_bytes = max_body_bytes
        self.tokenizing = Queue(_THREADS + max_queue)
        self.started = int(time.time())
        # Not the loop's own, which are the application's and may be busy for long.
        self._threads = ThreadPoolExecutor(_THREADS, "pyllama-server")
        self._preparers = ThreadPoolExecutor(_THREADS, "pyllama-server-input")
        self._projecting = ThreadPoolExecutor(_THREADS, "pyllama-server-media")
        self._checking = ThreadPoolExecutor(1, "pyllama-server-health")

    async def has_changed(self, task: AnyTask) -> bool:
        """A file that was only touched is read again, which takes seconds."""
        loop, model = asyncio.get_running_loop(), task.model
        if loaded(model).files.are_untouched:
            return False
        return await loop.run_in_executor(self._checking, lambda: model.has_changed)

    def truncates(self, asked: bool | None) -> bool:
        return self._truncate if asked is None else asked

    async def off_loop(self, function: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function)

    async def scan(self, function: Callable[[], T], *, is_small: bool) -> T:
        """Do what takes time in proportion to a request's size."""
        return function() if is_small else await self.off_loop(function)

    async def prepared(self, start: Callable[[], T], *, has_media: bool) -> T:
        """Encoding an image can take many seconds, which text and other routes must not wait for."""
        threads = self._projecting if has_media else self._preparers
        context = contextvars.copy_context()  # for the request's log record and span
        return await asyncio.get_running_loop().run_in_executor(threads, context.run, start)

    def named(self, name: str | None) -> Served | None:
        return next((model for model in self.models if model.name == name), None)

    def of_kind(self, kind: type[Task]) -> list[Served]:
        if not (models := [model for model in self.models if issubclass(model.kind, kind)]):
            message = f"this server has no {kind.__name__}: start it with {_FLAGS[kind]}"
            raise Refusal(404, message, code="model_not_found")
        return models

    def chosen(self, asked: str | None, models: list[Served]) -> Served:
        """Clients insist on a name, and often on one of OpenAI's. With one model, any will do."""
        if found := next((model for model in models if model.name == asked), None):
            return found
        if self.named(asked):
            raise invalid("model", f"{asked!r} does not answer this route: {models[0].name!r} does")
        if asked is not None and sum(model.kind is models[0].kind for model in models) > 1:
            names = ", ".join(model.name for model in models)
            message = f"there is no model {asked[:100]!r}: there are {names}"
            raise Refusal(404, message, param="model", code="model_not_found")
        return models[0]


@dataclass(frozen=True)
class Visit(Generic[Task]):
    """What a handler has besides the request's fields."""

    service: Service
    exchange: Exchange
    name: str
    task: Task
    tenant: str
    places: Share
    is_small: bool
    """Whether a pass over the request is too short to be worth a thread."""

    async def scan(self, function: Callable[[], T]) -> T:
        return await self.service.scan(function, is_small=self.is_small)
