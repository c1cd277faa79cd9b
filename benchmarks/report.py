"""The results of against_peers.py, as a table and as a chart."""

import io
import statistics

import numpy as np

Figures = dict[str, list[float]]  # each contender's, round by round
Results = dict[str, Figures]

OURS, PLAIN = "pyllama", "pyllama, no drafts"
DRAFTING, CEILING = "llama-server, drafts", "ceiling"
PEERS = ["llama-server", "xllamacpp", "llama-cpp-python"]
EIGHT = ["greedy", "sampled", "logprobs", "prompt", "eight", "schema", "edit", "embed"]
_COLUMNS = [OURS, *PEERS, PLAIN, DRAFTING]
_MEANS = {
    "at defaults": (OURS, PEERS),
    "with no drafts": (PLAIN, PEERS),
    "if llama-server may draft": (OURS, [*PEERS, DRAFTING]),
}
_RATES = [*EIGHT, "greedy-1b", "prompt-1b", "eight-1b"]
_COSTS = {"first": "first token, ms", "memory": "peak MB", "memory-1b": "peak MB, 1b"}


def lead(figures: Figures, ours: str = OURS, peers: list[str] = PEERS) -> list[float]:
    """Our ratio, in each round, to the peer with the best median."""
    best = max(set(peers) & set(figures), key=lambda name: statistics.median(figures[name]))
    return _ratios(figures, ours, best)


def line(row: str, figures: Figures) -> str:
    cells = [_spread(figures[who]) if who in figures else "" for who in _COLUMNS]
    ratio = "" if row in _COSTS else f"**{_spread(lead(figures))}**"
    return f"| {_COSTS.get(row, row)} | {ratio} | {' | '.join(cells)} |"


def markdown(results: Results) -> str:
    lines = [f"| Row | Lead | {' | '.join(_COLUMNS)} |", "|---" * (2 + len(_COLUMNS)) + "|"]
    lines += [line(row, results[row]) for row in [*_RATES, *_COSTS] if row in results]
    lines.append("")
    for label, sides in _MEANS.items() if set(EIGHT) <= set(results) else ():
        leads = (statistics.median(lead(results[row], *sides)) for row in EIGHT)
        lines.append(
            f"Geometric mean of the eight, {label}: {statistics.geometric_mean(leads):.2f}"
        )
    for row, figures in results.items():
        if CEILING in figures:
            share = statistics.median(_ratios(figures, PLAIN, CEILING))
            limit = "the 8-bit peak" if row.startswith("prompt") else "memory"
            allowed = _spread(figures[CEILING])
            lines.append(f"{row}: {share:.0%} of the {allowed} tokens/s that {limit} allows")
    return "\n".join(lines)


def chart(results: Results) -> str:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows = [row for row in _RATES if row in results]
    rates = {
        who: np.array([statistics.median(results[row][who]) for row in rows])
        for who in [OURS, *PEERS]
    }
    figure = Figure(figsize=(7.5, 0.55 * len(rows) + 1), layout="constrained")
    axes, best = figure.subplots(), np.max([rates[who] for who in PEERS], axis=0)
    colours = ["#1f6feb", "#57606a", "#8c959f", "#c4ccd4"]
    for index, (who, colour) in enumerate(zip(rates, colours, strict=True)):
        places = np.arange(len(rows)) + 0.2 * (index - 1.5)
        axes.barh(places, rates[who] / best, 0.2, label=who, color=colour)
    axes.axvline(1, color="black", linewidth=0.6)
    axes.set_yticks(range(len(rows)), rows)
    axes.set_xlabel("Median rate, as a multiple of the fastest peer's")
    axes.invert_yaxis()
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(text := io.StringIO(), format="svg", metadata={"Date": None})
    return text.getvalue()


def _ratios(figures: Figures, ours: str, other: str) -> list[float]:
    """Where nothing is drafted, there is only one of ours."""
    pairs = zip(figures.get(ours, figures[OURS]), figures[other], strict=True)
    return [a / b for a, b in pairs if b]  # 0 is a failed round


def _spread(values: list[float]) -> str:
    """The median, and half the distance between the quartiles."""
    low, middle, high = np.percentile(values, [25, 50, 75])
    number = f"{middle:,.0f}" if middle >= 100 else f"{middle:#.3g}"
    return f"{number} ±{(high - low) / 2 / middle:.0%}" if len(values) > 1 and middle else number
