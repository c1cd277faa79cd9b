"""The life of an Embedder, a Reranker or a Classifier: its model and its worker."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from pyllama._base import checks
from pyllama._base.progress import Progress, reporting
from pyllama.core.model.settings import MAX_BATCH, ContextSettings, Pooling, TaskSettings
from pyllama.core.native.handle import Closeable
from pyllama.encoders.calls import Errand, Work
from pyllama.encoders.pooler import Pooler, longest_text
from pyllama.encoders.tokenizer import Tokenizer
from pyllama.runtime.worker import Host
from pyllama.sources import Source
from pyllama.sources.opening import Model, opened
from pyllama.watching.metrics import Call, Meter, Metrics

T = TypeVar("T")


class EncoderTask(Closeable):
    model: Model
    """The weights and the vocabulary."""
    n_ctx: int
    """The most tokens that one input may have: the trained length, up to 8,192."""
    max_tokens: int
    """Where `truncate=True` cuts: `n_ctx` if you gave one, or else the model's `max_seq_length`."""

    _operation: str
    _pooling: Pooling
    _template: str | None = None

    @property
    def closed(self) -> bool:
        """Whether it, or its model, has been closed."""
        return self._host.closed

    @property
    def threads(self) -> int:
        """The CPU threads. It may be set from any thread, which waits for the step under way."""
        return self._host.worker.executor.pool.threads

    @threads.setter
    def threads(self, threads: int) -> None:
        executor = self._host.worker.executor
        executor.set_threads(executor.pool.allowed(threads))

    def metrics(self) -> Metrics:
        """Give the totals of its calls so far. It may be closed."""
        return self._meter.metrics()

    def close(self) -> None:
        """Stop every call and free the memory. A Model that was passed in stays open."""
        self._host.close()

    @contextmanager
    def _opening(
        self,
        source: Source | Model,
        n_ctx: int | None,
        progress: Progress,
        given: Mapping[str, object],
    ) -> Iterator[ExitStack]:
        """Open the model, let the body look at it and set `_pooling`, and then start the worker."""
        checked = checks.checked(
            given, TaskSettings, beside=checks.keywords_of(type(self).__init__)
        )
        n_ctx = None if n_ctx is None else checks.integer("n_ctx", n_ctx, 1, MAX_BATCH)
        with ExitStack() as owned:
            self.model = model = opened(source, checked, progress, owned)
            self._meter = Meter(model.path.stem)
            yield owned
            settings = checks.part(checked, ContextSettings) | {"pooling": self._pooling}
            self.n_ctx = self.max_tokens = longest_text(model, n_ctx, settings)
            tuned = model.metadata.get("pyllama.max_tokens")
            if n_ctx is None and isinstance(tuned, int) and 0 < tuned < self.n_ctx:
                self.max_tokens = tuned
            self._tokenizer = Tokenizer(model.vocab, self.n_ctx, self._template)
            start = functools.partial(Pooler, type(self).__name__, model, self.n_ctx, settings)
            self._host = Host(start, model, owned, at_exit=False)  # handles then close, quietly

    def _cut(self, truncate: bool) -> int | None:
        return self.max_tokens if checks.boolean("truncate", truncate) else None

    def _run(self, work: Work[T], progress: Progress) -> T:
        with reporting(progress, "Reading") as report, Call(self._meter, self._operation) as tally:
            return Errand(self._host.worker, work, report, tally).run()

    async def _arun(self, work: Work[T], progress: Progress) -> T:
        with reporting(progress, "Reading") as report, Call(self._meter, self._operation) as tally:
            return await Errand(self._host.worker, work, report, tally).arun()
