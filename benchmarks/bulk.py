"""What bulk work costs beside the plain calls.

map      `LLM.map` on a generator of 256 prompts, against `chat_many` on a list              tokens/s
table    `pyllama embed` from a CSV to .npy, with its start, against `Embedder.embed` on a   rows/s
         list, and the command's peak memory against that on a tenth of the rows             MB

Both run in lockstep, so a round or two are enough.
"""

import argparse
import csv
import json
import random
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import arguments
from lockstep import Job, race, timed
from workloads import ENCODER, PROSE, SENTENCES, THREADS

import pyllama as pl

SOURCE = f"{ENCODER}:F16"


def show(row: str, unit: str, rounds: list[dict[str, float]]) -> None:
    ratios = sorted(ours / theirs for ours, theirs in map(dict.values, rounds))
    medians = (f"{name} {statistics.median(r[name] for r in rounds):.4g}" for name in rounds[0])
    print(
        f"{row:<10} {', '.join(medians)} {unit}: ratio {statistics.median(ratios):.3f} "
        f"({ratios[0]:.3f} to {ratios[-1]:.3f} in {len(rounds)} rounds)",
        flush=True,
    )


def chats(method: str, model: str, count: str) -> None:
    """A job. With no cache, no prompt gains from another, in whatever order they come."""
    prompts = [f"{n}. {SENTENCES[n % len(SENTENCES)]}" for n in range(int(count))]
    llm = pl.LLM(model, n_ctx=512, parallel=8, threads=THREADS)

    def tokens(prompts: list[str]) -> int:
        items = iter(prompts) if method == "map" else prompts
        replies = getattr(llm, method)(items, temperature=0, max_tokens=48, cache=False)
        return sum(reply.usage.completion_tokens for reply in replies)

    tokens(prompts[:2])
    timed(lambda: tokens(prompts))


def mapping(options: argparse.Namespace) -> None:
    def rates() -> dict[str, float]:
        jobs = {
            method: Job(__file__, "chats", method, options.model, options.prompts, sets_up=True)
            for method in ("map", "chat_many")
        }
        counts = zip(jobs, race(list(jobs.values())), strict=True)
        return {method: int(tokens) / jobs[method].seconds for method, tokens in counts}

    show("map", "tokens/s", [rates() for _ in range(options.rounds)])


def tickets(count: int) -> list[str]:
    """Short texts, on which the work for each row shows most."""
    words, chance = PROSE.split(), random.Random(0)
    starts = (chance.randrange(len(words) - 16) for _ in range(count))
    return [" ".join(words[at : at + chance.randint(6, 16)]) for at in starts]


def embeddings(count: str) -> None:
    """A job."""
    texts, embedder = tickets(int(count)), pl.Embedder(SOURCE, threads=THREADS)
    embedder.embed(texts[:100])
    timed(lambda: embedder.embed(texts)[-1].tolist())


def command(count: int, output: Path) -> Job:
    table = output.with_suffix(".csv")
    with table.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("id", "body"), *enumerate(tickets(count))])
    flags = ["-m", SOURCE, "--threads", THREADS, "-i", table, "--column", "body", "-o", output]
    return Job("-m", "pyllama", "embed", *flags)


def table(options: argparse.Namespace) -> None:
    count, rates, peaks = options.table_rows, [], []
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as folder:
            library = Job(__file__, "embeddings", count, sets_up=True)
            whole = command(count, output := Path(folder, "whole.npy"))
            last, _ = race([library, whole])
            vectors = np.load(output)
            if len(vectors) != count or vectors[-1] @ json.loads(last) < 0.999:
                sys.exit("the embeddings differ, so their speeds cannot be compared")
            race([tenth := command(count // 10, Path(folder, "tenth.npy"))])
        rates.append({"command": count / whole.seconds, "Embedder.embed": count / library.seconds})
        peaks.append({f"{count:,} rows": whole.peak_mb, f"{count // 10:,} rows": tenth.peak_mb})
    show("table", "rows/s", rates)
    show("memory", "MB", peaks)


ROWS = {"map": mapping, "table": table}
JOBS = {"chats": chats, "embeddings": embeddings}


def main() -> None:
    if sys.argv[1:] and sys.argv[1] in JOBS:
        return JOBS[sys.argv[1]](*sys.argv[2:])
    own = argparse.ArgumentParser(add_help=False)
    own.add_argument("--prompts", type=int, default=256)
    own.add_argument("--table-rows", type=int, default=100_000)
    options = arguments(__doc__, list(ROWS), own)
    for row in options.rows:
        ROWS[row](options)
    return None


if __name__ == "__main__":
    main()
