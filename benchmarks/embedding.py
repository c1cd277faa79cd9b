"""Embedding against sentence-transformers, and how time and memory grow with the texts."""

import argparse
import contextlib
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from harness import arguments, compare, rate
from workloads import ENCODER, SENTENCES, TEXTS, THREADS, sentences

import pyllama as pl

Embed = Callable[[list[str]], Any]

# For each line of texts, a line with the first one's embedding. The others' need not cross the pipe.
REFERENCE = f"""
import json, sys, torch
from sentence_transformers import SentenceTransformer
torch.set_num_threads({THREADS})
model = SentenceTransformer({ENCODER!r}, device="cpu")
for line in sys.stdin:
    print(json.dumps(model.encode(json.loads(line))[:1].tolist()), flush=True)
"""


def timed(embed: Embed, times: int = 1) -> Callable[[int], float]:
    def work(run: int) -> int:
        embed(batch := sentences(run) * times)
        return len(batch)

    return lambda run: rate(lambda: work(run))


@contextlib.contextmanager
def sentence_transformers(python: Path) -> Iterator[Embed]:
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([python, "-c", REFERENCE], **pipes) as child:

        def embed(batch: list[str]) -> Any:
            print(json.dumps(batch), file=child.stdin, flush=True)
            return json.loads(child.stdout.readline() or sys.exit(f"{python} failed"))

        yield embed


def speed(embedder: pl.Embedder, options: argparse.Namespace) -> None:
    if not options.reference_python:
        sys.exit("embed needs --reference-python")
    with sentence_transformers(options.reference_python) as embed:
        if np.dot(embed(SENTENCES[:1])[0], embedder.embed(SENTENCES[0])) < 0.999:
            sys.exit("the embeddings differ, so their speeds cannot be compared")
        contenders = {"pyllama": timed(embedder.embed), "sentence-transformers": timed(embed)}
        compare("embed", "texts/s", contenders, options.rounds)


def scaling(embedder: pl.Embedder, options: argparse.Namespace) -> None:
    """At a ratio of 0.91, ten times as many texts take 11 times as long."""
    contenders = {f"{TEXTS * times} texts": timed(embedder.embed, times) for times in (10, 1)}
    compare("scaling", "texts/s", contenders, options.rounds)


def memory(embedder: pl.Embedder, options: argparse.Namespace) -> None:
    process, sizes = psutil.Process(), []

    def sample(fraction: float) -> None:
        sizes.append(process.memory_info().rss)

    embedder.embed(sentences(0), progress=sample)
    before = max(sizes)
    result = embedder.embed(sentences(0) * 10, progress=sample)
    print(
        f"memory     {len(result)} texts peak {(max(sizes) - before) / 1e6:.1f} MB above {TEXTS}, "
        f"and their result is {result.nbytes / 1e6:.1f} MB"
    )


ROWS = {"memory": memory, "embed": speed, "scaling": scaling}  # memory first, while none is spare


def main() -> None:
    own = argparse.ArgumentParser(add_help=False)
    own.add_argument("--reference-python", type=Path, help="one that has sentence-transformers")
    options = arguments(__doc__, list(ROWS), own)
    with pl.Embedder(f"{ENCODER}:F16", threads=THREADS) as embedder:
        for row in options.rows:
            ROWS[row](embedder, options)


if __name__ == "__main__":
    main()
