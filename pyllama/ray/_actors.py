"""What runs in an actor: one model, shared by the batches in flight.

Each starts with a trial request. A fault that every row would share, such as a bad pattern or no
chat template, then fails the run at once and is not written a million times.
"""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from pyllama.errors import OutputError
from pyllama.ray._columns import Layout, Outcome
from pyllama.sources import Source
from pyllama.tasks.embedder import Embedder
from pyllama.tasks.embedding_rows import embed_each
from pyllama.tasks.llm import LLM
from pyllama.tasks.results import Reply

Options = Mapping[str, Any]
_TRIAL = {"max_tokens": 0, "cache": False}


class Completing:
    def __init__(self, source: Source, settings: Options, layout: Layout, options: Options) -> None:
        self._llm, self._layout, self._options = LLM(source, **settings), layout, options
        self._llm.complete("a", **{**options, **_TRIAL})

    def __call__(self, batch: pa.Table) -> pa.Table:
        prompts = self._layout.inputs(batch)
        replies = self._llm.complete_many(prompts, errors="return", **self._options)
        return self._layout.extended(batch, [_validated(reply) for reply in replies])


class Chatting:
    def __init__(
        self,
        source: Source,
        settings: Options,
        layout: Layout,
        options: Options,
        system: str | None,
    ) -> None:
        self._llm, self._layout, self._options = LLM(source, **settings), layout, options
        self._system = system
        roles = ["user", "assistant"] if options.get("continue_final_message") else ["user"]
        trial = [{"role": role, "content": "a"} for role in roles]
        self._llm.chat(self._messages(trial), **{**options, **_TRIAL})

    def __call__(self, batch: pa.Table) -> pa.Table:
        chats = map(self._messages, self._layout.inputs(batch))
        replies = self._llm.chat_many(chats, errors="return", **self._options)
        return self._layout.extended(batch, [_validated(reply) for reply in replies])

    def _messages(self, said: Any) -> Any:
        if self._system is None or not isinstance(said, str | list) or said == []:
            return said  # if it is wrong, `chat` says why
        if isinstance(said, str) or isinstance(said[0], str):
            said = [{"role": "user", "content": said}]
        return [{"role": "system", "content": self._system}, *said]


class Embedding:
    def __init__(self, source: Source, settings: Options, layout: Layout, options: Options) -> None:
        self._embedder, self._layout, self._options = Embedder(source, **settings), layout, options
        self._embedder.embed("", **options)

    def __call__(self, batch: pa.Table) -> pa.Table:
        rows = embed_each(self._embedder, self._layout.inputs(batch), **self._options)
        return self._layout.extended(batch, [_outcome(row) for row in rows])


def _outcome(result: object) -> Outcome:
    return Outcome(None, result) if isinstance(result, Exception) else Outcome(result)


def _validated(reply: Reply[Any] | Exception) -> Outcome:
    if isinstance(reply, Reply):
        try:
            _ = reply.value
        except OutputError as error:
            return Outcome(reply, error)
    return _outcome(reply)
