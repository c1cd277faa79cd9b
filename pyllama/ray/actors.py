"""What runs in an actor: one model, shared by the batches in flight.

Each starts with a trial request. A fault that every row would share, such as a bad pattern or no
chat template, then fails the run at once and is not written a million times.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from pyllama.encoders.embedder import Embedder
from pyllama.errors import OutputError
from pyllama.llm.llm import LLM
from pyllama.llm.results import Reply
from pyllama.ray import deaths
from pyllama.ray.columns import Layout, Outcome
from pyllama.ray.embedding import embed_each
from pyllama.sources import Source

Options = Mapping[str, Any]
_TRIAL = {"max_tokens": 0, "cache": False}


class _Actor(ABC):
    def __init__(self, source: Source, settings: Options, layout: Layout, options: Options) -> None:
        self._layout, self._options = layout, options
        with deaths.counted("loading", source):
            self._load(source, settings)

    def __call__(self, batch: pa.Table) -> pa.Table:
        inputs = self._layout.inputs(batch)
        with deaths.counted("working on", inputs):
            return self._layout.extended(batch, list(map(_outcome, self._results(inputs))))

    @abstractmethod
    def _load(self, source: Source, settings: Options) -> None: ...

    @abstractmethod
    def _results(self, inputs: list[Any]) -> Sequence[object]:
        """With each error in its row's place."""


class Completing(_Actor):
    def _load(self, source: Source, settings: Options) -> None:
        self._llm = LLM(source, **settings)
        self._llm.complete("a", **{**self._options, **_TRIAL})

    def _results(self, inputs: list[Any]) -> Sequence[object]:
        items = (_item("prompt", each) for each in inputs)
        return list(self._llm.map(items, complete=True, return_exceptions=True, **self._options))


class Chatting(_Actor):
    def __init__(
        self,
        source: Source,
        settings: Options,
        layout: Layout,
        options: Options,
        system: str | None,
    ) -> None:
        self._system = system
        super().__init__(source, settings, layout, options)

    def _load(self, source: Source, settings: Options) -> None:
        self._llm = LLM(source, **settings)
        roles = ["user", "assistant"] if self._options.get("continue_final_message") else ["user"]
        trial = [{"role": role, "content": "a"} for role in roles]
        self._llm.chat(self._messages(trial), **{**self._options, **_TRIAL})

    def _results(self, inputs: list[Any]) -> Sequence[object]:
        items = (_item("messages", self._messages(each)) for each in inputs)
        return list(self._llm.map(items, return_exceptions=True, **self._options))

    def _messages(self, said: Any) -> Any:
        if self._system is None or not isinstance(said, str | list) or said == []:
            return said  # if it is wrong, `chat` says why
        if isinstance(said, str) or isinstance(said[0], str):
            said = [{"role": "user", "content": said}]
        return [{"role": "system", "content": self._system}, *said]


class Embedding(_Actor):
    def _load(self, source: Source, settings: Options) -> None:
        self._embedder = Embedder(source, **settings)
        self._embedder.embed("", **self._options)

    def _results(self, inputs: list[Any]) -> Sequence[object]:
        return embed_each(self._embedder, inputs, **self._options)


def _item(key: str, cell: Any) -> Any:
    """A struct is a wrong cell, and must not pass for an item with options of its own."""
    return {key: cell} if isinstance(cell, Mapping) else cell


def _outcome(result: object) -> Outcome:
    if isinstance(result, Reply):
        try:
            _ = result.value
        except OutputError as error:
            return Outcome(result, error)
    return Outcome(None, result) if isinstance(result, Exception) else Outcome(result)
