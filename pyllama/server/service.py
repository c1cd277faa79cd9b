"""What the routes share: the models with their names and queues, the metrics and some threads."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, TypeVar

from pyllama.core.model.model import loaded
from pyllama.dialects.errors import Refusal, invalid
from pyllama.encoders.embedder import Embedder
from pyllama.encoders.reranker import Reranker
from pyllama.llm.llm import LLM
from pyllama.server.metrics import Metrics
from pyllama.server.queues import Queue, Share

T = TypeVar("T")
Task = TypeVar("Task", bound=LLM | Embedder | Reranker, covariant=True)

_THREADS = 2  # few, since each may need a lot of memory
_FLAGS = {LLM: "--model", Embedder: "--embedding", Reranker: "--reranker"}


@dataclass(frozen=True)
class Served(Generic[Task]):
    name: str
    task: Task
    queue: Queue


class Service:
    def __init__(
        self,
        models: list[Served[LLM | Embedder | Reranker]],
        metrics: Metrics,
        max_body_bytes: int,
        max_queue: int,
        *,
        truncate: bool,
    ) -> None:
        self._truncate = truncate
        self.models = models
        self.metrics = metrics
        self.max_body_bytes = max_body_bytes
        self.tokenizing = Queue(_THREADS + max_queue)
        self.started = int(time.time())
        # Not the loop's own, which are the application's and may be busy for long.
        self._threads = ThreadPoolExecutor(_THREADS, "pyllama-server")
        self._preparers = ThreadPoolExecutor(_THREADS, "pyllama-server-input")
        self._projecting = ThreadPoolExecutor(_THREADS, "pyllama-server-media")
        self._checking = ThreadPoolExecutor(1, "pyllama-server-health")

    async def has_changed(self, served: Served[Task]) -> bool:
        """A file that was only touched is read again, which takes seconds."""
        loop, model = asyncio.get_running_loop(), served.task.model
        if loaded(model).files.are_untouched:
            return False
        return await loop.run_in_executor(self._checking, lambda: model.has_changed)

    def truncates(self, asked: bool | None) -> bool:
        return self._truncate if asked is None else asked

    async def off_loop(self, function: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function)

    async def prepared(self, start: Callable[[], T], *, has_media: bool) -> T:
        """Encoding an image can take many seconds, which text and other routes must not wait for."""
        threads = self._projecting if has_media else self._preparers
        return await asyncio.get_running_loop().run_in_executor(threads, start)

    def named(self, name: str | None) -> Served[LLM | Embedder | Reranker] | None:
        return next((model for model in self.models if model.name == name), None)

    def of_kind(self, kind: type[Task]) -> Served[Task]:
        for model in self.models:
            if isinstance(model.task, kind):
                return Served(model.name, model.task, model.queue)
        message = f"this server has no {kind.__name__}: start it with {_FLAGS[kind]}"
        raise Refusal(404, message, code="model_not_found")

    def require_answerable(self, asked: str | None, model: Served[Task]) -> None:
        """Clients insist on a name, and often on one of OpenAI's. Only a mix-up is refused."""
        if asked != model.name and self.named(asked):
            raise invalid("model", f"{asked!r} does not answer this route: {model.name!r} does")


@dataclass(frozen=True)
class Visit(Generic[Task]):
    """What a handler has besides the request's fields."""

    service: Service
    model: Served[Task]
    places: Share
    is_small: bool
    """Whether a pass over the request is too short to be worth a thread."""

    async def scan(self, function: Callable[[], T]) -> T:
        """Do what takes time in proportion to the request's size."""
        return function() if self.is_small else await self.service.off_loop(function)
