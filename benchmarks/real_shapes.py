"""A prompt, one stream and eight streams on the shapes that people run, against llama.cpp's programs.

A row is MODEL[:QUANTIZATION][@DEPTH][/CACHE], such as qwen3-4b:Q4_K_M@8k/q8_0, or one of the groups
quantizations, experts, deep, models and models-deep. The default is all of those.

llama3-8b, qwen3-4b, qwen3-30b-a3b and qwen3.5-4b are a few layers of random weights. granite and
smollm2 are real, and at depth are cut to their first layers. Each line gives our rate in tokens a
second, its share of the machine's limit, and the median of our ratios to each rival with its quartiles.
"""

import argparse
import contextlib
import functools
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import peers
import tuning
from cells import OPENING, STREAMS, Cell, Row
from costs import Costs
from harness import alternate
from limits import Limits
from our_passes import OurPasses
from rivals import Pass, Settings, Upstream, rival_in

_OTHER_MODELS = ["llama3-8b", "qwen3.5-4b", "granite", "smollm2"]
_QUANTIZATIONS = ["Q4_K_M", "Q2_K", "Q3_K_M", "Q5_K_M", "Q6_K", "IQ4_XS", "Q4_0", "Q8_0", "MXFP4"]
GROUPS = {
    "quantizations": [f"qwen3-4b:{quantization}" for quantization in _QUANTIZATIONS],
    "experts": [f"qwen3-30b-a3b:{quantization}" for quantization in ("Q4_K_M", "Q4_0", "MXFP4")],
    "deep": ["qwen3-4b@8k", "qwen3-4b@16k", "qwen3-4b@8k/q8_0"],
    "models": _OTHER_MODELS,
    "models-deep": [
        f"{model}@{depth}" for depth in ("8k", "16k") for model in ["qwen3-30b-a3b", *_OTHER_MODELS]
    ],
}
_OURS, _LIMIT = "pyllama", "the machine"
Pairs = list[tuple[float, float]]  # our rate and another, from passes next to each other


def measure(
    row: Row, rivals: dict[str, Upstream], limits: Limits, options: argparse.Namespace
) -> None:
    model = row.file(options.layers)
    costs = Costs(model)
    cells = [Cell.sized(kind, row, model, costs) for kind in STREAMS if kind in options.cells]
    settings = {
        name: {cell: settings_for(rival, cell, options) for cell in cells if not rival.lacks(cell)}
        for name, rival in rivals.items()
    }
    if options.prepare:
        print(row, model, flush=True)
        return
    with contextlib.ExitStack() as stack:
        ours = OurPasses(cells, has_experts=costs.has_experts)
        stack.callback(ours.close)
        count = max(options.rounds + 1, options.refills)
        passes = {name: rival.open(settings[name], count, stack) for name, rival in rivals.items()}
        for cell in cells:
            theirs = {name: passes[name][cell] for name in rivals if cell in passes[name]}
            slow = {name: theirs.pop(name) for name in list(theirs) if rivals[name].refills(cell)}
            our_pass = functools.partial(ours.rate, cell)
            theirs[_LIMIT] = ceiling(cell, costs, limits)
            pairs = alternated(our_pass, theirs, options.rounds)
            pairs |= {name: followed(our_pass, run, options.refills) for name, run in slow.items()}

            size = f"{costs.layers} layers, {cell.tokens} tokens"
            parts = [f"{row!s:<26} {cell.kind:<6} ({size}) {our_part(cell, costs, pairs[_LIMIT])}"]
            for name, rival in rivals.items():
                used = settings[name].get(cell)
                notes = [used, rival.lacks(cell), rival.caveat(cell, has_experts=costs.has_experts)]
                text = "; ".join(str(note) for note in notes if note)
                parts.append(f"{name} {their_part(pairs.get(name, []))} [{text}]")
            print(" | ".join(parts), flush=True)


def settings_for(rival: Upstream, cell: Cell, options: argparse.Namespace) -> Settings:
    return Settings(True, True) if options.untuned else tuning.best_settings(rival, cell)


