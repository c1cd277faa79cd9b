"""Scores how well documents answer a query."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pyllama import _checks
from pyllama._progress import Progress
from pyllama.core.engine import Floats
from pyllama.sources import Source
from pyllama.sources.model import Model
from pyllama.tasks.encoding import kinds
from pyllama.tasks.encoding.head import Head
from pyllama.tasks.encoding.inputs import Inputs
from pyllama.tasks.encoding.task import EncoderOptions, EncoderTask
from pyllama.tasks.encoding.tokenizer import pair_template
from pyllama.tasks.encoding.turns import Call, Steps, Work

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Ranked(NamedTuple):
    index: int  # type: ignore[assignment]  # hides tuple's method
    score: float
    document: str


class Reranker(EncoderTask):
    """Any number of threads and tasks can share one.

    `template` replaces the model's own, with `{query}` and `{document}` where the texts go.
    """

    def __init__(
        self,
        source: Source | Model,
        *,
        template: str | None = None,
        n_ctx: int | None = None,
        progress: Progress = False,
        **settings: Unpack[EncoderOptions],
    ) -> None:
        with self._opening(source, n_ctx, progress, settings, ["template"]) as owned:
            if not kinds.ranks(self.model):
                raise kinds.wrong_kind(self.model, "Reranker needs a head that gives one score")
            self._template = pair_template(self.model, template)
            self._head = Head(self.model, owned)
            self._pooling = self._head.pooling

    def score(
        self,
        query: str,
        documents: Iterable[str],
        *,
        normalize: bool = False,
        truncate: bool = False,
        progress: Progress = False,
    ) -> Floats:
        """The model's logit for each document, in order. From a yes and a no, it is the log-odds."""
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
        """The documents, or the `top` of them, best first."""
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
        work = self._ranking(self._inputs(query, documents, truncate), top, normalize)
        return await self._arun(work, progress)

    def _inputs(self, query: str, documents: Iterable[str], truncate: bool) -> Inputs:
        _checks.utf8("query", query)
        items = _checks.items("documents", documents, "a list of str")
        return Inputs(self._tokenizer, "documents", items, self._cut(truncate), query=query)

    def _scoring(self, inputs: Inputs, normalize: bool) -> Work[Floats]:
        shown = _scale(normalize)

        def work(call: Call[Floats]) -> Steps[Floats]:
            return shown((yield from self._scores(call, inputs)))

        return work

    def _ranking(self, inputs: Inputs, top: int | None, normalize: bool) -> Work[list[Ranked]]:
        shown = _scale(normalize)
        top = None if top is None else _checks.integer("top", top)

        def work(call: Call[list[Ranked]]) -> Steps[list[Ranked]]:
            scores = yield from self._scores(call, inputs)
            best = np.argsort(-scores, kind="stable")[:top].tolist()
            scores = shown(scores)
            return [Ranked(index, float(scores[index]), inputs.items[index]) for index in best]

        return work

    def _scores(self, call: Call[Any], inputs: Inputs) -> Steps[Floats]:
        logits = yield from self._head.logits(call, inputs)
        if len(labels := self._head.labels) == 1:
            return logits[:, 0]
        return logits[:, labels.index("yes")] - logits[:, labels.index("no")]


def _scale(normalize: bool) -> Callable[[Floats], Floats]:
    """The sigmoid, in a form that cannot overflow; or the logits as they are."""
    if _checks.boolean("normalize", normalize):
        return lambda logits: np.exp(-np.logaddexp(np.float32(0), -logits))
    return lambda logits: logits
