"""Scores how well documents answer a query."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pyllama._base import checks
from pyllama._base.progress import Progress
from pyllama._base.reprs import described
from pyllama.core.model import kinds
from pyllama.core.model.settings import TaskSettings
from pyllama.core.native.engine import Floats
from pyllama.encoders.calls import Errand, Steps, Work
from pyllama.encoders.head import Head, sigmoid
from pyllama.encoders.inputs import Items
from pyllama.encoders.task import EncoderTask
from pyllama.encoders.tokenizer import pair_template
from pyllama.sources import Source
from pyllama.sources.opening import Model

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Ranked(NamedTuple):
    """A document, with its place in the list that was given."""

    index: int  # type: ignore[assignment]  # hides tuple's method
    """Its place in that list."""
    score: float
    """As from `Reranker.score`."""
    document: str
    """Its text."""


class Reranker(EncoderTask):
    """Scores how well documents answer a query. Any number of threads and tasks can share one.

    Args:
        source: As for `Embedder`, as are `n_ctx`, `progress` and `settings`.
        template: In place of the model's own, with `{query}` and `{document}` where the texts go.

    Raises:
        UnsupportedError: The model is of another kind, or its head has lost its pooler.

    Example:
        ```python
        with pl.Reranker("cross-encoder/ms-marco-MiniLM-L6-v2") as reranker:
            [best] = reranker.rank("When does the boat go?", ["Bake it.", "It sails at six."], top=1)
        ```
    """

    _operation = "rerank"

    def __init__(
        self,
        source: Source | Model,
        *,
        template: str | None = None,
        n_ctx: int | None = None,
        progress: Progress = False,
        **settings: Unpack[TaskSettings],
    ) -> None:
        with self._opening(source, n_ctx, progress, settings) as owned:
            if not kinds.ranks(self.model):
                raise kinds.wrong_kind(self.model, "Reranker needs a head that gives one score")
            self._template = pair_template(self.model, template)
            self._head = Head(self.model, owned)
            self._pooling = self._head.pooling

    def __repr__(self) -> str:
        return described(self, self.model.path.name, f"n_ctx={self.n_ctx}")

    def score(
        self,
        query: str,
        documents: Iterable[str],
        *,
        normalize: bool = False,
        truncate: bool = False,
        progress: Progress = False,
    ) -> Floats:
        """Give the model's logit for each document, in order, as float32.

        For a head that answers yes or no, as Qwen3's does, that is the log-odds of yes.

        Args:
            query: What the documents should answer.
            documents: Pass them all in one call, which packs them into steps.
            normalize: Give each logit's sigmoid.
            truncate: Cut a pair at `max_tokens`, from the end of its longer text. A template stays
                whole.
            progress: True for a bar, or a function of the fraction done.

        Raises:
            ContextFullError: A pair is longer than `n_ctx`. The message has its index.
        """
        return self._run(
            self._scoring(self._inputs(query, documents, truncate), normalize), progress
        )

    async def ascore(
        self,
        query: str,
        documents: Iterable[str],
        *,
        normalize: bool = False,
        truncate: bool = False,
        progress: Progress = False,
    ) -> Floats:
        """As `score`, in an event loop."""
        return await self._arun(
            self._scoring(self._inputs(query, documents, truncate), normalize), progress
        )

    def rank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        top: int | None = None,
        normalize: bool = False,
        truncate: bool = False,
        progress: Progress = False,
    ) -> list[Ranked]:
        """As `score`, but give the documents, or the `top` of them, best first."""
        return self._run(
            self._ranking(self._inputs(query, documents, truncate), top, normalize), progress
        )

    async def arank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        top: int | None = None,
        normalize: bool = False,
        truncate: bool = False,
        progress: Progress = False,
    ) -> list[Ranked]:
        """As `rank`, in an event loop."""
        work = self._ranking(self._inputs(query, documents, truncate), top, normalize)
        return await self._arun(work, progress)

    def count_tokens(self, query: str, documents: Iterable[str], *, truncate: bool = False) -> int:
        """Tell how many tokens `score` would read."""
        return self._inputs(query, documents, truncate).count_tokens()

    def _inputs(self, query: str, documents: Iterable[str], truncate: bool) -> Items:
        checks.utf8("query", query)
        items = checks.items("documents", documents, "a list of str")
        return Items(self._tokenizer, "documents", items, self._cut(truncate), query=query)

    def _scoring(self, inputs: Items, normalize: bool) -> Work[Floats]:
        shown = _scale(normalize)

        def work(call: Errand[Floats]) -> Steps[Floats]:
            return shown((yield from self._scores(call, inputs)))

        return work

    def _ranking(self, inputs: Items, top: int | None, normalize: bool) -> Work[list[Ranked]]:
        shown = _scale(normalize)
        top = None if top is None else checks.integer("top", top)

        def work(call: Errand[list[Ranked]]) -> Steps[list[Ranked]]:
            scores = yield from self._scores(call, inputs)
            best = np.argsort(-scores, kind="stable")[:top].tolist()
            scores = shown(scores)
            return [Ranked(index, float(scores[index]), inputs.items[index]) for index in best]

        return work

    def _scores(self, call: Errand[Any], inputs: Items) -> Steps[Floats]:
        logits = yield from self._head.logits(call, inputs)
        if len(labels := self._head.labels) == 1:
            return logits[:, 0]
        return logits[:, labels.index("yes")] - logits[:, labels.index("no")]


def _scale(normalize: bool) -> Callable[[Floats], Floats]:
    return sigmoid if checks.boolean("normalize", normalize) else lambda logits: logits
