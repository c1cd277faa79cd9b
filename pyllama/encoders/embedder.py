"""Turns texts into vectors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from pyllama._base import checks
from pyllama._base.progress import Progress
from pyllama._base.reprs import described
from pyllama.core.model import kinds
from pyllama.core.model.settings import Pooling, TaskSettings
from pyllama.core.native.engine import Floats
from pyllama.core.sampling import norms
from pyllama.core.sampling.norms import Norm
from pyllama.encoders import splitting
from pyllama.encoders.calls import Errand, Steps, Work
from pyllama.encoders.inputs import Items, as_list
from pyllama.encoders.packing import in_packs
from pyllama.encoders.splitting import Passage
from pyllama.encoders.task import EncoderTask
from pyllama.encoders.tokenizer import Input, like
from pyllama.sources import Source
from pyllama.sources.opening import Model

if TYPE_CHECKING:
    from typing_extensions import Unpack

PromptName = Literal["query", "document"]
# A list of arrays without pooling. `Any` spares every other caller a check for that.
Embeddings = Floats | Any

_POOLINGS: checks.Choice[Pooling] = checks.Choice(
    {"mean": "mean", "cls": "cls", "last": "last", "none": "none"}
)


class Embedder(EncoderTask):
    """Turns texts into vectors. Any number of threads and tasks can share one.

    Args:
        source: As for `LLM`. Any language model gives its hidden states, if you pass `pooling`.
        pooling: In place of the model's. With `"none"`, each text gives a row for each token.
        query_prompt: In place of the model's own, as are `document_prompt` and `default_prompt`.
        normalize: True for unit length, False for none, a number p from 1 up for the p-norm, or
            `"int16"` to make the largest magnitude 32,760.
        n_ctx: The most tokens in a text: the trained length, up to 8,192. It never exceeds a table of
            learned positions, such as BERT's 512.
        **settings: `ModelSettings` and `ComputeSettings`, as for `LLM`. `n_ubatch` defaults to 256.

    Raises:
        UnsupportedError: The model is of another kind. The message names the class to use.

    Example:
        ```python
        with pl.Embedder("sentence-transformers/all-MiniLM-L6-v2") as embedder:
            rows = embedder.embed(["Bake the loaf.", "The ferry leaves at dawn."])
            assert (rows @ embedder.embed("When does the boat go?")).argmax() == 1
        ```
    """

    dimensions: int
    """The length of a vector."""
    prompts: dict[str, str]
    """What goes before a `"query"`, and before a `"document"`."""
    default_prompt: str
    """What goes before each text of a call that names no `prompt`."""

    _operation = "embeddings"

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
        **settings: Unpack[TaskSettings],
    ) -> None:
        asked = None if pooling is None else _POOLINGS("pooling", pooling)
        self._norm = norms.checked(normalize)
        with self._opening(source, n_ctx, progress, settings):
            if (found := asked or kinds.own_pooling(self.model)) is None:
                raise kinds.wrong_kind(self.model, "Embedder needs a model that pools its tokens")
            self._pooling = found
            self.prompts = {
                "query": _prompt(self.model, "query", query_prompt),
                "document": _prompt(self.model, "document", document_prompt),
            }
            self.default_prompt = _prompt(self.model, "default", default_prompt)
        self.dimensions = self._host.worker.width

    def __repr__(self) -> str:
        vectors = f"dimensions={self.dimensions}", f"pooling={self.pooling!r}"
        return described(self, self.model.path.name, f"n_ctx={self.n_ctx}", *vectors)

    @property
    def pooling(self) -> str:
        """The pooling in use."""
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
        """Give a float32 row for each text, in order; for a lone str, just its row.

        Where the vocabulary adds no token of its own, an empty text is read as the end token.

        Args:
            texts: Pass them all in one call, which packs them into steps.
            prompt: Put that prompt before each text, in place of `default_prompt`.
            normalize: In place of the embedder's.
            truncate: Cut a text at `max_tokens`.
            add_special: False leaves out the tokens that the vocabulary puts around a text.
            progress: True for a bar, or a function of the fraction done, which runs in your thread.

        Returns:
            An array of texts by `dimensions`. With no pooling, a list of arrays of tokens by those.

        Raises:
            ContextFullError: A text is longer than `n_ctx`. The message has its index.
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
        """As `embed`, in an event loop."""
        return await self._arun(
            self._work(texts, prompt, normalize, truncate, add_special), progress
        )

    def count_tokens(
        self, texts: Iterable[str], *, prompt: PromptName | None = None, truncate: bool = False
    ) -> int:
        """Tell how many tokens `embed` would read."""
        items, cut = as_list("texts", texts), self._cut(truncate)
        return Items(self._tokenizer, "texts", items, cut, self._prefix(prompt)).count_tokens()

    @overload
    def split(
        self,
        text: str,
        *,
        tokens: int | None = None,
        overlap: int = 0,
        prompt: PromptName | None = None,
        offsets: Literal[False] = False,
    ) -> list[str]: ...
    @overload
    def split(
        self,
        text: str,
        *,
        tokens: int | None = None,
        overlap: int = 0,
        prompt: PromptName | None = None,
        offsets: Literal[True] = ...,
    ) -> list[Passage]: ...
    def split(
        self,
        text: str,
        *,
        tokens: int | None = None,
        overlap: int = 0,
        prompt: PromptName | None = None,
        offsets: bool = False,
    ) -> list[str] | list[Passage]:
        """Cut a text into slices that `embed` can read, between words where it can.

        Args:
            text: With no `overlap`, the slices join to it.
            tokens: The most in a slice, special tokens and prompt included: by default `max_tokens`.
            overlap: Each starts with up to this many tokens of the one before.
            prompt: The one that `embed` will be given.
            offsets: Give each as a `Passage`, which also says where it stands in `text`.
        """
        _ = self._host.worker
        checks.utf8("text", text)
        offsets = checks.boolean("offsets", offsets)
        prefix = self._prefix(prompt)

        def count(piece: str) -> int:
            return self._tokenizer.count(like(text, piece))

        frame = self._tokenizer.enclosure
        framing = len(frame.opening) + len(frame.closing)
        least = framing + count(prefix) + 1
        limit = self.max_tokens if tokens is None else tokens
        limit = checks.integer("tokens", limit, least, self.n_ctx)
        overlap = checks.integer("overlap", overlap, 0, limit - least)
        pieces = splitting.split(
            text,
            fits=lambda piece: framing + count(prefix + piece) <= limit,
            repeats=lambda piece: overlap > 0 and count(piece) <= overlap,
        )
        passages = [piece._replace(text=like(text, piece.text)) for piece in pieces]
        return passages if offsets else [passage.text for passage in passages]

    def _prefix(self, prompt: str | None) -> str:
        if prompt is None:
            return self.default_prompt
        return checks.Choice(self.prompts)("prompt", prompt)

    def _work(
        self,
        texts: str | Iterable[str],
        prompt: str | None,
        normalize: Norm | None,
        truncate: bool,
        add_special: bool = True,
    ) -> Work[Embeddings]:
        items, cut = as_list("texts", texts), self._cut(truncate)
        framed = checks.boolean("add_special", add_special)
        inputs = Items(self._tokenizer, "texts", items, cut, self._prefix(prompt), framed=framed)
        norm = self._norm if normalize is None else norms.checked(normalize)
        gather = _token_rows if self._pooling == "none" else _pooled_rows

        def work(call: Errand[Embeddings]) -> Steps[Embeddings]:
            result = yield from gather(call, inputs, norm)
            return result[0] if isinstance(texts, str) else result

        return work


