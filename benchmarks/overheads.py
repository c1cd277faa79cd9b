"""What the runtime itself costs, each against the same work without it."""

import contextlib
import functools
import math
import statistics
import threading
import time
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import peers
import psutil
from harness import arguments, compare, rate
from shapes import large_model
from workloads import DOCUMENT, STORIES, THREADS

import pyllama as pl
from pyllama.backends import trials
from pyllama.capi import _native
from pyllama.compat.llama_cpp import Llama
from pyllama.llm.transcript import Transcript


def story(llm: pl.LLM, run: int, **options: Any) -> float:
    settings = {"max_tokens": 64, "ignore_eos": True, "seed": run, **options}
    return rate(lambda: len(llm.chat(STORIES[run % len(STORIES)], **settings).tokens))


@contextlib.contextmanager
def time_in(owner: object, name: str, totals: list[float]) -> Iterator[None]:
    original = getattr(owner, name)

    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = original(*arguments)
        totals.append(time.perf_counter() - start)
        return result

    with mock.patch.object(owner, name, timed):
        yield


def python_share(open_llm: Callable[..., pl.LLM], rounds: int) -> None:
    """All the time that is neither the engine's step nor the sampler's C++."""
    llm = open_llm()
    for callers in (1, 8):
        shares = []
        for _ in range(rounds):
            native: list[float] = []
            with time_in(_native, "step", native), time_in(_native.Chain, "select", native):
                start = time.perf_counter()
                llm.chat_many(STORIES[:callers], max_tokens=128, ignore_eos=True)
                shares.append(1 - sum(native) / (time.perf_counter() - start))
        print(f"python     {statistics.median(shares):.1%} of the time, with {callers} at once")


def drafting(open_llm: Callable[..., pl.LLM], rounds: int) -> None:
    pair = {"drafting": open_llm(), "none": open_llm(draft=False)}
    compare(
        "drafting",
        "tokens/s",
        {k: functools.partial(story, v) for k, v in pair.items()},
        4 * rounds,
    )


def queue(open_llm: Callable[..., pl.LLM], rounds: int) -> None:
    llm = open_llm(parallel=1)

    def with_queued(count: int, run: int) -> float:
        queued = threading.Event()
        first = llm.stream_chat(
            STORIES[0], max_tokens=64, ignore_eos=True, seed=run, sampler=lambda *_: queued.wait()
        )
        waiting = [llm.stream_complete("Once") for _ in range(count)]
        queued.set()
        figure = rate(lambda: len(first.result().tokens))
        waiting.clear()
        return figure

    compare(
        "queue",
        "tokens/s",
        {f"{n} queued": functools.partial(with_queued, n) for n in (1000, 0)},
        rounds,
    )
    sizes = []
    for _ in range(4):
        for stream in [llm.stream_complete("Once", max_tokens=1) for _ in range(1000)]:
            stream.result()
        sizes.append(f"{psutil.Process().memory_info().rss / 1e6:.1f}")
    print(f"queue      MB resident after each 1,000 requests: {', '.join(sizes)}")


def cancel(open_llm: Callable[..., pl.LLM], rounds: int) -> None:
    llm, waits = open_llm(n_ctx=4096), []
    tokens = (llm.model.vocab.encode(DOCUMENT) * 8)[:4000]
    for _ in range(rounds):
        stream = llm.stream_complete(tokens, cache=False)
        time.sleep(0.5)
        start = time.perf_counter()
        stream.cancel()
        stream.result()
        released = time.perf_counter()
        llm.complete(tokens[:1], max_tokens=1)
        waits.append((released - start, time.perf_counter() - start))
    released, answered = (1000 * max(column) for column in zip(*waits, strict=True))
    print(
        f"cancel     at worst, released in {released:.1f} ms and the next answer in {answered:.0f} ms"
    )


def constraints(open_llm: Callable[..., pl.LLM], rounds: int) -> None:
    """Constraints that allow any text, so that the replies are the same."""
    llm = open_llm(draft=False)
    for name, value in {"regex": "(?s).*", "grammar": "root ::= .*"}.items():
        pair = {
            name: functools.partial(story, llm, **{name: value}),
            "none": functools.partial(story, llm),
        }
        compare("constraint", "tokens/s", pair, 2 * rounds)


