"""A language model that any number of threads and tasks can share."""

from __future__ import annotations

import functools
import math
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from pyllama import _checks
from pyllama._progress import Progress, reporting
from pyllama.chat import messages as chat_messages
from pyllama.chat.messages import Messages
from pyllama.chat.options import ChatOptions, RenderOptions
from pyllama.chat.prompt import Prompt, PromptLike
from pyllama.chat.templates import TemplateLike, source_of
from pyllama.core import adapters, context_params
from pyllama.core.engine import Floats
from pyllama.core.handle import Closeable
from pyllama.core.media import Audio, Image, Media
from pyllama.core.options import ModelOptions
from pyllama.errors import ClosedError
from pyllama.runtime.channel import Channel
from pyllama.runtime.jobs import Job
from pyllama.runtime.options import GenerationOptions
from pyllama.runtime.worker import Worker
from pyllama.sources import Source
from pyllama.sources.model import Model
from pyllama.tasks import conversation_file, scoring
from pyllama.tasks.conversation import Conversation, Overflow, Schema
from pyllama.tasks.many import run_many
from pyllama.tasks.preparer import Options, Preparer
from pyllama.tasks.results import Reply, Score, Status, Value
from pyllama.tasks.setup import Draft, LLMOptions, ProjectorSource, Setup, open_draft, open_model
from pyllama.tasks.stream import Stream
from pyllama.tasks.transcript import Transcript

if TYPE_CHECKING:
    from typing_extensions import Unpack

_OWN_KEYWORDS = (
    "n_ctx",
    "parallel",
    "cache_tokens",
    "checkpoint_bytes",
    "template",
    "projector",
    "draft",
    "progress",
)
_ERRORS = _checks.Choice({"raise": False, "return": True})


