"""A language model that any number of threads and tasks can share."""

from __future__ import annotations

import functools
import math
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from pyllama import _checks
from pyllama._progress import Progress, reporting
from pyllama.chat import messages as chat_messages
from pyllama.chat.messages import Message, Messages
from pyllama.chat.options import ChatOptions, CompleteOptions, RenderOptions
from pyllama.chat.prompt import Prompt, PromptLike
from pyllama.chat.templates import TemplateInfo, TemplateLike, source_of
from pyllama.core import context_params
from pyllama.core.adapters import Blend, Change, blend
from pyllama.core.engine import Floats
from pyllama.core.handle import Closeable
from pyllama.core.media import Audio, Image, Media
from pyllama.core.memory import Kind
from pyllama.core.options import ModelOptions
from pyllama.core.projector import Modalities, Settings
from pyllama.errors import ClosedError, InvalidArgumentError
from pyllama.runtime.channel import Channel
from pyllama.runtime.jobs import Clearing, Job, Use
from pyllama.runtime.worker import Worker
from pyllama.sources import Source
from pyllama.sources.model import Model
from pyllama.tasks import defaults as request_defaults
from pyllama.tasks import norms, prompt_files, scoring, setup
from pyllama.tasks.conversation import Conversation, Overflow, Schema
from pyllama.tasks.defaults import DefaultAdapters
from pyllama.tasks.many import run_many
from pyllama.tasks.norms import Norm
from pyllama.tasks.preparer import Options, Preparer
from pyllama.tasks.results import Logprob, Reply, Score, Value
from pyllama.tasks.setup import Draft, LLMOptions, ProjectorSource, Setup
from pyllama.tasks.status import Status, StatusStream, status_of
from pyllama.tasks.stream import Stream
from pyllama.tasks.transcript import Transcript

if TYPE_CHECKING:
    from typing_extensions import Unpack

