"""What `n=` means: several requests for one prompt. The prefix cache reads that once for them all."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from pyllama._base import checks
from pyllama.core.sampling.sampler import Sampler
from pyllama.llm.options import Options
from pyllama.llm.results import Reply
from pyllama.llm.stream import Stream

MAX_SAMPLES = 1024

Streams = Stream[Any] | list[Stream[Any]]
Replies = Reply[Any] | list[Reply[Any]]


def started(
    start: Callable[[Any, Options], Stream[Any]],
    prompt: object,
    n: int | None,
    own: Options,
    defaults: Options,
) -> Streams:
    if n is None:
        return start(prompt, own)
    count = checks.integer("n", n, 1, MAX_SAMPLES)
    if isinstance(prompt, Iterator):  # the first request would spend it
        prompt = checks.items("the prompt", prompt)
    with ExitStack() as running:
        each = _seeded(own, defaults, count)
        streams = [running.enter_context(start(prompt, options)) for options in each]
        running.pop_all()
    return streams


def results(streams: Streams) -> Replies:
    if isinstance(streams, Stream):
        return streams.result()
    with _together(streams):
        return [stream.result() for stream in streams]


async def aresults(streams: Streams) -> Replies:
    if isinstance(streams, Stream):
        return await streams.aresult()
    with _together(streams):
        return [await stream.aresult() for stream in streams]


def _seeded(own: Options, defaults: Options, count: int) -> list[Options]:
    """One seed would make them all the same, wherever it was set."""
    sampling = own.over(defaults).sampling
    seed, sampler = sampling.get("seed"), sampling.get("sampler")
    if seed is None and isinstance(sampler, Sampler):
        seed = sampler.seed
    if seed is None:
        return [own] * count
    return [own.under({"seed": seed + index}, drops_constraint=False) for index in range(count)]


def _together(streams: list[Stream[Any]]) -> ExitStack:
    """When the wait for one fails or is interrupted, the rest are cancelled."""
    running = ExitStack()
    for stream in streams:
        running.push(stream)
    return running