def alternated(ours: Pass, others: dict[str, Pass], rounds: int) -> dict[str, Pairs]:
    def in_any_round(run: Pass) -> Callable[[int], float]:
        return lambda _: run()

    # Ours goes between the first two, so that it is next to both.
    first, *rest = others.items()
    order = [first, (_OURS, ours), *rest]
    rates = alternate({name: in_any_round(run) for name, run in order}, rounds)
    return {name: list(zip(rates[_OURS], rates[name], strict=True)) for name in others}


def followed(ours: Pass, theirs: Pass, rounds: int) -> Pairs:
    """A pass that refills is timed at its very end, so ours always come just after it."""
    pairs = []
    for _ in range(rounds):
        their_rate = theirs()
        pairs.append((statistics.median(ours() for _ in range(3)), their_rate))
        time.sleep(0.1)  # our threads are still spinning
    return pairs


def ceiling(cell: Cell, costs: Costs, limits: Limits) -> Pass:
    """The rate that the products alone, or memory alone, would allow."""
    if cell.kind == "prompt":
        operations = costs.product_operations(cell.tokens)
        return lambda: cell.tokens * limits.integer_operations_a_second() / operations
    own = cell.tokens / 2 + (OPENING if cell.streams > 1 and not cell.depth else 1)
    size = costs.bytes_a_step(cell.streams, cell.depth + cell.streams * own, cell.cache_type)
    return lambda: cell.streams * limits.bytes_a_second() / size


def our_part(cell: Cell, costs: Costs, pairs: Pairs) -> str:
    rate = statistics.median(ours for ours, _ in pairs)
    share = statistics.median(ours / limit for ours, limit in pairs)
    if cell.kind != "prompt":
        return f"{rate:.1f}/s, {share:.0%} of bandwidth"
    attention = costs.attention_operations(cell.tokens, cell.depth)
    with_attention = share * (1 + attention / costs.product_operations(cell.tokens))
    return f"{rate:.1f}/s, {share:.0%} of int8 peak ({with_attention:.0%} with attention)"


def their_part(pairs: Pairs) -> str:
    if not (pairs := [pair for pair in pairs if pair[1]]):  # 0 is a spoiled pass
        return "not timed"
    low, middle, high = np.percentile([ours / theirs for ours, theirs in pairs], [25, 50, 75])
    spread = f"{low:.2f} to {high:.2f}, {len(pairs)} rounds" if len(pairs) > 1 else "1 round"
    return (
        f"{statistics.median(theirs for _, theirs in pairs):.1f}/s, ratio {middle:.2f} ({spread})"
    )


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", default=list(GROUPS))
    add("--cells", default=",".join(STREAMS), help="some of %(default)s")
    add("--rounds", type=int, default=5)
    add("--refills", type=int, default=1, help="rounds, where each has to read the depth again")
    add("--layers", type=int, help="in place of each row's usual number")
    add("--peer", action="append", default=[], metavar="NAME=FOLDER", help="another build's bin")
    add("--no-stock", action="store_true", help="time only ours, and any peers")
    add("--prepare", action="store_true", help="only make the files and find the rivals' settings")
    add("--retune", action="store_true", help="forget the settings that earlier runs found")
    add("--untuned", action="store_true", help="give rivals repacking and flash attention, untried")
    options = parser.parse_args()
    options.cells = options.cells.split(",")
    if unknown := set(options.cells) - set(STREAMS):
        parser.error(f"no such cell: {', '.join(unknown)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    try:
        names = [name for given in options.rows for name in GROUPS.get(given, [given])]
        options.rows = list(dict.fromkeys(map(Row.named, names)))
    except ValueError as error:
        parser.error(str(error))
    options.peer = {name: Path(to) for name, _, to in (p.partition("=") for p in options.peer)}
    for name, folder in options.peer.items():
        if not all((folder / f"llama-{tool}").exists() for tool in ("bench", "batched-bench")):
            parser.error(f"{name} needs a folder that holds llama-bench and llama-batched-bench")
    return options


def main() -> None:
    options, rivals = arguments(), {}
    if not options.no_stock:
        peers.program("llama-batched-bench")
        rivals["stock"] = Upstream(peers.program("llama-bench").parent)
    rivals |= {name: rival_in(folder.resolve()) for name, folder in options.peer.items()}
    if options.retune:
        tuning.record().unlink(missing_ok=True)
    limits = Limits()
    print(limits.summary(3), flush=True)
    for row in options.rows:
        measure(row, rivals, limits, options)


if __name__ == "__main__":
    main()
