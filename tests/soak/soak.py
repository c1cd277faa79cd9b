"""Keeps an LLM, a pool and a server busy, and fails if anything dies, hangs, errs or grows.

Traffic comes in rounds. Between them the process is at rest, and is measured.
"""

import argparse
import asyncio
import faulthandler
import gc
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from statistics import median
from typing import NamedTuple

import psutil
from held_memory import fix_thresholds, held_privately
from premises import Premises
from protocols import PROTOCOLS
from traffic import ASYNC_ACTS, SYNC_ACTS
from visits import VISITS, Visitor

THREADS, TASKS = 4, 3  # more than the LLM has slots, so that some queue
ROUND_SECONDS = 15
HANG_SECONDS = 600
MAX_GROWTH = 0.01
REQUIRED = [
    *("replies", "known answers", "cancelled", "refused", "files", "scores", "tool runs"),
    *("from RAM", "from disk", "outranked", "reloads", "stored responses", "stopped by hanging up"),
    *(
        f"{protocol.name} {manner}"
        for protocol in PROTOCOLS
        for manner in ("whole", "streamed", "hung up on", "lost its client")
    ),
]


class Sample(NamedTuple):
    seconds: float
    memory: int
    """Resident bytes that no file backs. Mapped weights would only make a leak look smaller."""
    threads: int
    descriptors: int
    slack: int = 0
    """What glibc was keeping besides, though it had been freed. It is shown, and not judged."""


def private_bytes():
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def measure(start):
    process, before = psutil.Process(), private_bytes()
    return Sample(
        time.monotonic() - start,
        after := held_privately(),
        process.num_threads(),
        process.num_handles() if psutil.WINDOWS else process.num_fds(),
        before - after,
    )


def at_rest(premises, start, threads):
    """Threads that have finished their work take a moment to go."""
    premises.settle()
    patience = time.monotonic() + 60
    while psutil.Process().num_threads() > threads and time.monotonic() < patience:
        time.sleep(0.01)
    assert premises.disk_is_within_bounds()
    gc.collect()  # asyncio leaves cycles, which a full collection reaches only now and then
    return measure(start)


def memory_growth(samples, warm_up):
    """From the warm-up to as long a time at the end.

    By medians, since an arena may keep a freed megabyte for a few rounds. That would pass for a leak at
    the end, and hide one at the start.
    """
    early = [each.memory for each in samples if each.seconds <= warm_up] or [samples[0].memory]
    late = [each.memory for each in samples if each.seconds >= samples[-1].seconds - warm_up]
    return median(late) / median(early) - 1


def faults(samples, warm_up):
    found = [
        f"{name} grew from {getattr(samples[0], name)} to {most}"
        for name in ("threads", "descriptors")
        if (most := max(getattr(sample, name) for sample in samples)) > getattr(samples[0], name)
    ]
    if (growth := memory_growth(samples, warm_up)) >= MAX_GROWTH:
        found.append(f"memory grew by {growth:.2%}")
    return found


def omissions(counts):
    return [f"none was counted of {name!r}" for name in REQUIRED if not counts[name]]


def acts(caller, table, deadline):
    """At random until the deadline. Without one, each once."""
    if deadline is None:
        yield from table
    while deadline and time.monotonic() < deadline:
        yield caller.random.choices(list(table), list(table.values()))[0]


def run_round(threads, tasks, deadline):
    def in_thread(caller):
        for act in acts(caller, SYNC_ACTS | VISITS, deadline):
            act(caller)

    async def in_task(caller):
        for act in acts(caller, ASYNC_ACTS, deadline):
            await act(caller)

    async def in_loop():
        await asyncio.gather(*map(in_task, tasks))

    with ThreadPoolExecutor(len(threads)) as pool:
        results = pool.map(in_thread, threads)
        asyncio.run(in_loop())
        list(results)


def known_answer(llm):
    """It repeats exactly, but only once the traffic has left nothing behind."""
    return llm.complete("Once upon a time", max_tokens=4, temperature=0, cache=False).tokens


def grow_the_interned_table():
    """pathlib interns each file's name. At some point that doubles Python's table, once and for all."""
    for number in range(2**18):
        sys.intern(f"passing {number}")


def soak(premises, seconds, seed):
    """Yields a sample and the counts so far after each round."""
    callers = [Visitor(premises, f"{seed} {index}") for index in range(THREADS + TASKS)]
    answer, idle_threads = known_answer(premises.llm), psutil.Process().num_threads()
    run_round(callers[:1], callers[-1:], None)
    grow_the_interned_table()
    start = time.monotonic()
    end = start + seconds
    while True:
        premises.settle()
        assert known_answer(premises.llm) == answer
        counts = sum((caller.counts for caller in callers), premises.counts())
        yield at_rest(premises, start, idle_threads), counts
        if time.monotonic() >= end:
            return
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        run_round(callers[:THREADS], callers[THREADS:], min(time.monotonic() + ROUND_SECONDS, end))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--seconds", type=float, default=1800)
    parser.add_argument(
        "--warm-up", type=float, default=300, help="seconds at each end whose memory is compared"
    )
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    faulthandler.enable()
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    fix_thresholds()

    samples, early = [], Counter()
    with closing(Premises(arguments.source)) as premises:
        for sample, counts in soak(premises, arguments.seconds, arguments.seed):
            samples.append(sample)
            # The first round does each thing once, which proves little about a long run.
            if len(samples) == 1 and arguments.seconds > arguments.warm_up:
                early = counts
            print(
                f"{sample.seconds:5.0f} s  {sample.memory / 2**20:7.2f} MiB"
                f" (+{sample.slack / 2**20:5.2f} freed)  {sample.threads} threads"
                f"  {sample.descriptors} descriptors  {counts['replies']} replies",
                flush=True,
            )
    print(", ".join(f"{count} {name}" for name, count in sorted(counts.items())))
    print(f"Memory grew by {memory_growth(samples, arguments.warm_up):.2%} after the warm-up.")
    sys.exit("; ".join(faults(samples, arguments.warm_up) + omissions(counts - early)) or 0)


if __name__ == "__main__":
    main()
