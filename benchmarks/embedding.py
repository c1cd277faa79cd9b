"""Embedding 200 sentences in one call, against llama-server and sentence-transformers."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil
from against_llama_server import request, server
from harness import THREADS, arguments, compare, peer, rate
from workloads import SENTENCES

import pyllama as pl

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = 200
Embed = Callable[[list[str]], Any]

# For each line of texts, a line with the first one's embedding. The others' need not cross the pipe.
REFERENCE = f"""
import json, sys, torch
from sentence_transformers import SentenceTransformer
torch.set_num_threads({THREADS})
model = SentenceTransformer({MODEL!r}, device="cpu")
for line in sys.stdin:
    print(json.dumps(model.encode(json.loads(line))[:1].tolist()), flush=True)
"""


def texts(run: int) -> list[str]:
    start = TEXTS * (run % (len(SENTENCES) // TEXTS))
    return SENTENCES[start : start + TEXTS]


def timed(embed: Embed, times: int = 1) -> Callable[[int], float]:
    def work(run: int) -> int:
        embed(batch := texts(run) * times)
        return len(batch)

    return lambda run: rate(lambda: work(run))


@contextlib.contextmanager
def llama_server(options: argparse.Namespace) -> Iterator[Embed]:
    with (
        mock.patch.dict(os.environ, LLAMA_ARG_EMBEDDINGS="1"),  # the same as --embeddings
        server(peer("llama-server", options.peers), options.model) as chat,
    ):
        [port] = chat.args  # type: ignore[attr-defined]
        yield lambda batch: [
            item["embedding"] for item in request(port, "/v1/embeddings", {"input": batch})["data"]
        ]


@contextlib.contextmanager
def sentence_transformers(python: Path) -> Iterator[Embed]:
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([python, "-c", REFERENCE], **pipes) as child:

        def embed(batch: list[str]) -> Any:
            print(json.dumps(batch), file=child.stdin, flush=True)
            return json.loads(child.stdout.readline() or sys.exit(f"{python} failed"))

        yield embed


def speed(embedder: pl.Embedder, options: argparse.Namespace) -> None:
    with contextlib.ExitStack() as stack:
        peers = {"llama-server": stack.enter_context(llama_server(options))}
        if python := options.reference_python:
            peers["sentence-transformers"] = stack.enter_context(sentence_transformers(python))
        else:
            print("embed      sentence-transformers is skipped: pass --reference-python")
        for name, embed in peers.items():
            if np.dot(embed(SENTENCES[:1])[0], embedder.embed(SENTENCES[0])) < 0.999:
                sys.exit(f"{name} gives other embeddings, so their speeds cannot be compared")
        contenders = {"pyllama": embedder.embed, **peers}
        compare("embed", "texts/s", {k: timed(v) for k, v in contenders.items()}, options.rounds)


def scaling(embedder: pl.Embedder, options: argparse.Namespace) -> None:
    """At a ratio of 0.91, ten times as many texts take 11 times as long."""
    contenders = {f"{TEXTS * times} texts": timed(embedder.embed, times) for times in (10, 1)}
    compare("scaling", "texts/s", contenders, options.rounds)


def memory(embedder: pl.Embedder, options: argparse.Namespace) -> None:
    process, sizes = psutil.Process(), []

    def sample(fraction: float) -> None:
        sizes.append(process.memory_info().rss)

    embedder.embed(texts(0), progress=sample)
    before = max(sizes)
    result = embedder.embed(texts(0) * 10, progress=sample)
    print(
        f"memory     {len(result)} texts peak {(max(sizes) - before) / 1e6:.1f} MB above {TEXTS}, "
        f"and their result is {result.nbytes / 1e6:.1f} MB"
    )


ROWS = {"memory": memory, "embed": speed, "scaling": scaling}  # memory first, while none is spare


def main() -> None:
    own = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    own.add_argument("--reference-python", type=Path)
    found, others = own.parse_known_args()
    sys.argv[1:] = ["--model", f"{MODEL}:F16", *others]
    about = f"{__doc__} --reference-python PATH names a Python that has sentence-transformers."
    options = argparse.Namespace(**vars(arguments(about, list(ROWS))), **vars(found))
    with pl.Embedder(options.model, threads=THREADS) as embedder:
        for row in options.rows:
            ROWS[row](embedder, options)


if __name__ == "__main__":
    main()
