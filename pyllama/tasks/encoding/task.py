"""The life of an Embedder, a Reranker or a Classifier: its model, its context and its thread."""

import os
import weakref
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from pyllama import _checks
from pyllama._progress import Progress, reporting
from pyllama.core import fitting
from pyllama.core.handle import Closeable
from pyllama.core.options import MAX_BATCH, ModelOptions
from pyllama.core.pooler import Pooler, Pooling
from pyllama.errors import ClosedError
from pyllama.sources import Source
from pyllama.sources.model import Model
from pyllama.tasks.encoding.inputs import Inputs
from pyllama.tasks.encoding.tokenizer import Tokenizer
from pyllama.tasks.encoding.turns import Turns, Work
from pyllama.tasks.setup import LLMOptions, open_model

T = TypeVar("T")
EncoderOptions = LLMOptions


class EncoderTask(Closeable):
    model: Model
    n_ctx: int
    """The most tokens that one input may have, special ones included."""
    max_tokens: int
    """Where `truncate=True` cuts: `n_ctx`, or by default the length that the model was tuned for."""

    _pooling: Pooling
    _template: str | None = None

    @property
    def closed(self) -> bool:
        return not self._finalizer.alive or self.model.closed

    @property
    def threads(self) -> int:
        """It may be set from any thread. That waits for the step under way."""
        return self._turns.context.threads

    @threads.setter
    def threads(self, threads: int) -> None:
        self._turns.context.threads = threads

    def close(self) -> None:
        """Stop every call and free the memory. A Model that was passed in stays open."""
        self._finalizer()

    @contextmanager
    def _opening(
        self,
        source: Source | Model,
        n_ctx: int | None,
        progress: Progress,
        settings: Mapping[str, Any],
        keywords: Collection[str],
    ) -> Iterator[ExitStack]:
        """Open the model, let the body look at it and set `_pooling`, and then start the context."""
        _checks.checked(settings, EncoderOptions, beside=["n_ctx", "progress", *keywords])
        n_ctx = None if n_ctx is None else _checks.integer("n_ctx", n_ctx, 1, MAX_BATCH)
        given = {name: value for name, value in settings.items() if value is not None}
        loading = {name: given.pop(name) for name in ModelOptions.__annotations__ if name in given}
        with ExitStack() as owned:
            self.model = open_model(source, loading, progress, owned)
            yield owned
            self.n_ctx, self.max_tokens = _limits(
                self.model, n_ctx, {**given, "pooling": self._pooling}
            )
            self._tokenizer = Tokenizer(self.model.vocab, self.n_ctx, self._template)
            self._settings = given
            self._by_process = {os.getpid(): self._start()}
            self._finalizer = weakref.finalize(self, _shut_down, self._by_process, owned.pop_all())
        self._finalizer.atexit = False  # at exit, handles close themselves, quietly

    def _start(self) -> Turns:
        context = Pooler(self.model, self._pooling, self.n_ctx, self._settings)
        return Turns(context, type(self).__name__)

    def _require_open(self) -> None:
        if not self._finalizer.alive:
            raise ClosedError(f"this {type(self).__name__} is closed")
        _ = self.model.handle

    @property
    def _turns(self) -> Turns:
        self._require_open()
        if (process := os.getpid()) not in self._by_process:  # threads do not survive a fork
            turns = self._start()
            if self._by_process.setdefault(process, turns) is not turns:
                turns.stop()
        return self._by_process[process]

    def _cut(self, truncate: bool) -> int | None:
        return self.max_tokens if _checks.boolean("truncate", truncate) else None

    def _run(self, work: Work[T], progress: Progress) -> T:
        with reporting(progress, "Reading") as report:
            return self._turns.run(work, report)

    async def _arun(self, work: Work[T], progress: Progress) -> T:
        with reporting(progress, "Reading") as report:
            return await self._turns.arun(work, report)


def tokens_read(
    task: EncoderTask,
    texts: list[str],
    *,
    truncate: bool,
    prompt: str = "",
    query: str | None = None,
) -> int:
    """How many tokens a call reads, for a front that reports usage."""
    inputs = Inputs(task._tokenizer, "texts", texts, task._cut(truncate), prompt, query)
    return sum(len(inputs.input(index).tokens) for index in range(len(inputs)))


def _limits(model: Model, asked: int | None, settings: Mapping[str, Any]) -> tuple[int, int]:
    n_ctx = fitting.text_length(model, asked, settings)
    if "position_embd.weight" in model._header.tensors:  # a table, with no more rows than this
        n_ctx = min(n_ctx, model.n_ctx_train)
    tuned = model.metadata.get("pyllama.max_tokens")
    if asked is None and isinstance(tuned, int) and 0 < tuned < n_ctx:
        return n_ctx, tuned
    return n_ctx, n_ctx


def _shut_down(by_process: dict[int, Turns], owned: ExitStack) -> None:
    if turns := by_process.get(os.getpid()):
        turns.stop()
    owned.close()
