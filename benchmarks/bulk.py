"""What bulk work costs beside the plain calls.

map      `LLM.map` on a generator of 256 prompts, against `chat_many` on a list              tokens/s
table    `pyllama embed` from a CSV to .npy, with its start, against `Embedder.embed` on a   rows/s
         list, and the command's peak memory against that on a tenth of the rows             MB
"""

import argparse
import contextlib
import csv
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import psutil
from harness import arguments, compare, rate
from workloads import ENCODER, PROSE, SENTENCES, THREADS

import pyllama as pl

SOURCE = f"{ENCODER}:F16"
WARM_UP_ROWS = 100


def mapping(options: argparse.Namespace) -> None:
    """With no cache, neither gains from what the other has read."""
    prompts = [f"{n}. {SENTENCES[n % len(SENTENCES)]}" for n in range(options.prompts)]
    keywords = {"temperature": 0, "max_tokens": 48, "cache": False}

    def tokens(replies: Iterable[pl.Reply]) -> int:
        return sum(reply.usage.completion_tokens for reply in replies)

    with pl.LLM(options.model, n_ctx=512, parallel=8, threads=THREADS) as llm:
        contenders = {
            "map": lambda run: rate(lambda: tokens(llm.map(iter(prompts), **keywords))),
            "chat_many": lambda run: rate(lambda: tokens(llm.chat_many(prompts, **keywords))),
        }
        compare("map", "tokens/s", contenders, options.rounds)


def tickets(count: int) -> list[str]:
    """Short texts, on which the work for each row shows most."""
    words, chance = PROSE.split(), random.Random(0)
    starts = (chance.randrange(len(words) - 16) for _ in range(count))
    return [" ".join(words[at : at + chance.randint(6, 16)]) for at in starts]


def command(texts: list[str], folder: Path) -> tuple[float, float]:
    """Its seconds, and the most MB that it held."""
    table, output = folder / "tickets.csv", folder / "vectors.npy"
    with table.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("id", "body"), *enumerate(texts)])
    output.unlink(missing_ok=True)  # or it would resume
    flags = ["-m", SOURCE, "--threads", str(THREADS), "-i", table, "--column", "body", "-o", output]
    start, peak = time.perf_counter(), 0
    with psutil.Popen(
        [sys.executable, "-m", "pyllama", "embed", *flags], stderr=subprocess.PIPE, text=True
    ) as child:
        while child.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max(peak, child.memory_info().rss)
            time.sleep(0.05)
        seconds = time.perf_counter() - start
        if child.returncode:
            sys.exit(child.stderr.read())
    return seconds, peak / 1e6


def table(options: argparse.Namespace) -> None:
    texts, peaks = tickets(options.table_rows), defaultdict(list)

    def of_command(count: int) -> float:
        seconds, peak = command(texts[:count], Path(folder))
        peaks[count].append(peak)
        vectors = np.load(Path(folder, "vectors.npy"))
        if len(vectors) != count or vectors[-1] @ embedder.embed(texts[count - 1]) < 0.999:
            sys.exit("the embeddings differ, so their speeds cannot be compared")
        return count / seconds

    def size(run: int) -> int:
        return len(texts) if run else min(WARM_UP_ROWS, len(texts) // 20)

    with pl.Embedder(SOURCE, threads=THREADS) as embedder, tempfile.TemporaryDirectory() as folder:
        contenders = {
            "command": lambda run: of_command(size(run)),
            "Embedder.embed": lambda run: rate(lambda: len(embedder.embed(texts[: size(run)]))),
        }
        compare("table", "rows/s", contenders, options.rounds)
        for _ in range(options.rounds):
            of_command(len(texts) // 10)
    many, few = (statistics.median(peaks[count]) for count in (len(texts), len(texts) // 10))
    print(
        f"memory     {len(texts):,} rows {many:.1f}, {len(texts) // 10:,} rows {few:.1f} MB: "
        f"ratio {many / few:.2f}"
    )


ROWS = {"map": mapping, "table": table}


def main() -> None:
    own = argparse.ArgumentParser(add_help=False)
    own.add_argument("--prompts", type=int, default=256)
    own.add_argument("--table-rows", type=int, default=100_000)
    options = arguments(__doc__, list(ROWS), own)
    for row in options.rows:
        ROWS[row](options)


if __name__ == "__main__":
    main()
