"""What `LLM` and `Conversation` both do: start requests, and move states in and out of the cache."""

import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, TypeVar, cast

from pyllama.chat import messages as chat_messages
from pyllama.chat.media_parts import why_unseen
from pyllama.chat.messages import Message
from pyllama.chat.prompt import Prompt
from pyllama.chat.renderer import Renderer
from pyllama.chat.tools import tools_of
from pyllama.core.context import saving
from pyllama.core.context.state import StateData
from pyllama.core.media.media import Media
from pyllama.core.media.projector import Modalities
from pyllama.core.model.adapters import blend
from pyllama.errors import InvalidArgumentError, UnsupportedError
from pyllama.llm.loading.projectors import ProjectorSource
from pyllama.llm.options import Options
from pyllama.llm.prepare import chat, require_room
from pyllama.llm.stream import Stream
from pyllama.llm.transcript import Reader, Transcript
from pyllama.runtime.generation import Generation
from pyllama.runtime.jobs import Job, Loading, Saving, Scoring
from pyllama.runtime.request import Request
from pyllama.runtime.runtime import Runtime
from pyllama.runtime.worker import Host
from pyllama.watching.metrics import Meter
from pyllama.watching.records import CHAT, COMPLETION

T = TypeVar("T")
Prepare = Callable[[T, Options, Renderer], tuple[Request, Reader]]
Amend = Callable[[Request, list[Message] | None, Options, Renderer], Request]

_TEMPLATES_KEPT = 8


class Runner:
    """Its methods take a call's own options, and put the defaults under them."""

    def __init__(
        self, host: Host[Runtime], defaults: Options, template: str | None, media: ProjectorSource
    ) -> None:
        self.host, self.defaults, self._media = host, defaults, media
        self.model, self.traits = host.worker.executor.model, host.worker.executor.traits
        new = functools.partial(Renderer, self.model, self.traits, projector=media)
        self._renderer, self._others = new(template), functools.lru_cache(_TEMPLATES_KEPT)(new)
        self.meter = Meter(self.model.path.stem)
        self._amend: Amend | None = None

    def amend_with(self, amend: Amend) -> None:
        """It has the last word on each request for a reply, and is given a chat's messages."""
        self._amend = amend

    @property
    def fingerprints(self) -> tuple[str, str]:
        return saving.fingerprints(self.host.worker.executor)

    def renderer(self, template: str | None = None) -> Renderer:
        _ = self.host.worker
        return self._renderer if template is None else self._others(template)

    def render(self, messages: list[Message], own: Options) -> Prompt:
        options = own.over(self.defaults)
        shown, renderer = options.presentation, self.renderer(options.presentation.template)
        inputs = renderer.inputs(messages, tools_of(shown.tools), shown, options.form.schema)
        return renderer.render(inputs, options.handling.media_salt).prompt

    def start(self, prepare: Prepare[T], given: T, own: Options) -> Stream[Any]:
        options, runtime = own.over(self.defaults), self.host.worker
        renderer = self.renderer(options.presentation.template)
        adapters = blend(self.model, options.adapters)  # now, so that one may then be closed
        handling, with_logprobs = options.handling, options.limits.logprobs is not None
        transcript = Transcript(with_logprobs=with_logprobs, priority=handling.priority)
        channel, is_chat = transcript.channel, cast(object, prepare) is chat
        report = self.meter.watch(channel, CHAT if is_chat else COMPLETION, options.keywords)
        transcript.report, amend = report, self._amend

        def job() -> Job:
            request, transcript.reader = prepare(given, options, renderer)
            if amend:
                messages = cast(list[Message], given) if is_chat else None
                request = amend(request, messages, options, renderer)
            vocab, n_ctx = renderer.model.vocab, renderer.traits.positions
            return Generation(replace(request, adapters=adapters), channel, vocab, n_ctx)

        stream: Stream[Any] = Stream(transcript, self)
        try:
            runtime.enter(channel, handling.timeout)
            if _in_event_loop():
                runtime.submit_later(channel, job, has_media=chat_messages.has_media(given))
            else:
                runtime.submit(job())
        except BaseException as error:
            report.abandon(error)
            raise
        return stream

    def why_unseen(self, media: Media) -> str | None:
        projector = self._media.find()
        return why_unseen(media, projector.modalities if projector else Modalities())

    def scoring(self, tokens: list[int], start: int, own: Options) -> Scoring:
        if self.traits.has_encoder:
            raise UnsupportedError("an encoder-decoder model cannot score text")
        require_room(start, len(tokens), self.traits.positions)
        if len(tokens) <= start:
            raise InvalidArgumentError("there is no token to score: the text is too short")
        return Scoring(replace(self._reading(tokens, own), limits=own.limits), start)

    def watching(self, jobs: Sequence[Scoring]) -> ExitStack:
        """To be held while they run."""
        reports = ExitStack()
        for job in jobs:
            reports.enter_context(self.meter.watch(job.channel, "score"))
        return reports

    def state_of(self, prompt: Sequence[int], own: Options) -> StateData:
        """Up to its first medium. No file says which adapters read it, so with any, only tokens."""
        tokens = tuple(itertools.takewhile(lambda token: token >= 0, prompt))
        if prompt and not tokens:
            raise InvalidArgumentError("a state holds only the text before the first medium")
        self._require_cacheable(len(tokens))
        if (request := self._reading(tokens, own)).adapters.key:
            return StateData(tokens, len(tokens), (self.fingerprints[0], ""))
        self.host.worker.run([job := Saving(request)])
        return job.state

    def insert(self, state: StateData, own: Options) -> bool:
        """Put it into the cache, if it is of use here and there is room."""
        if state.fingerprints != self.fingerprints:
            return False
        self.host.worker.run([job := Loading(state, own.over(self.defaults).handling.cache_salt)])
        return job.is_loaded

    def load(self, state: StateData, own: Options) -> None:
        """As `insert`, or else by reading its tokens again."""
        self._require_cacheable(state.length)
        request = replace(self._reading(state.tokens or (), own), cache=True)
        if request.adapters.key or not self.insert(state, own):
            self.host.worker.run([Job(request)])

    def _reading(self, tokens: Sequence[int], own: Options) -> Request:
        options = own.over(self.defaults)
        adapters, handling = blend(self.model, options.adapters), options.handling
        return Request(tokens, adapters, handling.cache, handling.cache_salt)

    def _require_cacheable(self, length: int) -> None:
        if self.traits.has_encoder:
            raise UnsupportedError("an encoder-decoder model has no prefix cache")
        require_room(length, length, self.traits.positions)


def _in_event_loop() -> bool:
    try:
        return bool(sys.modules["asyncio"].get_running_loop())
    except (KeyError, AttributeError, RuntimeError):  # if it was never imported, there is no loop
        return False
