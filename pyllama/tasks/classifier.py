"""Gives texts the model's own labels."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from pyllama import _checks
from pyllama._progress import Progress
from pyllama.core.engine import Floats
from pyllama.sources import Source
from pyllama.sources.model import Model
from pyllama.tasks.encoding import kinds
from pyllama.tasks.encoding.head import Head
from pyllama.tasks.encoding.inputs import Inputs, as_list
from pyllama.tasks.encoding.task import EncoderOptions, EncoderTask
from pyllama.tasks.encoding.tokenizer import pair_template
from pyllama.tasks.encoding.turns import Call, Steps, Work

if TYPE_CHECKING:
    from typing_extensions import Unpack

Texts = Iterable[str | tuple[str, str]]
Probabilities = dict[str, float]


class Classifier(EncoderTask):
    """Any number of threads and tasks can share one. In a list of texts, a pair counts as one.

    With `multi_label`, labels do not exclude each other, and each gets a probability of its own.
    By default, the checkpoint says.
    """

    labels: tuple[str, ...]

    def __init__(
        self,
        source: Source | Model,
        *,
        multi_label: bool | None = None,
        n_ctx: int | None = None,
        progress: Progress = False,
        **settings: Unpack[EncoderOptions],
    ) -> None:
        multi_label = None if multi_label is None else _checks.boolean("multi_label", multi_label)
        with self._opening(source, n_ctx, progress, settings, ["multi_label"]) as owned:
            if not kinds.has_head(self.model):
                raise kinds.wrong_kind(self.model, "Classifier needs a classification head")
            self._template = pair_template(self.model, None)
            self._head = Head(self.model, owned)
            self._pooling = self._head.pooling
        self.labels = self._head.labels
        if multi_label is None:
            multi_label = self.model.metadata.get("pyllama.head.multi_label") is True
        self._activation = _sigmoid if multi_label or len(self.labels) == 1 else _softmax

    def logits(
        self, texts: str | Texts, *, truncate: bool = False, progress: Progress = False
    ) -> Floats:
        """A row for each text, in the order of `labels`; for a lone str, just its row."""
        logits: Floats = self._run(self._work(texts, truncate, labelled=False), progress)
        return logits

    async def alogits(
        self, texts: str | Texts, *, truncate: bool = False, progress: Progress = False
    ) -> Floats:
        logits: Floats = await self._arun(self._work(texts, truncate, labelled=False), progress)
        return logits

    @overload
    def classify(  # type: ignore[overload-overlap]  # a str is an iterable of them
        self, texts: str, *, truncate: bool = False, progress: Progress = False
    ) -> Probabilities: ...
    @overload
    def classify(
        self, texts: Texts, *, truncate: bool = False, progress: Progress = False
    ) -> list[Probabilities]: ...
    def classify(
        self, texts: str | Texts, *, truncate: bool = False, progress: Progress = False
    ) -> Any:
        """Each label's probability, likeliest first. A list of texts gives a list."""
        return self._run(self._work(texts, truncate, labelled=True), progress)

    @overload
    async def aclassify(  # type: ignore[overload-overlap]
        self, texts: str, *, truncate: bool = False, progress: Progress = False
    ) -> Probabilities: ...
    @overload
    async def aclassify(
        self, texts: Texts, *, truncate: bool = False, progress: Progress = False
    ) -> list[Probabilities]: ...
    async def aclassify(
        self, texts: str | Texts, *, truncate: bool = False, progress: Progress = False
    ) -> Any:
        return await self._arun(self._work(texts, truncate, labelled=True), progress)

    def _work(self, texts: str | Texts, truncate: bool, *, labelled: bool) -> Work[Any]:
        items, cut = as_list("texts", texts), self._cut(truncate)
        inputs = Inputs(self._tokenizer, "texts", items, cut, takes_pairs=True)

        def work(call: Call[Any]) -> Steps[Any]:
            logits = yield from self._head.logits(call, inputs)
            result = list(map(self._label, self._activation(logits))) if labelled else logits
            return result[0] if isinstance(texts, str) else result

        return work

    def _label(self, probabilities: Floats) -> Probabilities:
        pairs = zip(self.labels, probabilities.tolist(), strict=True)
        return dict(sorted(pairs, key=lambda pair: -pair[1]))


def _softmax(logits: Floats) -> Floats:
    return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True), dtype=np.float32)


def _sigmoid(logits: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -logits), dtype=np.float32)