def parsing(open_llm: Callable[..., pl.LLM], rounds: int) -> None:
    """One streamed reply of 4,000 tokens, with a template that reasons and has a tool to call."""

    def lookup(word: str) -> None:
        """Look a word up."""

    llm = open_llm(
        n_ctx=4400, template=peers.UPSTREAM / "models/templates/Qwen-Qwen3-0.6B.jinja", draft=False
    )
    made: list[float] = []
    parses: list[float] = []
    holds, seen, script = [], 0, llm.model.vocab.encode(DOCUMENT) * 8

    def write(logits: Any, history: Any) -> None:
        logits[script[len(history)]] = 1000
        made.append(time.perf_counter())

    with time_in(Transcript, "_parse", parses):
        for chunk in llm.stream_chat("Go on.", tools=[lookup], sampler=write, max_tokens=4000):
            holds.append(time.perf_counter() - made[seen])
            seen += len(chunk.tokens)
    share = sum(parses) / (made[-1] - made[0])
    print(
        f"parsing    {share:.1%} of the time in {len(parses)} parses; "
        f"longest hold {1000 * max(holds):.0f} ms"
    )


def two_models(open_llm: Callable[..., pl.LLM], rounds: int) -> None:
    """Each wants every core. They share no weights, so neither finds the other's in a cache."""
    with open_llm() as probe:
        path = probe.model.path
    llms = [pl.LLM(path, n_ctx=512, threads=THREADS, load_mode="none", draft=False) for _ in "ab"]

    def work(callers: int, run: int) -> float:
        def write(llm: pl.LLM) -> int:
            return len(llm.chat(STORIES[run % len(STORIES)], max_tokens=64, ignore_eos=True).tokens)

        with ThreadPoolExecutor(callers) as threads:
            return rate(lambda: sum(threads.map(write, llms)))

    pair = {"together": functools.partial(work, 2), "in turn": functools.partial(work, 1)}
    compare("two_models", "tokens/s", pair, 2 * rounds)


def trial(open_llm: Callable[..., pl.LLM], rounds: int) -> None:
    """The child process that tries a file not seen before."""
    with open_llm() as llm:
        jobs = [("model", llm.model.path), ("model", large_model(llm.model.path))]
    for name in ("llama-bpe", "qwen2", "gemma-4"):
        jobs.append(("vocabulary", peers.UPSTREAM / f"models/ggml-vocab-{name}.gguf"))
    for job in jobs:
        seconds = timeit.repeat(
            functools.partial(trials.run, job, seconds=60), number=1, repeat=rounds
        )
        print(f"trial      {statistics.median(seconds):.2f} s for {job[1].name}")


def drop_in(open_llm: Callable[..., pl.LLM], rounds: int) -> None:
    """llama-cpp-python's interface against `LLM`. Both have the same seeds, and so write the same."""
    with open_llm() as probe:
        path, ends = probe.model.path, probe.model.vocab.end_tokens
    llm = pl.LLM(path, n_ctx=512, threads=THREADS, gpu_layers=0)
    llama = Llama(path, n_ctx=512, n_threads=THREADS)
    shared: dict[str, Any] = {"max_tokens": 64, "logit_bias": dict.fromkeys(ends, -math.inf)}
    shared |= {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}

    def through_llama(seed: int, **options: Any) -> str:
        messages = [{"role": "user", "content": STORIES[seed % len(STORIES)]}]
        result = llama.create_chat_completion(messages, seed=seed, **shared, **options)
        if isinstance(result, dict):
            return result["choices"][0]["message"]["content"]
        return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in result)

    def directly(seed: int, stream: bool = False, **options: Any) -> str:
        reply = llm.stream_chat(STORIES[seed % len(STORIES)], seed=seed, **shared, **options)
        return "".join(chunk.text for chunk in reply) if stream else reply.result().text

    def speed(ask: Callable[..., str], callers: int, options: dict[str, Any], run: int) -> float:
        seeds = range(run * callers, (run + 1) * callers)
        with ThreadPoolExecutor(callers) as threads:
            replies = functools.partial(threads.map, functools.partial(ask, **options), seeds)
            return rate(lambda: shared["max_tokens"] * len(list(replies())))

    if through_llama(0) != directly(0):
        raise RuntimeError("the two do not write the same")
    for name, (callers, options) in {
        "whole": (1, {}),
        "streamed": (1, {"stream": True}),
        "penalised": (1, {"repeat_penalty": 1.1}),  # LangChain's default. The texts then differ
        "4 threads": (4, {}),
    }.items():
        asks = {f"Llama, {name}": through_llama, "LLM": directly}
        pair = {k: functools.partial(speed, ask, callers, options) for k, ask in asks.items()}
        compare("drop_in", "tokens/s", pair, 2 * rounds)


ROWS = {
    "constraint": constraints,
    "parsing": parsing,
    "python": python_share,
    "drafting": drafting,
    "queue": queue,
    "cancel": cancel,
    "two_models": two_models,
    "trial": trial,
    "drop_in": drop_in,
}


def main() -> None:
    options = arguments(__doc__, list(ROWS))
    open_llm = functools.partial(
        pl.LLM, pl.Model(options.model), n_ctx=2048, parallel=8, threads=THREADS
    )
    for row in options.rows:
        ROWS[row](open_llm, options.rounds)


if __name__ == "__main__":
    main()