class LLM(Closeable):
    """Up to `parallel` requests are batched together, and the rest queue in order.

    One request may use `n_ctx` tokens. All share a pool of `cache_tokens`, in which what they have
    read is kept for later ones.
    """

    model: Model
    n_ctx: int
    parallel: int

    def __init__(
        self,
        source: Source | Model,
        *,
        n_ctx: int | None = None,
        parallel: int = 4,
        cache_tokens: int | None = None,
        checkpoint_bytes: int = 512 * 2**20,
        template: TemplateLike | None = None,
        projector: Source | bool | None = True,
        draft: Draft = True,
        progress: Progress = False,
        **settings: Unpack[LLMOptions],
    ) -> None:
        _checks.checked(settings, LLMOptions, beside=_OWN_KEYWORDS)
        given = {name: value for name, value in settings.items() if value is not None}
        loading = {name: given.pop(name) for name in ModelOptions.__annotations__ if name in given}
        self.parallel = _checks.integer("parallel", parallel, 1, context_params.MAX_SEQUENCES)
        checkpoint_bytes = _checks.integer("checkpoint_bytes", checkpoint_bytes, 0, sys.maxsize)
        template = None if template is None else source_of(template)

        with ExitStack() as owned:
            self.model = open_model(source, loading, progress, owned)
            n_ctx, _, pool = context_params.sizes(
                self.model, n_ctx, min(self.parallel, 2), cache_tokens
            )
            drafter = open_draft(draft, self.model, progress, owned)
            media = ProjectorSource(
                projector, source, self.model, settings.get("threads"), progress
            )
            owned.callback(media.close)
            self._setup = Setup(
                self.model, drafter, n_ctx, self.parallel, pool, checkpoint_bytes, given
            )
            self._workers = {os.getpid(): self._setup.start()}
            self._finalizer = weakref.finalize(self, _shut_down, self._workers, owned.pop_all())
        self.n_ctx = self._worker.scheduler.context.max_positions
        self._preparer = Preparer(self._worker.scheduler.context, template, media)

    def chat(
        self,
        messages: Messages,
        *,
        schema: type[Value] | Schema = None,
        **options: Unpack[ChatOptions],
    ) -> Reply[Value]:
        """Answer a str, or a list of OpenAI-style messages."""
        return self.stream_chat(messages, schema=schema, **options).result()

    def complete(
        self,
        prompt: PromptLike,
        *,
        schema: type[Value] | Schema = None,
        **options: Unpack[GenerationOptions],
    ) -> Reply[Value]:
        """Continue a str, a Raw str, a Prompt or token ids."""
        return self.stream_complete(prompt, schema=schema, **options).result()

    async def achat(
        self,
        messages: Messages,
        *,
        schema: type[Value] | Schema = None,
        **options: Unpack[ChatOptions],
    ) -> Reply[Value]:
        return await self.stream_chat(messages, schema=schema, **options).aresult()

    async def acomplete(
        self,
        prompt: PromptLike,
        *,
        schema: type[Value] | Schema = None,
        **options: Unpack[GenerationOptions],
    ) -> Reply[Value]:
        return await self.stream_complete(prompt, schema=schema, **options).aresult()

    def stream_chat(
        self,
        messages: Messages,
        *,
        schema: type[Value] | Schema = None,
        **options: Unpack[ChatOptions],
    ) -> Stream[Value]:
        prepare = functools.partial(self._preparer.chat, chat_messages.copied(messages))
        return self._start(prepare, ChatOptions, schema, options)

    def stream_complete(
        self,
        prompt: PromptLike,
        *,
        schema: type[Value] | Schema = None,
        **options: Unpack[GenerationOptions],
    ) -> Stream[Value]:
        prepare = functools.partial(
            self._preparer.completion, prompt.copy() if isinstance(prompt, list) else prompt
        )
        return self._start(prepare, GenerationOptions, schema, options)

    @overload
    def chat_many(
        self,
        prompts: Iterable[Messages],
        *,
        errors: Literal["raise"] = "raise",
        progress: Progress = False,
        schema: type[Value] | Schema = None,
        **options: Unpack[ChatOptions],
    ) -> list[Reply[Value]]: ...
    @overload
    def chat_many(
        self,
        prompts: Iterable[Messages],
        *,
        errors: Literal["return"],
        progress: Progress = False,
        schema: type[Value] | Schema = None,
        **options: Unpack[ChatOptions],
    ) -> list[Reply[Value] | Exception]: ...
    def chat_many(
        self,
        prompts: Iterable[Messages],
        *,
        errors: str = "raise",
        progress: Progress = False,
        **options: Any,
    ) -> list[Any]:
        """The replies in order. With `errors="return"`, a failure stands in its reply's place."""
        return self._many(self.stream_chat, ChatOptions, prompts, errors, progress, options)

    @overload
    def complete_many(
        self,
        prompts: Iterable[PromptLike],
        *,
        errors: Literal["raise"] = "raise",
        progress: Progress = False,
        schema: type[Value] | Schema = None,
        **options: Unpack[GenerationOptions],
    ) -> list[Reply[Value]]: ...
    @overload
    def complete_many(
        self,
        prompts: Iterable[PromptLike],
        *,
        errors: Literal["return"],
        progress: Progress = False,
        schema: type[Value] | Schema = None,
        **options: Unpack[GenerationOptions],
    ) -> list[Reply[Value] | Exception]: ...
    def complete_many(
        self,
        prompts: Iterable[PromptLike],
        *,
        errors: str = "raise",
        progress: Progress = False,
        **options: Any,
    ) -> list[Any]:
        """As `chat_many`, for `complete`."""
        return self._many(
            self.stream_complete, GenerationOptions, prompts, errors, progress, options
        )

    def render(self, messages: Messages, **options: Unpack[RenderOptions]) -> Prompt:
        """The prompt that `chat` would read."""
        _ = self._worker
        checked = _checks.checked(options, RenderOptions)
        return self._preparer.render(chat_messages.checked(messages), checked).prompt

    def embed_media(self, media: Image | Audio) -> Floats:
        """The rows that the model reads in place of an image or audio."""
        _ = self._worker
        _checks.instance("media", media, Media, "an Image or an Audio")
        return np.concatenate([span.rows for span in self._preparer.renderer.project(media).spans])

    def conversation(
        self,
        system: str | None = None,
        *,
        overflow: Overflow = "raise",
        max_rounds: int = 8,
        **options: Unpack[ChatOptions],
    ) -> Conversation:
        """`options` hold for every turn. In each, the model may call tools `max_rounds` times."""
        opening = (
            [] if system is None else chat_messages.checked([{"role": "system", "content": system}])
        )
        return Conversation(self, opening, overflow, max_rounds, options)

    def load_conversation(
        self,
        path: str | os.PathLike[str],
        *,
        overflow: Overflow | None = None,
        max_rounds: int | None = None,
        **options: Unpack[ChatOptions],
    ) -> Conversation:
        """A file holds its tools' descriptions, but no code: pass the functions again as `tools`."""
        saved = conversation_file.load(self, path)
        rounds = saved.max_rounds if max_rounds is None else max_rounds
        return Conversation(
            self,
            saved.messages,
            overflow or saved.overflow,
            rounds,
            {"tools": saved.tools, **options},
        )

    def score(self, prompt: PromptLike, continuations: Iterable[PromptLike]) -> list[Score]:
        """How likely each continuation is to follow the prompt, which is read once."""
        worker, encoder = self._worker, self._preparer.renderer.encoder
        prefix = encoder.prompt(prompt)
        tails = _checks.items("continuations", continuations, "a list of continuations")
        return scoring.score(
            worker, [prefix + encoder.continuation(tail) for tail in tails], len(prefix), self.n_ctx
        )

    def perplexity(self, text: PromptLike) -> float:
        """Over every token but the first, which is BOS if the model has one."""
        worker, tokens = self._worker, self._preparer.renderer.encoder.prompt(text)
        logprob, each = scoring.score(worker, [tokens], 1, self.n_ctx)[0]
        return math.exp(min(-logprob / len(each), 700))

    def status(self) -> Status:
        worker = self._worker
        scheduler = worker.scheduler
        return Status(
            running=sum(not job.channel.ended for job in scheduler.admitted.copy()),
            queued=len(worker.channels_waiting),
            parallel=self.parallel,
            cached_tokens=sum(len(slot.tokens) for slot in scheduler.cache.slots),
            cache_tokens=scheduler.context.cache_tokens,
            checkpoint_bytes=scheduler.cache.checkpoint_bytes,
        )

    @property
    def closed(self) -> bool:
        return not self._finalizer.alive or self.model.closed

    def close(self) -> None:
        """Cancel every request and free the memory. A Model that was passed in stays open."""
        self._finalizer()

    @property
    def _worker(self) -> Worker:
        if not self._finalizer.alive:
            raise ClosedError("this LLM is closed")
        _ = self.model.handle
        if (process := os.getpid()) not in self._workers:  # threads do not survive a fork
            worker = self._setup.start()
            if self._workers.setdefault(process, worker) is not worker:
                worker.stop()
        return self._workers[process]

    def _start(
        self,
        prepare: Callable[[Options, Transcript], Job],
        table: type,
        schema: object,
        given: Options,
    ) -> Stream[Any]:
        options, worker = _checks.checked(given, table, beside=["schema"]), self._worker
        options |= {} if schema is None else {"schema": schema}
        # Now, so that an adapter may be closed as soon as this call returns.
        options["adapters"] = adapters.blend(self.model, options.get("adapters", {}))
        transcript = Transcript(Channel(), with_logprobs=options.get("logprobs") is not None)
        stream: Stream[Any] = Stream(transcript, self)
        if _in_event_loop():
            worker.submit_later(transcript.channel, functools.partial(prepare, options, transcript))
        else:
            worker.submit(prepare(options, transcript))
        return stream

    def _many(
        self,
        start: Callable[..., Stream[Any]],
        table: type,
        prompts: Iterable[Any],
        errors: str,
        progress: Progress,
        options: Options,
    ) -> list[Reply[Any] | Exception]:
        _checks.checked(
            {k: v for k, v in options.items() if k != "schema"},
            table,
            beside=["errors", "progress", "schema"],
        )
        items = _checks.items("prompts", prompts, "a list of prompts")
        keep_errors = _ERRORS("errors", errors)
        with reporting(progress, "Generating") as report:
            return run_many(
                items,
                functools.partial(start, **options),
                2 * self.parallel,
                report,
                keep_errors=keep_errors,
            )


def _in_event_loop() -> bool:
    asyncio = sys.modules.get("asyncio")  # if it was never imported, there is no loop
    return getattr(asyncio, "_get_running_loop", lambda: None)() is not None


def _shut_down(workers: dict[int, Worker], models: ExitStack) -> None:
    for worker in list(workers.values()):
        worker.stop()
        if worker.is_calling:  # its step is still using them
            worker.on_exit.enter_context(models.pop_all())
    models.close()
