"""One actor of `pyllama.ray.complete` against `complete_many`, start-up aside.

every_core   a thread on each of two cores, which Ray's own processes must share
spare_core   one thread, which leaves a core to Ray
"""

import sys
import time
from pathlib import Path
from unittest import mock

import pyarrow as pa
import ray
from harness import arguments, compare
from workloads import SENTENCES, THREADS

import pyllama as pl
import pyllama.ray as plr

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "ray"))

from local_cluster import local_cluster

ROWS = {"every_core": THREADS, "spare_core": 1}
PROMPTS, BATCH = SENTENCES[:192], 64
SETTINGS = {"n_ctx": 512, "parallel": 8, "cache_tokens": 4096}
OPTIONS = {"max_tokens": 32, "ignore_eos": True, "temperature": 0}


def in_place(model: Path, threads: int) -> float:
    with pl.LLM(model, threads=threads, **SETTINGS) as llm:
        llm.complete("a", max_tokens=0, cache=False)  # as an actor does when it starts
        start = time.perf_counter()
        replies = llm.complete_many(PROMPTS, **OPTIONS)
        return sum(len(reply.tokens) for reply in replies) / (time.perf_counter() - start)


class Stamped(plr.actors.Completing):
    """Notes when each batch began."""

    def __call__(self, batch: pa.Table) -> pa.Table:
        began = pa.array([time.time()] * len(batch))
        return super().__call__(batch).append_column("began", began)


def on_ray(model: Path, threads: int) -> float:
    """From the actor's first sight of a row until this process has the last result."""
    rows = ray.data.from_arrow(pa.table({"prompt": PROMPTS}))
    with mock.patch.object(plr.actors, "Completing", Stamped):
        replies = plr.complete(
            rows, model, num_cpus=threads, batch_size=BATCH, settings=SETTINGS, **OPTIONS
        )
    arrivals = [(row, time.time()) for row in replies.iter_rows()]
    seconds = arrivals[-1][1] - min(row["began"] for row, _ in arrivals)
    return sum(row["reply_completion_tokens"] for row, _ in arrivals) / seconds


def measure(row: str, model: Path, rounds: int) -> None:
    contenders = {
        "one actor": lambda run: on_ray(model, ROWS[row]),
        "complete_many": lambda run: in_place(model, ROWS[row]),
    }
    compare(row, "tokens/s", contenders, rounds)


def main() -> None:
    options = arguments(__doc__, list(ROWS))
    with local_cluster(cpus=THREADS + 1):
        for row in options.rows:
            measure(row, options.model, options.rounds)


if __name__ == "__main__":
    main()
