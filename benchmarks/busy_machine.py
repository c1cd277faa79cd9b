"""One stream on a machine that has other work: the default thread count against each fixed count.

The rows say how many of the cores are kept busy, each by a child process that spins.
"""

import contextlib
import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

import numpy as np
from harness import alternate, arguments
from workloads import STORIES

import pyllama as pl

SHARES = {"none": 0, "half": 0.5, "all": 1}
_SECONDS = 1.0  # a pass; its length in tokens would vary a hundredfold
# It ends with its parent, however that ends.
_SPIN = """
import os
parent = os.getppid()
print(flush=True)
while os.getppid() == parent:
    sum(range(1_000_000))
"""


@contextlib.contextmanager
def spinning(processes: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(processes):
            child = subprocess.Popen([sys.executable, "-c", _SPIN], stdout=subprocess.PIPE)
            stack.enter_context(child)
            stack.callback(child.kill)
            child.stdout.readline()
        yield


def stream_rate(llm: pl.LLM, run: int) -> float:
    story = STORIES[run % len(STORIES)]
    with llm.stream_complete(story, temperature=0, ignore_eos=True) as stream:
        next(stream)
        time.sleep(_SECONDS)
        next(stream)  # so that the slowest pass has a whole step, and ends on one
    reply = stream.result()
    return (reply.usage.completion_tokens - 1) / reply.timings.generation


def fixed_counts(cores: int) -> list[int]:
    """All of them on a small machine, and a spread on a large one."""
    if cores <= 8:
        return list(range(1, cores + 1))
    return sorted({1, *(cores * eighths // 8 for eighths in range(1, 9))})


def summary(rates: dict[str, list[float]]) -> str:
    medians = {name: statistics.median(values) for name, values in rates.items()}
    best = max((name for name in rates if name != "default"), key=medians.__getitem__)
    low, middle, high = np.percentile(np.divide(rates["default"], rates[best]), [25, 50, 75])
    each = ", ".join(f"{name} {median:.1f}" for name, median in medians.items())
    return f"{each} tokens/s: ratio to {best} {middle:.2f} (quartiles {low:.2f} to {high:.2f})"


def main() -> None:
    options = arguments(__doc__, list(SHARES))
    cores = pl.system_info().threads
    counts = {"default": None} | {f"threads={count}": count for count in fixed_counts(cores)}
    with contextlib.ExitStack() as stack:
        model, contenders = stack.enter_context(pl.Model(options.model)), {}
        for name, threads in counts.items():
            llm = pl.LLM(model, n_ctx=2048, parallel=1, draft=False, threads=threads)
            contenders[name] = functools.partial(stream_rate, stack.enter_context(llm))
        for row in options.rows:
            busy = int(cores * SHARES[row])
            with spinning(busy):
                rates = alternate(contenders, options.rounds)
            print(f"{row:<4} ({busy} of {cores} cores busy) {summary(rates)}", flush=True)


if __name__ == "__main__":
    main()
