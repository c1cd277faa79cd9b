"""The workloads of workloads.py, against llama-server, xllamacpp and llama-cpp-python.

The first run installs the peers in pyllama's cache. Rows that end in -1b use a model of a billion
random weights at Q4_K_M, and half the rounds. The result is Markdown.
"""

import argparse
import contextlib
import functools
import json
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jsonschema
import numpy as np
import peers
import psutil
import report
from costs import Costs
from harness import alternate, arguments
from limits import Limits
from shapes import large_model
from workloads import ENCODER, PEOPLE, TEXTS

import pyllama as pl

ROWS = ["greedy", "sampled", "logprobs", "prompt", "eight", "schema", "edit", "embed", "first"]
LARGE_ROWS = ["greedy-1b", "prompt-1b", "eight-1b"]


class Runner:
    """A contender in a process of its own, so that its memory is its own."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process = process

    def ask(self, row: str, run: int) -> tuple[float, Any]:
        print(row, run, file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline() or sys.exit(f"{self.process.args} failed"))

    def figure(self, row: str, run: int) -> float:
        seconds, result = self.ask(row, run)
        return 1000 * result if row == "first" else work_in(row, result) / seconds

    def peak_megabytes(self) -> float:
        """Of the process that holds the model. Only Linux tells it while a process lives."""
        holder = (psutil.Process(self.process.pid).children() or [self.process])[0]
        status = Path(f"/proc/{holder.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6


def work_in(row: str, result: Any) -> int:
    if row == "embed":
        return TEXTS if result[0] == TEXTS else 0
    if row == "schema":
        return sum(is_valid(text) for _, _, text in result)
    return sum(prompt if row == "prompt" else completion for prompt, completion, _ in result)


def is_valid(text: str) -> bool:
    try:
        jsonschema.validate(json.loads(text), PEOPLE)
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


@contextlib.contextmanager
def running(generator: Path, *, drafting: bool) -> Iterator[dict[str, Runner]]:
    server, theirs, ours = peers.program("llama-server"), peers.python(), sys.executable
    commands = {
        report.OURS: (ours, "Pyllama", [] if drafting else ["plain"]),
        "llama-server": (ours, "LlamaServer", [server]),
        "xllamacpp": (theirs, "Xllamacpp", []),
        "llama-cpp-python": (theirs, "LlamaCppPython", []),
    }
    if drafting:
        commands[report.PLAIN] = (ours, "Pyllama", ["plain"])
        commands[report.DRAFTING] = (ours, "LlamaServer", [server, "--spec-type", "ngram-simple"])
    with started(commands, generator) as runners:
        yield runners


@contextlib.contextmanager
def started(commands: dict[str, Any], generator: Path) -> Iterator[dict[str, Runner]]:
    """Each command is an interpreter, a class of contenders.py and its options."""
    script, encoder = Path(__file__).with_name("runner.py"), pl.inspect(f"{ENCODER}:F16").path
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((peers.folder() / "contenders.log").open("w"))
        start = functools.partial(
            subprocess.Popen, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True
        )
        yield {
            name: Runner(
                stack.enter_context(start([python, script, kind, generator, encoder, *more]))
            )
            for name, (python, kind, more) in commands.items()
        }


def check_embeddings(runners: dict[str, Runner]) -> None:
    vectors = {name: runner.ask("embed", 0)[1][1] for name, runner in runners.items()}
    for name, vector in vectors.items():
        if np.dot(vector, vectors[report.OURS]) < 0.999:
            sys.exit(f"{name} gives other embeddings, so their speeds cannot be compared")


def ceilings(model: Path, limits: Limits) -> dict[str, Callable[[int], float]]:
    """The tokens a second that memory alone, or 8-bit products alone, would allow."""
    costs = Costs(model)
    size, operations = costs.bytes_a_step(1, 0), costs.product_operations(512) / 512
    return {
        "greedy": lambda _: limits.bytes_a_second() / size,
        "prompt": lambda _: limits.integer_operations_a_second() / operations,
    }


def measure(model: Path, rows: list[str], rounds: int, *, drafting: bool) -> report.Results:
    results: report.Results = {}
    limits = ceilings(model, Limits())
    with running(model, drafting=drafting) as everyone:
        # Memory is read before the rows for which a contender loads a second model.
        for name in sorted(rows, key=lambda row: row in ("logprobs", "embed")):
            row, runners = name.removesuffix("-1b"), dict(everyone)
            if row == "embed":
                del runners[report.DRAFTING], runners[report.PLAIN]
                check_embeddings(runners)
            contenders = {who: functools.partial(r.figure, row) for who, r in runners.items()}
            if row in limits:
                contenders[report.CEILING] = limits[row]
            results[name] = alternate(contenders, rounds)
            print(report.line(name, results[name]), file=sys.stderr, flush=True)
            if row == "eight":
                peaks = {who: [runner.peak_megabytes()] for who, runner in runners.items()}
                results[name.replace("eight", "memory")] = peaks
    return results


def main() -> None:
    own = argparse.ArgumentParser(add_help=False)
    own.add_argument(
        "--chart", type=Path, metavar="FILE.svg", help="needs the `benchmarks` dependency group"
    )
    options = arguments(__doc__, ROWS + LARGE_ROWS, own)
    results: report.Results = {}
    if rows := [row for row in options.rows if row in ROWS]:
        results |= measure(options.model, rows, options.rounds, drafting=True)
    if rows := [row for row in options.rows if row in LARGE_ROWS]:
        # Random weights repeat themselves, which would flatter drafting.
        model = large_model(options.model)
        results |= measure(model, rows, (options.rounds + 1) // 2, drafting=False)
    print(report.markdown(results))
    print(Limits().summary(options.rounds))
    if options.chart:
        options.chart.write_text(report.chart(results), encoding="utf-8")


if __name__ == "__main__":
    main()
