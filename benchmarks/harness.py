"""What the benchmarks share: the model, and a fair way to compare."""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping

import pyllama as pl


def arguments(
    description: str | None, rows: list[str], *more: argparse.ArgumentParser
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=description, parents=more, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of: {', '.join(rows)}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    if unknown := set(options.rows) - set(rows):
        parser.error(f"no such row: {', '.join(unknown)}")
    options.rows = options.rows or rows
    options.model = pl.inspect(options.model, progress=True).path
    return options


def rate(work: Callable[[], float]) -> float:
    """What `work` says that it did, for each second that it took."""
    start = time.perf_counter()
    return work() / (time.perf_counter() - start)


def alternate(
    contenders: Mapping[str, Callable[[int], float]], rounds: int
) -> dict[str, list[float]]:
    """Each contender's figure in each round. They take turns to go first, after one round to warm up."""
    figures: dict[str, list[float]] = {name: [] for name in contenders}
    for run in range(rounds + 1):
        for name in list(contenders)[:: -1 if run % 2 else 1]:
            time.sleep(0.1)  # the last one's threads are still spinning
            figures[name].append(contenders[name](run))
    return {name: values[1:] for name, values in figures.items()}


def compare(
    row: str, unit: str, contenders: Mapping[str, Callable[[int], float]], rounds: int
) -> None:
    """Print the medians, and the first contender's ratio to each other within a round."""
    (first, ours), *others = alternate(contenders, rounds).items()
    for name, theirs in others:
        ratios = [a / b for a, b in zip(ours, theirs, strict=True) if b]  # 0 is a failed round
        low, middle, high = statistics.quantiles(ratios, n=4)
        print(
            f"{row:<10} {first} {statistics.median(ours):.4g}, {name} {statistics.median(theirs):.4g} "
            f"{unit}: ratio {middle:.2f} (quartiles {low:.2f} to {high:.2f})",
            flush=True,
        )
