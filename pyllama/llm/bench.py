"""Measures how fast a model reads and generates, as llama.cpp's batched-bench does."""

from __future__ import annotations

import itertools
import random
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, Literal

from pyllama._base import checks
from pyllama._base.progress import Progress, reporting
from pyllama.core.context import parameters
from pyllama.core.context.context import Batch, Context, executor_of
from pyllama.core.model.kinds import wrong_kind
from pyllama.core.model.model import loaded
from pyllama.core.model.settings import ComputeSettings, TaskSettings
from pyllama.core.native import threads
from pyllama.errors import InvalidArgumentError, UnsupportedError
from pyllama.sources import Source
from pyllama.sources.opening import Model, opened

if TYPE_CHECKING:
    from typing_extensions import Unpack

_WARM_UP_TOKENS = 16


@dataclass(frozen=True)
class Benchmark:
    """Token counts are for each sequence. Times are medians, and speeds are of all sequences."""

    prompt_tokens: int
    """How many each sequence read."""
    generated_tokens: int
    """How many steps they then took together."""
    parallel: int
    """The number of sequences."""
    repeats: int
    """The number of timed runs."""
    prompt_seconds: float
    """For reading the prompts."""
    generation_seconds: float
    """For the steps after them."""
    cache_tokens: int
    """The room for all sequences."""
    n_batch: int
    """As used."""
    n_ubatch: int
    """As used."""
    threads: int
    """As used."""
    threads_batch: int
    """As used."""
    flash_attention: bool | Literal["auto"]
    """As asked, or `"auto"`."""
    gpu_layers: int | Literal["auto", "all"]
    """As asked, or `"auto"`."""
    devices: tuple[str, ...]
    """The names of those that held the weights."""

    @property
    def total_tokens(self) -> int:
        """Of all sequences."""
        return self.parallel * (self.prompt_tokens + self.generated_tokens)

    @property
    def seconds(self) -> float:
        """Of both phases."""
        return self.prompt_seconds + self.generation_seconds

    @property
    def prompt_speed(self) -> float:
        """In tokens a second, like the other speeds."""
        return _speed(self.parallel * self.prompt_tokens, self.prompt_seconds)

    @property
    def generation_speed(self) -> float:
        """After the prompts."""
        return _speed(self.parallel * self.generated_tokens, self.generation_seconds)

    @property
    def speed(self) -> float:
        """Over both phases."""
        return _speed(self.total_tokens, self.seconds)


def bench(
    source: Source | Model,
    *,
    prompt_tokens: int = 512,
    generated_tokens: int = 128,
    parallel: int = 1,
    repeats: int = 3,
    n_ctx: int | None = None,
    progress: Progress = False,
    **settings: Unpack[TaskSettings],
) -> Benchmark:
    """Time `parallel` sequences that each read a prompt of their own, and then generate together.

    As in llama.cpp's batched-bench, the tokens are random, and nothing is sampled, drafted or cached.

    Args:
        source: As for `LLM`, as are `progress` and `settings`.
        prompt_tokens: For each sequence, as is `generated_tokens`.
        repeats: The runs, after a warm-up, of which the median is taken.
        n_ctx: By default, just what a sequence needs.

    Raises:
        UnsupportedError: The model is not a plain decoder.
    """
    checked = checks.checked(settings, TaskSettings, beside=checks.keywords_of(bench))
    prompt_tokens = checks.integer("prompt_tokens", prompt_tokens)
    generated_tokens = checks.integer("generated_tokens", generated_tokens)
    parallel = checks.integer("parallel", parallel, 1, parameters.MAX_SEQUENCES)
    repeats = checks.integer("repeats", repeats, 1)
    if not (length := prompt_tokens + generated_tokens):
        raise InvalidArgumentError("prompt_tokens and generated_tokens cannot both be 0")
    n_ctx = length if n_ctx is None else checks.integer("n_ctx", n_ctx, length)
    given = ComputeSettings(swa_full=False) | checks.part(checked, ComputeSettings)  # as LLM has

    with ExitStack() as owned:
        model = opened(source, checked, progress, owned)
        context = owned.enter_context(Context(model, n_ctx=n_ctx, n_seq=parallel, **given))
        _require_decoder(context)
        report = owned.enter_context(reporting(progress, "Measuring"))
        _measure(context, min(prompt_tokens, _WARM_UP_TOKENS), min(generated_tokens, 1))
        times = []
        for repeat in range(repeats):
            times.append(_measure(context, prompt_tokens, generated_tokens))
            report((repeat + 1) / repeats)
        reading, generating = map(statistics.median, zip(*times, strict=True))
        return Benchmark(
            prompt_tokens,
            generated_tokens,
            parallel,
            repeats,
            prompt_seconds=reading,
            generation_seconds=generating,
            cache_tokens=context.cache_tokens,
            n_batch=context.n_batch,
            n_ubatch=context.n_ubatch,
            threads=context.threads,
            threads_batch=threads.count(given.get("threads_batch", context.threads)),
            flash_attention=given.get("flash_attention", "auto"),
            gpu_layers=loaded(model).settings.get("gpu_layers", "auto"),
            devices=tuple(device.name for device in model.devices),
        )


def _require_decoder(context: Context) -> None:
    if not (traits := executor_of(context).traits).generates:
        raise wrong_kind(context.model, "bench needs a model that predicts the next token")
    if traits.has_encoder:
        raise UnsupportedError("bench cannot measure an encoder-decoder model")


def _measure(context: Context, prompt_tokens: int, generated_tokens: int) -> tuple[float, float]:
    context.memory.clear()
    sequences, vocabulary = range(context.n_seq), range(len(context.model.vocab))
    choose = random.Random(0).choices
    with Batch(context) as batch:

        def read(count: int, *, is_last: bool) -> None:
            batch.clear()
            for seq in sequences:
                batch.add(choose(vocabulary, k=count), seq, "last" if is_last else "none")
            context.decode(batch)
            if is_last:
                context.logits(-1)  # waits for a device that works in the background

        def read_prompts() -> None:
            step = context.n_batch // context.n_seq
            for start, end in itertools.pairwise([*range(0, prompt_tokens, step), prompt_tokens]):
                read(end - start, is_last=end == prompt_tokens)

        def generate() -> None:
            for _ in range(generated_tokens):
                read(1, is_last=True)

        return _timed(read_prompts), _timed(generate)


def _timed(work: Callable[[], None]) -> float:
    start = perf_counter()
    work()
    return perf_counter() - start


def _speed(tokens: int, seconds: float) -> float:
    return tokens / seconds if tokens else 0.0
