"""Gives texts the model's own labels."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from pyllama._base import checks
from pyllama._base.progress import Progress
from pyllama._base.reprs import described
from pyllama.core.model import kinds
from pyllama.core.model.settings import TaskSettings
from pyllama.core.native.engine import Floats
from pyllama.encoders.calls import Errand, Steps, Work
from pyllama.encoders.head import Head, sigmoid
from pyllama.encoders.inputs import Items, as_list
from pyllama.encoders.task import EncoderTask
from pyllama.encoders.tokenizer import pair_template
from pyllama.sources import Source
from pyllama.sources.opening import Model

if TYPE_CHECKING:
    from typing_extensions import Unpack

Texts = Iterable[str | tuple[str, str]]
Probabilities = dict[str, float]


class Classifier(EncoderTask):
    """Gives texts the model's own labels. Any number of threads and tasks can share one.

    In a list of texts, a pair such as `(premise, hypothesis)` counts as one.

    Args:
        source: As for `Embedder`, as are `n_ctx`, `progress` and `settings`.
        multi_label: True takes each logit's sigmoid, as a lone label always does, and False a softmax.
            The default is True if the model's config says `multi_label_classification`.

    Raises:
        UnsupportedError: The model is of another kind, or its head has lost its pooler.

    Example:
        ```python
        with pl.Classifier("distilbert/distilbert-base-uncased-finetuned-sst-2-english") as moods:
            assert moods.classify("A lovely film.")["POSITIVE"] > 0.9
        ```
    """

    labels: tuple[str, ...]
    """The model's labels, in the order of its logits."""

    _operation = "classify"

    def __init__(
        self,
        source: Source | Model,
        *,
        multi_label: bool | None = None,
        n_ctx: int | None = None,
        progress: Progress = False,
        **settings: Unpack[TaskSettings],
    ) -> None:
        multi_label = None if multi_label is None else checks.boolean("multi_label", multi_label)
        with self._opening(source, n_ctx, progress, settings) as owned:
            if not kinds.has_head(self.model):
                raise kinds.wrong_kind(self.model, "Classifier needs a classification head")
            self._template = pair_template(self.model, None)
            self._head = Head(self.model, owned)
            self._pooling = self._head.pooling
        self.labels = self._head.labels
        if multi_label is None:
            multi_label = self.model.metadata.get("pyllama.head.multi_label") is True
        self._activation = sigmoid if multi_label or len(self.labels) == 1 else _softmax

    def __repr__(self) -> str:
        labels = f"labels={reprlib.repr(self.labels)}"
        return described(self, self.model.path.name, f"n_ctx={self.n_ctx}", labels)

    def logits(
        self, texts: str | Texts, *, truncate: bool = False, progress: Progress = False
    ) -> Floats:
        """A row for each text, in the order of `labels`; for a lone str, just its row."""
        logits: Floats = self._run(self._work(texts, truncate, labelled=False), progress)
        return logits

    async def alogits(
        self, texts: str | Texts, *, truncate: bool = False, progress: Progress = False
    ) -> Floats:
        """As `logits`, in an event loop."""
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
        """Give each label's probability, likeliest first. A list of texts gives a list.

        Args:
            texts: A str, or a list of strs and pairs of them.
            truncate: Cut a text at `max_tokens`.
            progress: True for a bar, or a function of the fraction done.

        Raises:
            ContextFullError: A text is longer than `n_ctx`. The message has its index.
        """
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
        """As `classify`, in an event loop."""
        return await self._arun(self._work(texts, truncate, labelled=True), progress)

    def _work(self, texts: str | Texts, truncate: bool, *, labelled: bool) -> Work[Any]:
        items, cut = as_list("texts", texts), self._cut(truncate)
        inputs = Items(self._tokenizer, "texts", items, cut, takes_pairs=True)

        def work(call: Errand[Any]) -> Steps[Any]:
            logits = yield from self._head.logits(call, inputs)
            result = list(map(self._label, self._activation(logits))) if labelled else logits
            return result[0] if isinstance(texts, str) else result

        return work

    def _label(self, probabilities: Floats) -> Probabilities:
        pairs = zip(self.labels, probabilities.tolist(), strict=True)
        return dict(sorted(pairs, key=lambda pair: -pair[1]))


def _softmax(logits: Floats) -> Floats:
    return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True), dtype=np.float32)
