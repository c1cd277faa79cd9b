"""One stream against llama-bench: generation, a prompt, peak memory; and the time to import."""

import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import peers
from harness import alternate, arguments, compare, rate
from workloads import THREADS

import pyllama as pl

PROMPT, GENERATED = 512, 128
N_CTX = 768  # what llama-bench allocates for both

MEMORY_SCRIPT = f"""
import sys, pyllama as pl
llm = pl.LLM(sys.argv[1], n_ctx={N_CTX}, parallel=1, threads={THREADS})
llm.complete(range(1000, 1000 + {PROMPT}), max_tokens={GENERATED}, ignore_eos=True)
"""


def peak_megabytes(command: Sequence[object]) -> float:
    # A child's peak starts at its parent's size, so the parent must be a small one.
    launcher = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], capture_output=True, check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    kibibytes = subprocess.check_output([sys.executable, "-c", launcher, *map(str, command)])
    return int(kibibytes) * 1024 / 1e6


def seconds_to_import(module: str) -> float:
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-c", f"import {module}"], check=True, cwd=Path(__file__).parent
    )
    return time.perf_counter() - start


def difference(
    row: str, unit: str, contenders: dict[str, Callable[[int], float]], rounds: int
) -> None:
    medians = {
        name: statistics.median(values) for name, values in alternate(contenders, rounds).items()
    }
    ours, theirs = medians.values()
    figures = ", ".join(f"{name} {value:.3g}" for name, value in medians.items())
    print(f"{row:<10} {figures} {unit}: {ours - theirs:.3g} more", flush=True)


def main() -> None:
    options = arguments(__doc__, ["generate", "prompt", "memory", "import"])
    bench = [peers.program("llama-bench"), "-m", options.model, "-t", str(THREADS), "-r", "1"]
    llm = pl.LLM(options.model, n_ctx=N_CTX, parallel=1, threads=THREADS, draft=False)

    def theirs(prompt: int, generated: int) -> float:
        command = [*bench, "-p", str(prompt), "-n", str(generated), "-o", "json"]
        return float(
            json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))[0]["avg_ts"]
        )

    def ours(prompt: int, generated: int, run: int) -> float:
        tokens = random.Random(run).choices(range(len(llm.model.vocab)), k=prompt)
        settings: pl.GenerationOptions = {
            "max_tokens": generated,
            "ignore_eos": True,
            "cache": False,
        }
        return rate(lambda: max(len(llm.complete(tokens, **settings).tokens), prompt))

    if "generate" in options.rows:
        pair = {
            "pyllama": lambda run: ours(1, GENERATED, run),
            "llama-bench": lambda _: theirs(0, GENERATED),
        }
        compare("generate", "tokens/s", pair, options.rounds)
    if "prompt" in options.rows:
        pair = {
            "pyllama": lambda run: ours(PROMPT, 1, run),
            "llama-bench": lambda _: theirs(PROMPT, 0),
        }
        compare("prompt", "tokens/s", pair, options.rounds)
    if "memory" in options.rows:
        both = ["-p", "0", "-n", "0", "-pg", f"{PROMPT},{GENERATED}"]
        pair = {
            "pyllama": lambda _: peak_megabytes(
                [sys.executable, "-c", MEMORY_SCRIPT, options.model]
            ),
            "llama-bench": lambda _: peak_megabytes([*bench, *both]),
        }
        difference("memory", "MB", pair, 3)
    if "import" in options.rows:
        pair = {
            "pyllama": lambda _: seconds_to_import("pyllama"),
            "numpy": lambda _: seconds_to_import("numpy"),
        }
        difference("import", "s", pair, 2 * options.rounds)


if __name__ == "__main__":
    main()
