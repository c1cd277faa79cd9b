"""A language model that any number of threads and tasks can share."""

from __future__ import annotations

import math
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Literal, overload

from pyllama import _checks
from pyllama._progress import Progress, reporting
from pyllama.chat import messages as chat_messages
from pyllama.chat.messages import Messages
from pyllama.chat.prompt import Prompt, PromptLike
from pyllama.chat.renderer import Renderer
from pyllama.core import context_params
from pyllama.core.handle import Closeable
from pyllama.core.options import ModelOptions
from pyllama.errors import ClosedError, ContextFullError, InvalidArgumentError
from pyllama.runtime.channel import Channel
from pyllama.runtime.jobs import Generation, Job, Scoring
from pyllama.runtime.options import GenerationOptions, defaults_for, make_sampler
from pyllama.runtime.worker import Worker
from pyllama.sources import Source
from pyllama.sources.model import Model
from pyllama.tasks.many import run_many
from pyllama.tasks.results import Reply, Score, Status
from pyllama.tasks.setup import Draft, LLMOptions, Setup, open_draft, open_model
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
        template: str | None = None,
        draft: Draft = True,
        progress: Progress = False,
        **settings: Unpack[LLMOptions],
    ) -> None:
        _checks.checked(settings, LLMOptions, beside=_OWN_KEYWORDS)
        given = {name: value for name, value in settings.items() if value is not None}
        loading = {name: given.pop(name) for name in ModelOptions.__annotations__ if name in given}
        self.parallel = _checks.integer("parallel", parallel, 1, context_params.MAX_SEQUENCES)
        checkpoint_bytes = _checks.integer("checkpoint_bytes", checkpoint_bytes, 0, sys.maxsize)
        template = None if template is None else _checks.text("template", template)

        with ExitStack() as owned:
            self.model = open_model(source, loading, progress, owned)
            n_ctx, _, pool = context_params.sizes(
                self.model, n_ctx, min(self.parallel, 2), cache_tokens
            )
            drafter = open_draft(draft, self.model, progress, owned)
            self._setup = Setup(
                self.model, drafter, n_ctx, self.parallel, pool, checkpoint_bytes, given
            )
            self._workers = {os.getpid(): self._setup.start()}
            self._finalizer = weakref.finalize(self, _shut_down, self._workers, owned.pop_all())
        self.n_ctx = self._worker.scheduler.context.max_positions
        self._renderer = Renderer(self.model, self.n_ctx, template)
        self._defaults = defaults_for(self.model.metadata)

    def chat(self, messages: Messages, **options: Unpack[GenerationOptions]) -> Reply:
        """Answer a str, or a list of OpenAI-style messages."""
        return self.stream_chat(messages, **options).result()

    def complete(self, prompt: PromptLike, **options: Unpack[GenerationOptions]) -> Reply:
        """Continue a str, a Raw str, a Prompt or token ids."""
        return self.stream_complete(prompt, **options).result()

    async def achat(self, messages: Messages, **options: Unpack[GenerationOptions]) -> Reply:
        return await self.stream_chat(messages, **options).aresult()

    async def acomplete(self, prompt: PromptLike, **options: Unpack[GenerationOptions]) -> Reply:
        return await self.stream_complete(prompt, **options).aresult()

    def stream_chat(self, messages: Messages, **options: Unpack[GenerationOptions]) -> Stream:
        messages, renderer = chat_messages.checked(messages), self._renderer
        return self._generate(lambda: renderer.render(messages).tokens, options)

    def stream_complete(self, prompt: PromptLike, **options: Unpack[GenerationOptions]) -> Stream:
        prompt, renderer = prompt.copy() if isinstance(prompt, list) else prompt, self._renderer
        return self._generate(lambda: renderer.encoder.prompt(prompt), options)

    @overload
    def chat_many(
        self,
        prompts: Iterable[Messages],
        *,
        errors: Literal["raise"] = "raise",
        progress: Progress = False,
        **options: Unpack[GenerationOptions],
    ) -> list[Reply]: ...
    @overload
    def chat_many(
        self,
        prompts: Iterable[Messages],
        *,
        errors: Literal["return"],
        progress: Progress = False,
        **options: Unpack[GenerationOptions],
    ) -> list[Reply | Exception]: ...
    def chat_many(
        self,
        prompts: Iterable[Messages],
        *,
        errors: str = "raise",
        progress: Progress = False,
        **options: Any,
    ) -> list[Any]:
        """The replies in order. With `errors="return"`, a failed one's exception takes its place."""
        return self._many(self.stream_chat, prompts, errors, progress, options)

    @overload
    def complete_many(
        self,
        prompts: Iterable[PromptLike],
        *,
        errors: Literal["raise"] = "raise",
        progress: Progress = False,
        **options: Unpack[GenerationOptions],
    ) -> list[Reply]: ...
    @overload
    def complete_many(
        self,
        prompts: Iterable[PromptLike],
        *,
        errors: Literal["return"],
        progress: Progress = False,
        **options: Unpack[GenerationOptions],
    ) -> list[Reply | Exception]: ...
    def complete_many(
        self,
        prompts: Iterable[PromptLike],
        *,
        errors: str = "raise",
        progress: Progress = False,
        **options: Any,
    ) -> list[Any]:
        """As `chat_many`, for `complete`."""
        return self._many(self.stream_complete, prompts, errors, progress, options)

    def render(self, messages: Messages) -> Prompt:
        """The prompt that `chat` would read."""
        _ = self._worker
        return self._renderer.render(chat_messages.checked(messages))

    def score(self, prompt: PromptLike, continuations: Iterable[PromptLike]) -> list[Score]:
        """How likely each continuation is to follow the prompt, which is read once."""
        encoder = self._renderer.encoder
        prefix = encoder.prompt(prompt)
        tails = _checks.items("continuations", continuations, "a list of continuations")
        return self._score([prefix + encoder.continuation(tail) for tail in tails], len(prefix))

    def perplexity(self, text: PromptLike) -> float:
        """Over every token but the first, which is BOS if the model has one."""
        logprob, each = self._score([self._renderer.encoder.prompt(text)], 1)[0]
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

    def _generate(self, tokenize: Callable[[], list[int]], given: Mapping[str, Any]) -> Stream:
        options, worker = _checks.checked(given, GenerationOptions), self._worker
        channel, vocab, n_ctx, defaults = Channel(), self.model.vocab, self.n_ctx, self._defaults
        stream = Stream(
            Transcript(channel, with_logprobs=options.get("logprobs") is not None), self
        )

        def prepare() -> Job:
            tokens = tokenize()
            _require_room(len(tokens), len(tokens) + 1, n_ctx)
            return Generation(
                channel, tokens, make_sampler(options, defaults, vocab), vocab, n_ctx, options
            )

        if _in_event_loop():
            worker.submit_later(channel, prepare)
        else:
            worker.submit(prepare())
        return stream

    def _many(
        self,
        start: Callable[..., Stream],
        prompts: Iterable[Any],
        errors: str,
        progress: Progress,
        options: Mapping[str, Any],
    ) -> list[Reply | Exception]:
        _checks.checked(options, GenerationOptions, beside=["errors", "progress"])
        items, keep_errors = (
            _checks.items("prompts", prompts, "a list of prompts"),
            _ERRORS("errors", errors),
        )
        with reporting(progress, "Generating") as report:
            return run_many(
                items,
                lambda item: start(item, **options),
                2 * self.parallel,
                report,
                keep_errors=keep_errors,
            )

    def _score(self, sequences: list[list[int]], start: int) -> list[Score]:
        worker = self._worker
        for tokens in sequences:
            _require_room(start, len(tokens), self.n_ctx)
            if len(tokens) <= start:
                raise InvalidArgumentError("there is no token to score: the text is too short")
        jobs = [Scoring(Channel(), tokens, start) for tokens in sequences]
        try:
            for job in jobs:
                worker.submit(job)
            return [_score_of(job.channel) for job in jobs]
        finally:
            for job in jobs:
                job.channel.cancel()


def _score_of(channel: Channel) -> Score:
    channel.wait()
    if (outcome := channel.ending.outcome) != "stop":
        raise outcome if isinstance(outcome, BaseException) else ClosedError("this LLM is closed")
    logprobs = [piece.likelihoods[0].logprob for piece in channel.pieces]
    return Score(sum(logprobs), logprobs)


def _require_room(prompt: int, needed: int, n_ctx: int) -> None:
    if not prompt:
        raise InvalidArgumentError("the prompt is empty, and the model needs a token to start from")
    if needed > n_ctx:
        message = (
            f"a prompt of {prompt} tokens and what follows it need {needed}, and n_ctx is {n_ctx}"
        )
        raise ContextFullError(message, needed, n_ctx)


def _in_event_loop() -> bool:
    asyncio = sys.modules.get("asyncio")  # if it was never imported, there is no loop
    return getattr(asyncio, "_get_running_loop", lambda: None)() is not None


def _shut_down(workers: dict[int, Worker], models: ExitStack) -> None:
    for worker in list(workers.values()):
        worker.stop()
    models.close()
