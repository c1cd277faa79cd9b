"""A language model that any number of threads and tasks can share."""

from __future__ import annotations

import functools
import os
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from pyllama._base import checks
from pyllama._base.progress import Progress, reporting
from pyllama._base.reprs import described
from pyllama.chat import messages as chat_messages
from pyllama.chat.messages import Messages
from pyllama.chat.prompt import Prompt, PromptLike
from pyllama.chat.templates import TemplateInfo, TemplateLike, source_of
from pyllama.core.context import parameters
from pyllama.core.context.state import State, data_of
from pyllama.core.media.audio import Audio
from pyllama.core.media.image import Image
from pyllama.core.media.media import Media
from pyllama.core.media.needs import ProjectorSettings
from pyllama.core.media.projector import Modalities
from pyllama.core.media.video import Video
from pyllama.core.model.adapters import Change
from pyllama.core.model.model import Kind
from pyllama.core.model.settings import ContextSettings, ModelSettings, TaskSettings
from pyllama.core.native.engine import Floats
from pyllama.core.native.handle import Closeable
from pyllama.core.sampling import norms
from pyllama.core.sampling.norms import Norm
from pyllama.errors import InvalidArgumentError, StateError
from pyllama.llm import prepare
from pyllama.llm.conversations.calling import Approve
from pyllama.llm.conversations.conversation import Conversation, Overflow, Schema, restored
from pyllama.llm.conversations.file_objects import File
from pyllama.llm.conversations.history import History
from pyllama.llm.items import Defaults, Item, require_many
from pyllama.llm.keywords import CacheOptions, ChatOptions, CompleteOptions, RenderOptions
from pyllama.llm.loading import caching, drafting, projectors, setup
from pyllama.llm.loading.drafting import Draft
from pyllama.llm.loading.home import Home
from pyllama.llm.loading.projectors import ProjectorSource
from pyllama.llm.many import Bulk
from pyllama.llm.options import Options
from pyllama.llm.research import perplexity, samples
from pyllama.llm.results import Logprob, Reply, Score, Value
from pyllama.llm.runner import Runner
from pyllama.llm.status import Status, StatusStream, status_of
from pyllama.llm.stream import Stream
from pyllama.runtime.jobs import Scoring
from pyllama.runtime.worker import Host
from pyllama.sources import Source
from pyllama.sources.adapters.opening import DefaultAdapters, open_all, with_scales
from pyllama.sources.opening import Model, opened
from pyllama.watching.metrics import Metrics

if TYPE_CHECKING:
    from typing_extensions import Unpack

_ERRORS = checks.Choice({"raise": False, "return": True})


