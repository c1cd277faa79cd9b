"""Turns texts into vectors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from pyllama import _checks
from pyllama._progress import Progress
from pyllama.core.engine import Floats
from pyllama.core.pooler import Pooling
from pyllama.sources import Source
from pyllama.sources.model import Model
from pyllama.tasks import norms
from pyllama.tasks.encoding import kinds, splitting
from pyllama.tasks.encoding.inputs import Inputs, as_list
from pyllama.tasks.encoding.packing import in_packs
from pyllama.tasks.encoding.task import EncoderOptions, EncoderTask
from pyllama.tasks.encoding.tokenizer import Input, like
from pyllama.tasks.encoding.turns import Call, Steps, Work
from pyllama.tasks.norms import Norm

if TYPE_CHECKING:
    from typing_extensions import Unpack

PromptName = Literal["query", "document"]
# A list of arrays without pooling. `Any` spares every other caller a check for that.
Embeddings = Floats | Any

_POOLINGS: _checks.Choice[Pooling] = _checks.Choice(
    {"mean": "mean", "cls": "cls", "last": "last", "none": "none"}
)
_KEYWORDS = ("pooling", "query_prompt", "document_prompt", "default_prompt", "normalize")


class Embedder(EncoderTask):
    """Any number of threads and tasks can share one. Pooling and prompts default to the model's."""

    dimensions: int
    prompts: dict[str, str]
    default_prompt: str
    """What goes before each text of a call that names no `prompt`."""

    def __init__(
        self,
        source: Source | Model,
        *,
        pooling: Literal["mean", "cls", "last", "none"] | None = None,
        query_prompt: str | None = None,
        document_prompt: str | None = None,
        default_prompt: str | None = None,
        normalize: Norm = True,
        n_ctx: int | None = None,
        progress: Progress = False,
        **settings: Unpack[EncoderOptions],
    ) -> None:
        asked = None if pooling is None else _POOLINGS("pooling", pooling)
        self._norm = norms.checked(normalize)
        with self._opening(source, n_ctx, progress, settings, _KEYWORDS):
            if (found := asked or kinds.own_pooling(self.model)) is None:
                raise kinds.wrong_kind(self.model, "Embedder needs a model that pools its tokens")
            self._pooling = found
            self.prompts = {
                "query": _prompt(self.model, "query", query_prompt),
                "document": _prompt(self.model, "document", document_prompt),
            }
            self.default_prompt = _prompt(self.model, "default", default_prompt)
        self.dimensions = self._turns.context.width

    @property
    def pooling(self) -> str:
        return self._pooling

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        prompt: PromptName | None = None,
        normalize: Norm | None = None,
        truncate: bool = False,
        add_special: bool = True,
        progress: Progress = False,
    ) -> Embeddings:
        """A row for each text, in order; for a lone str, just its row.

        Without pooling, each text gets an array with a row for each token, and they come in a list.
        """
        return self._run(self._work(texts, prompt, normalize, truncate, add_special), progress)

    async def aembed(
        self,
        texts: str | Iterable[str],
        *,
        prompt: PromptName | None = None,
        normalize: Norm | None = None,
        truncate: bool = False,
        add_special: bool = True,
        progress: Progress = False,
    ) -> Embeddings:
        return await self._arun(
            self._work(texts, prompt, normalize, truncate, add_special), progress
        )

    def split(
        self,
        text: str,
        *,
        tokens: int | None = None,
        overlap: int = 0,
        prompt: PromptName | None = None,
    ) -> list[str]:
        """Slices of a text, which `embed` reads as at most `tokens` tokens each (`max_tokens`).

        Each starts with up to `overlap` tokens of the one before. With none, they join to the text.
        """
        self._require_open()
        _checks.utf8("text", text)
        prefix = self._prefix(prompt)

        def count(piece: str) -> int:
            return self._tokenizer.count(like(text, piece))

        frame = self._tokenizer.frame
        framing = len(frame.opening) + len(frame.closing)
        least = framing + count(prefix) + 1
        limit = self.max_tokens if tokens is None else tokens
        limit = _checks.integer("tokens", limit, least, self.n_ctx)
        overlap = _checks.integer("overlap", overlap, 0, limit - least)
        pieces = splitting.split(
            text,
            fits=lambda piece: framing + count(prefix + piece) <= limit,
            repeats=lambda piece: overlap > 0 and count(piece) <= overlap,
        )
        return [like(text, piece) for piece in pieces]

    def _prefix(self, prompt: str | None) -> str:
        if prompt is None:
            return self.default_prompt
        return _checks.Choice(self.prompts)("prompt", prompt)

    def _work(
        self,
        texts: str | Iterable[str],
        prompt: str | None,
        normalize: Norm | None,
        truncate: bool,
        add_special: bool = True,
    ) -> Work[Embeddings]:
        items, cut = as_list("texts", texts), self._cut(truncate)
        framed = _checks.boolean("add_special", add_special)
        inputs = Inputs(self._tokenizer, "texts", items, cut, self._prefix(prompt), framed=framed)
        norm = self._norm if normalize is None else norms.checked(normalize)
        gather = _token_rows if self._pooling == "none" else _pooled_rows

        def work(call: Call[Embeddings]) -> Steps[Embeddings]:
            result = yield from gather(call, inputs, norm)
            return result[0] if isinstance(texts, str) else result

        return work


def _prompt(model: Model, name: str, given: str | None) -> str:
    if given is None:
        return str(model.metadata.get(f"pyllama.prompt.{name}", ""))
    return _checks.text(f"{name}_prompt", given)


def _pooled_rows(call: Call[Any], inputs: Inputs, normalize: Norm) -> Steps[Embeddings]:
    result = np.empty((len(inputs), call.context.width), np.float32)

    def read(indices: list[int], pack: list[Input]) -> None:
        result[indices] = _read(call, pack, normalize)

    yield from in_packs(inputs, call.context, read)
    return result


def _token_rows(call: Call[Any], inputs: Inputs, normalize: Norm) -> Steps[Embeddings]:
    result: dict[int, Floats] = {}

    def read(indices: list[int], pack: list[Input]) -> None:
        ends = np.cumsum([len(item.tokens) for item in pack])
        for index, rows in zip(
            indices, np.split(_read(call, pack, normalize), ends[:-1]), strict=True
        ):
            result[index] = rows.copy()  # a view would keep the whole pack alive

    yield from in_packs(inputs, call.context, read)
    return [result[index] for index in range(len(inputs))]


def _read(call: Call[Any], pack: list[Input], normalize: Norm) -> Floats:
    return norms.apply(call.read([item.tokens for item in pack]), normalize)
