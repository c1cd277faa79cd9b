"""The process of one contender: it runs a workload for each line that it is sent, and times it."""

import json
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import contenders
from contenders import Answer, Contender
from workloads import DOCUMENT, EDIT, GREEDY, PEOPLE, SAMPLED, STORIES, sentences


def story(contender: Contender, run: int, **options: Any) -> Answer:
    return contender.chat(STORIES[run % len(STORIES)], **options)


def eight(contender: Contender, run: int) -> list[Answer]:
    with ThreadPoolExecutor(len(STORIES)) as threads:
        return list(threads.map(lambda n: story(contender, n, **SAMPLED), range(len(STORIES))))


def people(contender: Contender, run: int) -> list[Answer]:
    text = f"Invent three people, as JSON ({run})."
    return [contender.chat(text, schema=PEOPLE, temperature=0, max_tokens=512)]


def first_text(contender: Contender, run: int) -> float:
    start, moments = time.perf_counter(), []
    contender.stream(
        f"{run}. {STORIES[run % len(STORIES)]}",
        lambda text: text and moments.append(time.perf_counter()),
        **{**GREEDY, "max_tokens": 8},
    )
    return moments[0] - start


def embed(contender: Contender, run: int) -> tuple[int, list[float]]:
    """How many vectors there are, and the first."""
    vectors = contender.embed(sentences(run))
    return len(vectors), [float(number) for number in vectors[0]]


WORK: dict[str, Callable[[Contender, int], Any]] = {
    "greedy": lambda contender, run: [story(contender, run, **GREEDY)],
    "sampled": lambda contender, run: [story(contender, run, **SAMPLED)],
    "logprobs": lambda contender, run: [story(contender, run, **GREEDY, logprobs=5)],
    "prompt": lambda contender, run: [contender.chat(f"{run}. {DOCUMENT[:3000]}", max_tokens=1)],
    "eight": eight,
    "schema": people,
    "edit": lambda contender, run: [contender.chat(EDIT, max_tokens=90, temperature=0)],
    "embed": embed,
    "first": first_text,
}


def main(kind: str, generator: str, encoder: str, *options: str) -> None:
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # some engines print
    contender = getattr(contenders, kind)(generator, encoder, list(options))
    with contender.resources:
        contender.chat("Hello", max_tokens=1)  # loads the model, before any threads could race to
        for row, run in map(str.split, sys.stdin):
            start = time.perf_counter()
            result = WORK[row](contender, int(run))
            print(json.dumps([time.perf_counter() - start, result]), file=results, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