class LLM(Closeable):
    """A language model that any number of threads and tasks can share, with no lock.

    Up to `parallel` requests are batched together, and the rest queue by `priority`. What they have read
    is kept for later ones. Sizes that you leave out shrink if memory is short, with a warning.

    In a forked child, one on the CPU starts again with an empty cache, and shares the weights.

    Args:
        source: A GGUF file, a folder, `"org/repo[:QUANT]"`, or a `Model` that you have loaded.
        n_ctx: Tokens in one request, prompt and reply together: the trained length, up to 8,192.
        parallel: Requests that run at once, up to 256 and up to `n_ubatch`.
        max_queue: How many more replies may wait, before `QueueFullError`. There is no default limit.
        cache_tokens: The pool that all requests share: `2 * n_ctx`, or `n_ctx` with `parallel=1`.
        cache_bytes: RAM for what has left the pool: a quarter of the memory that is free beside the
            weights, up to 8 GiB. 0 is none.
        cache_dir: A folder that also keeps prompts, for a restart and for other processes.
        cache_dir_bytes: The most that it holds: 16 GiB.
        checkpoint_bytes: For checkpoints: a quarter of the free memory, up to 512 MiB. 0 is none.
        max_checkpoints: The most checkpoints, in all slots together. By default there is no limit.
        template: Jinja text, a file or a built-in name, in place of the model's chat template.
        projector: For media: True for the model's own, fetched and loaded when media first come; a
            source, loaded at once; or False or None. For a `Model`, True looks only beside its file.
        projector_gpu: False keeps the projector on the CPU.
        image_min_tokens: The fewest tokens to which an image is scaled, unless its size is fixed.
        image_max_tokens: The most, up to 16,384, for a video's frames too. Both default to the
            projector's.
        draft: What guesses ahead, which changes no token. True is repeats in the text, and the model's
            own MTP head if it has one. `"ngram"` is repeats alone, and False is nothing. A source is
            an MTP, EAGLE-3 or DFlash head, or a smaller model, and is placed as the model is.
        adapters: Those of a request that names none. A source stands for the `Adapter` that it opens.
        defaults: Options for every request, such as `{"seed": 1}`, but not `schema`, `tools`,
            `template`, `adapters`, `validate` or `continue_final_message`. A request with tools or a
            constraint of its own gets no default constraint.
        prompt_pause: Seconds of rest between the steps of a prompt, up to 1, to spare a hot machine.
            Other requests wait too.
        progress: True for a bar while loading, or a function of the fraction done.
        **settings: `ComputeSettings`, and `ModelSettings` unless the model is loaded already. Here
            `swa_full` defaults to False, and `fit_tokens` to the pool.

    Raises:
        BackendError: There is not enough memory, or a device is missing.
        ModelError: The model or projector cannot be found, fetched or loaded, or they do not match.
        UnsupportedError: The model does not predict the next token.

    Example:
        ```python
        with pl.LLM("HuggingFaceTB/SmolLM2-135M-Instruct", n_ctx=256) as small:
            print(small.chat("Name a colour.", max_tokens=8).text)
        ```
    """

    model: Model
    """The weights and the vocabulary."""
    n_ctx: int
    """The most tokens in one request, as in effect."""
    parallel: int
    """How many requests run at once."""

    def __init__(
        self,
        source: Source | Model,
        *,
        n_ctx: int | None = None,
        parallel: int = 4,
        max_queue: int | None = None,
        cache_tokens: int | None = None,
        cache_bytes: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_dir_bytes: int | None = None,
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
        **settings: Unpack[TaskSettings],
    ) -> None:
        checked = checks.checked(settings, TaskSettings, beside=checks.keywords_of(LLM.__init__))
        self.parallel = checks.integer("parallel", parallel, 1, parameters.MAX_SEQUENCES)
        room = setup.room_for_cache(n_ctx, self.parallel, cache_tokens)
        sizes = checkpoint_bytes, max_checkpoints, cache_bytes, cache_dir_bytes
        tiers = caching.Caching(*sizes, caching.made_folder(cache_dir))
        starter = setup.Setup(tiers, prompt_pause, max_queue)
        seeing = ProjectorSettings(projector_gpu, image_min_tokens, image_max_tokens).checked()
        options = setup.default_options(defaults)
        template = None if template is None else source_of(template)
        self._cancellations, self._progress = 0, progress

        changes, choice = with_scales(adapters), projectors.resolved(projector, progress)
        home, loading = Home(source), checks.part(checked, ModelSettings)

        with ExitStack() as owned:
            if isinstance(source, Model):
                model = opened(source, loading, progress, owned)
            else:
                on_gpu = seeing.gpu and choice
                model = setup.open_model(home, room | loading, on_gpu, changes, progress)
                owned.enter_context(model)
            self.model = model
            guesser = drafting.open_guesser(draft, home, model, progress, owned)
            self._media = ProjectorSource(home.source, model, checked.get("threads"), progress)
            owned.callback(self._media.close)
            # Before the sizes are chosen, for the memory that is then free.
            options = options.updated({"adapters": open_all(model, changes, progress)})
            blueprints = setup.blueprints(
                model,
                guesser,
                (n_ctx, self.parallel, cache_tokens),
                checks.part(checked, ContextSettings),
                projectors.needs_of(projectors.at_hand(choice, home), model, seeing),
            )
            self._media.choose(choice, seeing, blueprints[0].step_size)
            start = functools.partial(starter.start, blueprints, guesser)
            self._host = Host(start, model, owned, at_exit=True)
        self._runner = Runner(self._host, options, template, self._media)
        self.n_ctx = self._runner.traits.positions

    def __repr__(self) -> str:
        return described(
            self, self.model.path.name, f"n_ctx={self.n_ctx}", f"parallel={self.parallel}"
        )

    @property
    def adapters(self) -> dict[Change, float]:
        """Those of a request that names none, with their scales. Setting them takes paths too."""
        return dict(self._runner.defaults.adapters)

    @adapters.setter
    def adapters(self, adapters: DefaultAdapters | None) -> None:
        _ = self._host.worker
        scales = open_all(self.model, with_scales(adapters))
        self._runner.defaults = self._runner.defaults.updated({"adapters": scales})

    @property
    def threads(self) -> int:
        """The CPU threads. It may be set from any thread, and takes effect at the next step."""
        return self._host.worker.threads

    @threads.setter
    def threads(self, threads: int) -> None:
        self._host.worker.set_threads(threads)

    @property
    def memory_kind(self) -> Kind:
        """All but `"attention"` need checkpoints to go back in a prompt."""
        return self._host.worker.executor.traits.kind

    @property
    def template_info(self) -> TemplateInfo | None:
        """What the chat template can do, or None if there is none that works."""
        return self._runner.renderer().info

    @property
    def modalities(self) -> Modalities:
        """What it takes besides text. This loads the model's own projector, if it has one."""
        _ = self._host.worker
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
        """Replace the projector, or with False free it. The arguments and errors are those of `LLM`.

        A request that is encoding media at that moment may get `ClosedError`.
        """
        n_ubatch = self._host.worker.executor.traits.n_ubatch
        settings = ProjectorSettings(projector_gpu, image_min_tokens, image_max_tokens).checked()
        self._media.choose(projectors.resolved(projector, self._progress), settings, n_ubatch)

    @overload
    def chat(
        self,
        messages: Messages,
        *,
        n: None = None,
        schema: type[Value] | Schema = None,
        **options: Unpack[ChatOptions],
    ) -> Reply[Value]: ...
    @overload
    def chat(
        self,
        messages: Messages,
        *,
        n: int,
        schema: type[Value] | Schema = None,
        **options: Unpack[ChatOptions],
    ) -> list[Reply[Value]]: ...
    def chat(
        self,
        messages: Messages,
        *,
        n: int | None = None,
        schema: type[Value] | Schema = None,
        **options: Unpack[ChatOptions],
    ) -> Reply[Value] | list[Reply[Value]]:
        """Answer a question or a history, through the model's chat template.

        Args:
            messages: A str, or a list of strs and media, for one user message; or a list of dicts such
                as `{"role": "system", "content": "Be brief."}`, as in OpenAI's API.
            n: Up to 1,024 gives a list of that many replies, even of one. Each is a request of its own,
                and reply `i` uses `seed + i`. Unless `cache=False`, the prompt is read once.
            schema: A pydantic model, dataclass, TypedDict or other type, or a JSON Schema dict. The
                answer is held to it, and is the reply's `value`.
            **options: `ChatOptions` has them all. The usual ones are `max_tokens` (until `n_ctx` is
                full), `temperature` (0.8, and 0 picks the likeliest token), `seed`, `stop` (a str or a
                list), `choices` (the answers allowed), `tools` (a list of functions) and `thinking`
                (False, or a budget in tokens).

        Returns:
            The reply, with its `text`, `finish_reason`, `reasoning`, `tool_calls` and `usage`. No tool
            is run: a `conversation` does that.

        Raises:
            ContextFullError: The prompt leaves no room in `n_ctx`.
            InvalidArgumentError: A message or an option is wrong.
            QueueFullError: `max_queue` requests are waiting.
            RequestTimeoutError: `timeout` ran out.
            UnsupportedError: The model or its template cannot do what is asked.

        Example:
            ```python
            history = [{"role": "user", "content": "Name a planet."}]
            history.append(llm.chat(history, max_tokens=8).message)
            assert llm.chat("Is Paris in France?", schema=bool).value in (True, False)
            ```
        """
        return samples.results(self.stream_chat(messages, n=n, schema=schema, **options))

    @overload
    def complete(
        self,
        prompt: PromptLike,
        *,
        n: None = None,
        schema: type[Value] | Schema = None,
        **options: Unpack[CompleteOptions],
    ) -> Reply[Value]: ...
    @overload
    def complete(
        self,
        prompt: PromptLike,
        *,
        n: int,
        schema: type[Value] | Schema = None,
        **options: Unpack[CompleteOptions],
    ) -> list[Reply[Value]]: ...
    def complete(
        self,
        prompt: PromptLike,
        *,
        n: int | None = None,
        schema: type[Value] | Schema = None,
        **options: Unpack[CompleteOptions],
    ) -> Reply[Value] | list[Reply[Value]]:
        """Continue a text, with no template. It returns and raises as `chat` does.

        Args:
            prompt: A str, which gets BOS if the model uses one; a `Raw` str; a `Prompt`; token ids; or
                a list of strs and media.
            n: As for `chat`.
            schema: As for `chat`, though the model is not shown it.
            **options: See `CompleteOptions`.

        Example:
            ```python
            print(llm.complete("The capital of France is", max_tokens=4).text)
            ```
        """
        return samples.results(self.stream_complete(prompt, n=n, schema=schema, **options))

    @overload
    async def achat(
        self,
        messages: Messages,
        *,
        n: None = None,
        schema: type[Value] | Schema = None,
        **options: Unpack[ChatOptions],
    ) -> Reply[Value]: ...
    @overload
    async def achat(
        self,
        messages: Messages,
        *,
        n: int,
        schema: type[Value] | Schema = None,
        **options: Unpack[ChatOptions],
    ) -> list[Reply[Value]]: ...
    async def achat(
        self,
        messages: Messages,
        *,
        n: int | None = None,
        schema: type[Value] | Schema = None,
        **options: Unpack[ChatOptions],
    ) -> Reply[Value] | list[Reply[Value]]:
        """As `chat`, in an event loop. Cancelling the task cancels the request."""
        return await samples.aresults(self.stream_chat(messages, n=n, schema=schema, **options))

    @overload
    async def acomplete(
        self,
        prompt: PromptLike,
        *,
        n: None = None,
        schema: type[Value] | Schema = None,
        **options: Unpack[CompleteOptions],
    ) -> Reply[Value]: ...
    @overload
    async def acomplete(
        self,
        prompt: PromptLike,
        *,
        n: int,
        schema: type[Value] | Schema = None,
        **options: Unpack[CompleteOptions],
    ) -> list[Reply[Value]]: ...
    async def acomplete(
        self,
        prompt: PromptLike,
        *,
        n: int | None = None,
        schema: type[Value] | Schema = None,
        **options: Unpack[CompleteOptions],
    ) -> Reply[Value] | list[Reply[Value]]:
        """As `complete`, in an event loop."""
        return await samples.aresults(self.stream_complete(prompt, n=n, schema=schema, **options))

    @overload
    def stream_chat(
        self,
        messages: Messages,
        *,
        n: None = None,
        schema: type[Value] | Schema = None,
        **options: Unpack[ChatOptions],
    ) -> Stream[Value]: ...
    @overload
    def stream_chat(
        self,
        messages: Messages,
        *,
        n: int,
        schema: type[Value] | Schema = None,
        **options: Unpack[ChatOptions],
    ) -> list[Stream[Value]]: ...
    def stream_chat(
        self,
        messages: Messages,
        *,
        n: int | None = None,
        schema: type[Value] | Schema = None,
        **options: Unpack[ChatOptions],
    ) -> Stream[Value] | list[Stream[Value]]:
        """As `chat`, and return at once. In an event loop, a bad prompt raises when it is read.

        Returns:
            A `Stream` of chunks, for `for` or `async for`. Its `result()` is the whole reply. With
            `n`, a list of them.

        Example:
            ```python
            for chunk in llm.stream_chat("Count to five.", max_tokens=8):
                print(chunk.text, end="")
            ```
        """
        own = Options().updated({**options, "schema": schema})
        return samples.started(self._chat, messages, n, own, self._runner.defaults)

    @overload
    def stream_complete(
        self,
        prompt: PromptLike,
        *,
        n: None = None,
        schema: type[Value] | Schema = None,
        **options: Unpack[CompleteOptions],
    ) -> Stream[Value]: ...
    @overload
    def stream_complete(
        self,
        prompt: PromptLike,
        *,
        n: int,
        schema: type[Value] | Schema = None,
        **options: Unpack[CompleteOptions],
    ) -> list[Stream[Value]]: ...
    def stream_complete(
        self,
        prompt: PromptLike,
        *,
        n: int | None = None,
        schema: type[Value] | Schema = None,
        **options: Unpack[CompleteOptions],
    ) -> Stream[Value] | list[Stream[Value]]:
        """As `stream_chat`, for `complete`."""
        own = Options().updated({**options, "schema": schema}, CompleteOptions)
        return samples.started(self._complete, prompt, n, own, self._runner.defaults)

    @overload
    def map(
        self,
        prompts: Iterable[Item],
        *,
        system: str | None = None,
        complete: bool = False,
        return_exceptions: Literal[False] = False,
        schema: type[Value] | Schema = None,
        **options: Unpack[ChatOptions],
    ) -> Generator[Reply[Value], None, None]: ...
    @overload
    def map(
        self,
        prompts: Iterable[Item],
        *,
        system: str | None = None,
        complete: bool = False,
        return_exceptions: bool,
        schema: type[Value] | Schema = None,
        **options: Unpack[ChatOptions],
    ) -> Generator[Reply[Value] | Exception, None, None]: ...
    def map(
        self,
        prompts: Iterable[Item],
        *,
        system: str | None = None,
        complete: bool = False,
        return_exceptions: bool = False,
        **options: Any,
    ) -> Generator[Any, None, None]:
        """Yield the reply to each item, in order, as soon as it and those before it are ready.

        `2 * parallel` are under way at a time, and at most `32 * parallel` items are read ahead. Closing
        or dropping the generator cancels them. At Ctrl-C it yields what was finished, and then raises:
        without `return_exceptions`, as far as the first reply that was not.

        Args:
            prompts: Any iterable, even an endless one. An item is what `chat` takes, or a dict or a
                table's row of `prompt` or `messages`, whose own `system` and options win. Its `id` is
                ignored, and its `template` cannot be a file. If the iterable raises, the earlier replies
                come first. It is read in the caller's thread, so no reply comes while it blocks.
            system: A system message, for each item that has none.
            complete: True continues each prompt as `complete` does, with no template.
            return_exceptions: True yields a bad item's error in its place. By default it is raised in
                its turn, with its index. A reply that is cut short is no failure.
            **options: As for `chat`, with `schema`. They hold for each.

        Example:
            ```python
            items = ["Name a fruit.", {"prompt": "Is ice cold?", "choices": ["yes", "no"]}]
            for reply in llm.map(items, max_tokens=4):
                print(reply.text)
            ```
        """
        require_many(prompts, may_be_async=False)
        return self._mapping(complete, system, return_exceptions, options).each(prompts)

    @overload
    def amap(
        self,
        prompts: Iterable[Item] | AsyncIterable[Item],
        *,
        system: str | None = None,
        complete: bool = False,
        return_exceptions: Literal[False] = False,
        schema: type[Value] | Schema = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncGenerator[Reply[Value], None]: ...
    @overload
    def amap(
        self,
        prompts: Iterable[Item] | AsyncIterable[Item],
        *,
        system: str | None = None,
        complete: bool = False,
        return_exceptions: bool,
        schema: type[Value] | Schema = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncGenerator[Reply[Value] | Exception, None]: ...
    def amap(
        self,
        prompts: Iterable[Item] | AsyncIterable[Item],
        *,
        system: str | None = None,
        complete: bool = False,
        return_exceptions: bool = False,
        **options: Any,
    ) -> AsyncGenerator[Any, None]:
        """As `map`, for `async for`. It takes an async iterable too."""
        require_many(prompts, may_be_async=True)
        return self._mapping(complete, system, return_exceptions, options).aeach(prompts)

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
        """Answer many chats in shared steps.

        `2 * parallel` are submitted at a time, so that other callers get their turn.

        Args:
            prompts: A list of what `chat` takes, so each is a str or its own list of messages.
            errors: With `"raise"`, a failure cancels the rest and is raised, with its index. With
                `"return"`, it stands in its reply's place. A reply that is cut short is no failure.
            progress: True for a bar, or a function of the fraction done.
            **options: As for `chat`, with `schema`. They hold for each.

        Returns:
            The replies, in order.

        Example:
            ```python
            replies = llm.chat_many(["Name a fruit.", "Name a river."], max_tokens=4)
            ```
        """
        own = Options().updated(options, beside=["errors", "progress"])
        return self._many(lambda messages: self._chat(messages, own), prompts, errors, progress)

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
        own = Options().updated(options, CompleteOptions, ["errors", "progress"])
        return self._many(lambda prompt: self._complete(prompt, own), prompts, errors, progress)

    def render(
        self, messages: Messages, *, schema: type | Schema = None, **options: Unpack[RenderOptions]
    ) -> Prompt:
        """Give the prompt that `chat` would read. It takes `RenderOptions`, and raises as that does."""
        own = Options().updated({**options, "schema": schema}, RenderOptions)
        return self._runner.render(chat_messages.checked(messages), own)

    def tokenize(self, prompt: PromptLike) -> Prompt:
        """Give the prompt that `complete` would read."""
        return self._runner.renderer().tokenized(prompt)

    def embed_media(self, media: Image | Audio | Video, *, normalize: Norm = False) -> Floats:
        """Give the rows that the model reads in place of a medium, without their markup.

        Args:
            media: What to encode. `Batch.add_embeddings` takes the result, which is float32.
            normalize: As for `Embedder`.

        Raises:
            UnsupportedError: There is no projector for this kind of media.
            ContextFullError: It takes more than `n_ctx` tokens.
        """
        renderer, norm = self._runner.renderer(), norms.checked(normalize)
        spans = renderer.project(
            checks.instance("media", media, Media, "an Image, an Audio or a Video")
        ).spans
        return norms.apply(np.concatenate([span.rows for span in spans]), norm)

    def save_state(
        self, path: str | os.PathLike[str], prompt: PromptLike, **options: Unpack[CacheOptions]
    ) -> int:
        """Write what reading a prompt gives, for `load_state` in this process or another.

        On memory that cannot rewind, the file serves only prompts that go on past its end.

        Args:
            path: The file to write.
            prompt: As for `complete`. The state ends before its first image or audio. To include a
                reply, pass `llm.tokenize(prompt).tokens + reply.tokens`.
            **options: `cache` and `cache_salt`.

        Returns:
            The state's length in tokens.

        Raises:
            StateError: The file cannot be written.

        Example:
            ```python
            llm.save_state("story.state", "The lighthouse stood on a rock.")
            tokens = llm.load_state("story.state")
            ```
        """
        target, own = checks.path("path", path), Options().updated(options, CacheOptions)
        State(state := self._runner.state_of(self.tokenize(prompt).tokens, own)).write(target)
        return state.length

    def load_state(
        self, path: str | os.PathLike[str], *, cache_salt: str | None = None
    ) -> list[int]:
        """Put a saved state into the prefix cache, for requests with this salt, and return its tokens.

        With other weights or cache settings, or with default adapters, they are read again.

        Raises:
            StateError: The file is damaged, or of another architecture or vocabulary.
        """
        expected, state = self._runner.fingerprints[0], data_of(State.read(path))
        if state.fingerprints[0] != expected:
            raise StateError(f"{path} is from a model of another architecture or vocabulary")
        tokens = list(state.tokens or ())
        if not tokens or not 0 <= min(tokens) <= max(tokens) < len(self.model.vocab):
            raise StateError(f"{path} has no tokens, or some that are not in its vocabulary")
        self._runner.load(state, Options().updated({"cache_salt": cache_salt}))
        return tokens

    def clear_cache(self) -> None:
        """Forget all that earlier requests have read: in the pool, in RAM and in `cache_dir`.

        It runs between two steps, ahead of the queue. Requests that are running or queued go on, and
        add nothing to the cache. If none is running, the pool is also filled with zeros.

        Raises:
            StateError: A file in `cache_dir` cannot be deleted.
        """
        self._host.worker.clear_cache()
        self._media.forget()

    def conversation(
        self,
        system: str | None = None,
        *,
        messages: Iterable[dict[str, Any]] | None = None,
        overflow: Overflow = "raise",
        max_rounds: int = 8,
        approve: Approve | None = None,
        schema: type | Schema = None,
        **options: Unpack[ChatOptions],
    ) -> Conversation:
        """Start a chat that keeps its messages, and runs its tools.

        Args:
            system: A system message. It replaces one with which `messages` start.
            messages: What has been said so far, as a list of dicts such as `Conversation.export` gives.
            overflow: For a prompt that has grown too long: `"raise"` raises `ContextFullError`, and
                `"drop_oldest"` leaves whole turns out of it.
            max_rounds: How often in one turn the model may call tools, before it must answer.
            approve: A function, async or not, that is given each valid `ToolCall` before it runs. The
                model is told if it returns a false value. What it raises ends the turn.
            schema: As for `chat`.
            **options: As for `chat`, except `continue_final_message`, `add_generation_prompt=False` and
                `validate=False`. They hold for every turn.

        Example:
            ```python
            talk = llm.conversation("Answer briefly.", max_tokens=8)
            talk.send("My name is Ada.")
            print(talk.send("What is my name?").text)
            ```
        """
        said = [] if messages is None else checks.items("messages", messages, "a list of dicts")
        history = History(said and chat_messages.checked(said))
        beside = checks.keywords_of(LLM.conversation)
        own = Options().updated({**options, "schema": schema}, beside=beside)
        talk = Conversation(self._runner, history, overflow, max_rounds, own, approve)
        if system is not None:
            talk.system = system
        return talk

    def load_conversation(
        self,
        path: File,
        *,
        overflow: Overflow | None = None,
        max_rounds: int | None = None,
        approve: Approve | None = None,
        schema: type | Schema = None,
        **options: Unpack[ChatOptions],
    ) -> Conversation:
        """Go on with a conversation that `Conversation.save` wrote to `path`.

        That may be a binary file object, which is read from where it stands to its end, and left open.
        The other arguments are those of `conversation`, and replace what was saved. A file holds no
        code, so pass again the functions as `tools`, a schema's type, `approve` and a `sampler`. An
        adapter is found by its content among those that are open on this model.

        Raises:
            StateError: The file is damaged or of another architecture or vocabulary, or it needs a
                sampler that you did not pass or an adapter that is not open.
        """
        given = {**options} if schema is None else {**options, "schema": schema}
        return restored(self._runner, path, overflow, max_rounds, approve, given)

    def score(
        self,
        prompt: PromptLike,
        continuations: Iterable[PromptLike],
        **options: Unpack[CacheOptions],
    ) -> list[Score]:
        """Give how likely each continuation is to follow the prompt, under the default adapters.

        Args:
            prompt: Text or token ids, with no media. It is read once.
            continuations: Each is tokenized apart from the prompt, so put the space at its start.
            **options: `cache` and `cache_salt`.

        Raises:
            ContextFullError: The prompt and a continuation are longer than `n_ctx`.
            UnsupportedError: The model is an encoder-decoder.

        Example:
            ```python
            paris, rome = llm.score("The capital of France is", [" Paris", " Rome"])
            assert paris.logprob > rome.logprob
            ```
        """
        tokenizer = self._runner.renderer().tokenizer
        prefix = tokenizer.prompt(prompt)
        tails = checks.items("continuations", continuations, "a list of continuations")
        return self._scores(
            [prefix + tokenizer.continuation(t) for t in tails], len(prefix), options
        )

    def perplexity(
        self,
        text: PromptLike,
        *,
        window: int | None = None,
        progress: Progress = False,
        **options: Unpack[CacheOptions],
    ) -> float:
        """Give a text's perplexity. If it fits in `n_ctx`, that is over every token but the first.

        A longer one is measured as `llama-perplexity` does. It is cut into windows, and what is left
        over is dropped. BOS replaces each one's first token, if the model uses it, and the tokens after
        its middle are scored.

        Args:
            text: Up to 64 MiB of text, or token ids.
            window: Tokens in a window, up to `n_ctx`, which is the default. If given, any text is cut.
            progress: True for a bar, or a function of the fraction done.
            **options: `cache`, which for windows is False by default, and `cache_salt`.

        Raises:
            InvalidArgumentError: The text is shorter than `window`, or has no token to score.
            UnsupportedError: The model is an encoder-decoder.
        """
        own = checks.checked(options, CacheOptions, beside=["window", "progress"])
        with reporting(progress, "Scoring") as report:
            renderer = self._runner.renderer()
            return perplexity.of_text(text, window, own, renderer, self._scores, report)

    async def alogprobs(
        self, tokens: Iterable[int], *, top: int = 0, **options: Unpack[CacheOptions]
    ) -> list[Logprob]:
        """Give a `Logprob` for each token but the first, in an event loop. It raises as `score` does.

        Args:
            tokens: Token ids, which are read as they are.
            top: How many of the likeliest tokens to give in each place, up to 1,000.
            **options: `cache` and `cache_salt`.
        """
        ids = checks.token_ids("tokens", tokens, len(self.model.vocab))
        if len(ids) < 2:
            return []
        own = Options().updated(options, CacheOptions, ["top"]).updated({"logprobs": top})
        job = self._runner.scoring(ids, 1, own)
        with self._runner.watching([job]):
            self._host.worker.submit(job)
            await job.channel.await_()
        job.channel.require_success()
        return _logprobs(job)

    def status(self) -> Status:
        """Tell which requests are running and queued, and what the cache holds."""
        return status_of(self._host.worker)

    def metrics(self) -> Metrics:
        """Give the totals of its requests so far. It may be closed."""
        return self._runner.meter.metrics()

    def watch(self) -> StatusStream:
        """Give the status now and after each change, for `for` or `async for`."""
        return StatusStream(self._host.worker, self)

    def cancel(self) -> None:
        """End as `"cancelled"` every running or queued reply, and the rest of a `map` or `chat_many`.

        It does not stop scoring, nor a tool that a conversation is running.
        """
        self._cancellations += 1
        self._host.worker.cancel_replies()

    @property
    def closed(self) -> bool:
        """Whether it, or its model, has been closed."""
        return self._host.closed

    def close(self) -> None:
        """Cancel every request and free the memory. A Model that was passed in stays open."""
        self._host.close()

    def _chat(self, messages: Messages, options: Options) -> Stream[Any]:
        return self._runner.start(prepare.chat, chat_messages.copied(messages), options)

    def _complete(self, prompt: PromptLike, options: Options) -> Stream[Any]:
        if options.presentation.thinking is not None and not options.presentation.thinking_tags:
            raise InvalidArgumentError("without a template, thinking needs thinking_tags")
        copy = prompt.copy() if isinstance(prompt, list) else prompt
        return self._runner.start(prepare.completion, copy, options)

    def _many(
        self,
        start: Callable[[Any], Stream[Any]],
        prompts: Iterable[Any],
        errors: str,
        progress: Progress,
    ) -> list[Any]:
        items = checks.items("prompts", prompts, "a list of prompts")
        bulk = self._bulk(start, keep_errors=_ERRORS("errors", errors))
        with reporting(progress, "Generating") as report:
            return bulk.all(items, report)

    def _mapping(
        self, complete: bool, system: str | None, return_exceptions: bool, options: dict[str, Any]
    ) -> Bulk:
        defaults = Defaults.of(complete, system, options)
        start = self._complete if defaults.complete else self._chat
        keep_errors = checks.boolean("return_exceptions", return_exceptions)
        return self._bulk(lambda item: start(*defaults.request(item)), keep_errors=keep_errors)

    def _bulk(self, start: Callable[[Any], Stream[Any]], *, keep_errors: bool) -> Bulk:
        cancellations, size = self._cancellations, self._host.worker.window
        return Bulk(
            start, size, lambda: self._cancellations != cancellations, keep_errors=keep_errors
        )

    def _scores(self, texts: list[list[int]], start: int, options: CacheOptions) -> list[Score]:
        own = Options().updated(options, CacheOptions)
        with self._runner.watching(jobs := [self._runner.scoring(t, start, own) for t in texts]):
            self._host.worker.run(jobs)
        each = ([entry.logprob for entry in _logprobs(job)] for job in jobs)
        return [Score(sum(logprobs), logprobs) for logprobs in each]


def _logprobs(job: Scoring) -> list[Logprob]:
    return [Logprob(piece.tokens[0], *piece.likelihoods[0]) for piece in job.channel.pieces]