def _prompt(model: Model, name: str, given: str | None) -> str:
    if given is None:
        return str(model.metadata.get(f"pyllama.prompt.{name}", ""))
    return checks.text(f"{name}_prompt", given)


def _pooled_rows(call: Errand[Any], inputs: Items, normalize: Norm) -> Steps[Embeddings]:
    result = np.empty((len(inputs), call.pooler.width), np.float32)

    def read(indices: list[int], pack: list[Input]) -> None:
        result[indices] = _read(call, pack, normalize)

    yield from in_packs(inputs, call.pooler, read)
    return result


def _token_rows(call: Errand[Any], inputs: Items, normalize: Norm) -> Steps[Embeddings]:
    result: dict[int, Floats] = {}

    def read(indices: list[int], pack: list[Input]) -> None:
        ends = np.cumsum([len(item.tokens) for item in pack])
        for index, rows in zip(
            indices, np.split(_read(call, pack, normalize), ends[:-1]), strict=True
        ):
            result[index] = rows.copy()  # a view would keep the whole pack alive

    yield from in_packs(inputs, call.pooler, read)
    return [result[index] for index in range(len(inputs))]


def _read(call: Errand[Any], pack: list[Input], normalize: Norm) -> Floats:
    return norms.apply(call.read([item.tokens for item in pack]), normalize)