_OWN_KEYWORDS = (
    "n_ctx",
    "parallel",
    "cache_tokens",
    "checkpoint_bytes",
    "max_checkpoints",
    "template",
    "projector",
    "projector_gpu",
    "image_min_tokens",
    "image_max_tokens",
    "draft",
    "adapters",
    "defaults",
    "prompt_pause",
    "progress",
)
_ERRORS = _checks.Choice({"raise": False, "return": True})
_TEMPLATES_KEPT = 8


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
        checkpoint_bytes: int | None = None,
        max_checkpoints: int | None = None,
        template: TemplateLike | None = None,
        projector: Source | bool | None = True,
        projector_gpu: bool = True,
        image_min_tokens: int | None = None,
        image_max_tokens: int | None = None,
        draft: Draft = True,
        adapters: DefaultAdapters | None = None,
        defaults: ChatOptions | None = None,
        prompt_pause: float = 0,
        progress: Progress = False,
        **settings: Unpack[LLMOptions],
    ) -> None:
        _checks.checked(settings, LLMOptions, beside=_OWN_KEYWORDS)
        given = {name: value for name, value in settings.items() if value is not None}
        loading = {name: given.pop(name) for name in ModelOptions.__annotations__ if name in given}
        self.parallel = _checks.integer("parallel", parallel, 1, context_params.MAX_SEQUENCES)
        room = setup.room_for_cache(n_ctx, self.parallel, cache_tokens)
        loading = loading if isinstance(source, Model) else {**room, **loading}
        checkpoints = setup.checkpoint_limits(checkpoint_bytes, max_checkpoints)
        pause = _checks.Number(0, 1)("prompt_pause", prompt_pause)
        seeing = Settings(projector_gpu, image_min_tokens, image_max_tokens).checked()
        self._defaults = request_defaults.checked(defaults)
        self._cancellations = 0
        template = None if template is None else source_of(template)

        with ExitStack() as owned:
            self.model = setup.open_model(source, loading, progress, owned)
            drafter = setup.open_draft(draft, self.model, progress, owned)
            self._media = ProjectorSource(source, self.model, settings.get("threads"), progress)
            owned.callback(self._media.close)
            self._media.choose(projector, seeing)
            self._adapters = request_defaults.open_adapters(self.model, adapters)
            unsized = Setup(self.model, drafter, self.parallel, *checkpoints, pause, given)
            self._setup = unsized.fitted(n_ctx, cache_tokens)
            self._workers = {os.getpid(): self._setup.start()}
            self._finalizer = weakref.finalize(self, _shut_down, self._workers, owned.pop_all())
        self.n_ctx = self._worker.scheduler.context.max_positions
        new = functools.partial(Preparer, self._worker.scheduler.context, projector=self._media)
        self._preparer = new(template)
        self._other_preparer = functools.lru_cache(_TEMPLATES_KEPT)(new)

    @property
    def adapters(self) -> dict[Change, float]:
        """Those of a request that names none, with their scales. Setting them takes paths too."""
        return dict(self._adapters)

    @adapters.setter
    def adapters(self, adapters: DefaultAdapters | None) -> None:
        _ = self._worker
        self._adapters = request_defaults.open_adapters(self.model, adapters)

    @property
    def threads(self) -> int:
        """It may be set from any thread, and takes effect at the next step."""
        return self._worker.threads

    @threads.setter
    def threads(self, threads: int) -> None:
        self._worker.set_threads(threads)

    @property
    def memory_kind(self) -> Kind:
        return self._worker.scheduler.context.memory.kind

    @property
    def template_info(self) -> TemplateInfo | None:
        """What the chat template can do, or None if there is none that works."""
        _ = self._worker
        return self._preparer.renderer.info

    @property
    def modalities(self) -> Modalities:
        """This loads the model's own projector, if it has one."""
        _ = self._worker
        projector = self._media.find()
        return projector.modalities if projector else Modalities()

    def set_projector(
        self,
        projector: Source | bool | None,
        *,
        projector_gpu: bool = True,
        image_min_tokens: int | None = None,
        image_max_tokens: int | None = None,
    ) -> None:
        """Replace the projector. False frees it."""
        _ = self._worker
        settings = Settings(projector_gpu, image_min_tokens, image_max_tokens).checked()
        self._media.choose(projector, settings)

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
        **options: Unpack[CompleteOptions],
    ) -> Reply[Value]:
        """Continue a str, a Raw str, a Prompt, token ids, or a list of strs and media."""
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
        **options: Unpack[CompleteOptions],
    ) -> Reply[Value]:
        return await self.stream_complete(prompt, schema=schema, **options).aresult()

    def stream_chat(
        self,
        messages: Messages,
        *,
        schema: type[Value] | Schema = None,
        **options: Unpack[ChatOptions],
    ) -> Stream[Value]:
        return self._start(
            Preparer.chat, chat_messages.copied(messages), ChatOptions, schema, options
        )

    def stream_complete(
        self,
        prompt: PromptLike,
        *,
        schema: type[Value] | Schema = None,
        **options: Unpack[CompleteOptions],
    ) -> Stream[Value]:
        if options.get("thinking") is not None and options.get("thinking_tags") is None:
            raise InvalidArgumentError("without a template, thinking needs thinking_tags")
        copy = prompt.copy() if isinstance(prompt, list) else prompt
        return self._start(Preparer.completion, copy, CompleteOptions, schema, options)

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
        **options: Unpack[CompleteOptions],
    ) -> list[Reply[Value]]: ...
    @overload
    def complete_many(
        self,
        prompts: Iterable[PromptLike],
        *,
        errors: Literal["return"],
        progress: Progress = False,
        schema: type[Value] | Schema = None,
        **options: Unpack[CompleteOptions],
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
        return self._many(self.stream_complete, CompleteOptions, prompts, errors, progress, options)

    def render(
        self, messages: Messages, *, schema: type | Schema = None, **options: Unpack[RenderOptions]
    ) -> Prompt:
        """The prompt that `chat` would read."""
        _ = self._worker
        checked = _checks.checked(options, RenderOptions, beside=["schema"])
        return self._render(chat_messages.checked(messages), {**checked, "schema": schema})

    def tokenize(self, prompt: PromptLike) -> Prompt:
        """The prompt that `complete` would read."""
        _ = self._worker
        return self._preparer.tokenized(prompt)

    def embed_media(self, media: Image | Audio, *, normalize: Norm = False) -> Floats:
        """The rows that the model reads in place of an image or audio."""
        _ = self._worker
        _checks.instance("media", media, Media, "an Image or an Audio")
        norm, spans = norms.checked(normalize), self._preparer.renderer.project(media).spans
        return norms.apply(np.concatenate([span.rows for span in spans]), norm)

    def save_state(
        self, path: str | os.PathLike[str], prompt: PromptLike, *, cache: bool | None = None
    ) -> int:
        """Write what reading a prompt gives, up to its first medium. Returns its length in tokens."""
        return prompt_files.save(self._worker, path, self.tokenize(prompt).tokens, self._use(cache))

    def load_state(self, path: str | os.PathLike[str]) -> list[int]:
        """Put a saved state into the prefix cache, and return its tokens."""
        return prompt_files.load(self._worker, path, self._blend())

    def clear_cache(self) -> None:
        """Forget all that has been read. It takes its turn in the queue."""
        self._worker.run([Clearing(Channel())])

    def conversation(
        self,
        system: str | None = None,
        *,
        overflow: Overflow = "raise",
        max_rounds: int = 8,
        schema: type | Schema = None,
        **options: Unpack[ChatOptions],
    ) -> Conversation:
        """`options` hold for every turn. In each, the model may call tools `max_rounds` times."""
        opening = (
            [] if system is None else chat_messages.checked([{"role": "system", "content": system}])
        )
        return Conversation(self, opening, overflow, max_rounds, {**options, "schema": schema})

    def load_conversation(
        self,
        path: str | os.PathLike[str],
        *,
        overflow: Overflow | None = None,
        max_rounds: int | None = None,
        schema: type | Schema = None,
        **options: Unpack[ChatOptions],
    ) -> Conversation:
        """A file holds its options, but no code: pass the tools' functions and a schema's type again."""
        given = {**options} if schema is None else {**options, "schema": schema}
        return Conversation._load(self, path, overflow, max_rounds, given)

    def score(
        self, prompt: PromptLike, continuations: Iterable[PromptLike], *, cache: bool | None = None
    ) -> list[Score]:
        """How likely each continuation is to follow the prompt, which is read once."""
        worker, encoder = self._worker, self._preparer.renderer.encoder
        prefix = encoder.prompt(prompt)
        tails = _checks.items("continuations", continuations, "a list of continuations")
        texts = [prefix + encoder.continuation(tail) for tail in tails]
        return scoring.score(worker, texts, len(prefix), self.n_ctx, self._use(cache))

    def perplexity(self, text: PromptLike, *, cache: bool | None = None) -> float:
        """Over every token but the first, which is BOS if the model has one."""
        worker, tokens = self._worker, self._preparer.renderer.encoder.prompt(text)
        logprob, each = scoring.score(worker, [tokens], 1, self.n_ctx, self._use(cache))[0]
        return math.exp(min(-logprob / len(each), 700))

    def status(self) -> Status:
        return status_of(self._worker)

    def watch(self) -> StatusStream:
        """The status now and after each change, for `for` or `async for`."""
        return StatusStream(self._worker, self)

    def cancel(self) -> None:
        """End every reply that is running or queued. The LLM stays open."""
        self._cancellations += 1
        self._worker.cancel_replies()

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

    def _blend(self, own: Mapping[Change, float] | None = None) -> Blend:
        return blend(self.model, self._adapters if own is None else own)

    def _use(self, cache: bool | None) -> Use:
        cache = self._defaults.get("cache", True) if cache is None else cache
        return Use(self._blend(), _checks.boolean("cache", cache))

    def _preparer_for(self, options: Options) -> Preparer:
        template = options.get("template")
        return self._preparer if template is None else self._other_preparer(template)

    def _render(self, messages: list[Message], options: dict[str, Any]) -> Prompt:
        options = request_defaults.merged(self._defaults, options)
        return self._preparer_for(options).render(messages, options).prompt

    def _start(
        self,
        method: Callable[[Preparer, Any, Options, Transcript], Job],
        prompt: object,
        table: type,
        schema: object,
        given: Options,
    ) -> Stream[Any]:
        options, worker = _checks.checked(given, table, beside=["schema"]), self._worker
        options |= {} if schema is None else {"schema": schema}
        options = request_defaults.merged(self._defaults, options)
        prepare = functools.partial(method, self._preparer_for(options), prompt)
        # Now, so that an adapter may be closed as soon as this call returns.
        options["adapters"] = self._blend(options.get("adapters"))
        transcript = Transcript(Channel(), with_logprobs=options.get("logprobs") is not None)
        stream: Stream[Any] = Stream(transcript, self)
        if _in_event_loop():
            later = functools.partial(prepare, options, transcript)
            worker.submit_later(
                transcript.channel, later, has_media=chat_messages.has_media(prompt)
            )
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
        options = _checks.reusable(options)
        _checks.checked(
            {k: v for k, v in options.items() if k != "schema"},
            table,
            beside=["errors", "progress", "schema"],
        )
        items = _checks.items("prompts", prompts, "a list of prompts")
        keep_errors = _ERRORS("errors", errors)
        cancellations = self._cancellations
        with reporting(progress, "Generating") as report:
            return run_many(
                items,
                functools.partial(start, **options),
                2 * self.parallel,
                report,
                keep_errors=keep_errors,
                is_called_off=lambda: self._cancellations != cancellations,
            )


async def prompt_logprobs(
    llm: LLM, tokens: list[int], top: int, cache: bool | None
) -> list[Logprob]:
    """For a front that echoes a prompt with its likelihoods."""
    return await scoring.each_token(llm._worker, tokens, top, llm._use(cache))


def _in_event_loop() -> bool:
    asyncio = sys.modules.get("asyncio")  # if it was never imported, there is no loop
    return getattr(asyncio, "_get_running_loop", lambda: None)() is not None


def _shut_down(workers: dict[int, Worker], models: ExitStack) -> None:
    for worker in list(workers.values()):
        worker.stop()
        if worker.is_calling:  # its step is still using them
            worker.on_exit.enter_context(models.pop_all())
    models.close()
