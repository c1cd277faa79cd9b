"""Times cells with a build's own benchmark programs: upstream's, or those of ik_llama.cpp."""

import contextlib
import functools
import re
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from cells import OPENING, Cell
from held import Held
from workloads import THREADS

Pass = Callable[[], float]  # the next pass's tokens a second, or 0 if it was spoiled


class Settings(NamedTuple):
    repack: bool
    flash_attention: bool

    def __str__(self) -> str:
        return f"repack {self.repack:d}, fa {self.flash_attention:d}"


class Upstream:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def lacks(self, cell: Cell) -> str | None:
        """Why it cannot time this cell."""
        return None

    def caveat(self, cell: Cell, *, has_experts: bool) -> str | None:
        return None

    def refills(self, cell: Cell) -> bool:
        """Whether each pass has to read the whole depth again."""
        return cell.depth > 0 and cell.kind == "eight"

    def open(
        self, cells: dict[Cell, Settings], passes: int, stack: contextlib.ExitStack
    ) -> dict[Cell, Pass]:
        """Each cell is good for `passes`. They are of one row, and are timed in the order given."""
        singles = {cell: settings for cell, settings in cells.items() if cell.kind != "eight"}
        opened = {}
        # llama-bench keeps a depth's state from test to test, unless flash attention changes.
        if len({s.flash_attention for cell, s in singles.items() if cell.depth}) == 1:
            opened = self._bench(singles, passes, stack)
        for cell, settings in cells.items():
            if cell.kind == "eight":
                opened[cell] = self._batched(cell, settings, passes, stack)
            elif cell not in opened:
                opened |= self._bench({cell: settings}, passes, stack)
        return opened

    def _bench(
        self, cells: dict[Cell, Settings], passes: int, stack: contextlib.ExitStack
    ) -> dict[Cell, Pass]:
        row, first = next(iter(cells.items()))
        repacks = list(dict.fromkeys(settings.repack for settings in cells.values()))
        command = [self.folder / "llama-bench", *_common(row), *_tests(list(cells), passes)]
        command += ["-d", row.depth, "-fa", _on(first.flash_attention), "-o", "jsonl"]
        command += ["--repack", ",".join(f"{repack:d}" for repack in repacks)]
        held = _hold(command, _bench_seconds, stack)
        # It runs every test with every setting, so some are run only to get past them.
        order = ((cell, repack) for repack in repacks for cell in cells for _ in range(passes))

        def rate(cell: Cell) -> float:
            while next(order) != (cell, cells[cell].repack):
                held.seconds()
            return _rate(cell, held)

        return {cell: functools.partial(rate, cell) for cell in cells}

    def _batched(
        self, cell: Cell, settings: Settings, passes: int, stack: contextlib.ExitStack
    ) -> Pass:
        context = cell.depth + cell.streams * max(256, OPENING + cell.tokens)
        command = [
            self.folder / "llama-batched-bench",
            *_common(cell),
            *self._flags(cell, settings),
        ]
        command += ["-c", context, "-npp", cell.depth or OPENING, "-ntg", cell.tokens]
        # One to spare, since the program can end without printing its last line.
        command += ["-npl", _repeated(cell.streams, passes + 1), *(["-pps"] if cell.depth else [])]
        return functools.partial(_rate, cell, _hold(command, _generation_seconds, stack))

    def _flags(self, cell: Cell, settings: Settings) -> list[str]:
        """For the programs that share llama-server's flags."""
        flags = ["-fa", _on(settings.flash_attention), "--repack" if settings.repack else "-nr"]
        return [*flags, "-kvu"] if cell.depth else flags


class Ik(Upstream):
    """Its llama-bench keeps no depth, so llama-sweep-bench times the deep cells of one stream."""

    def lacks(self, cell: Cell) -> str | None:
        if not cell.depth or cell.kind == "eight":
            return None
        if not (self.folder / "llama-sweep-bench").exists():
            return "needs llama-sweep-bench"
        return "needs a depth that is a multiple of 512" if cell.depth % 512 else None

    def caveat(self, cell: Cell, *, has_experts: bool) -> str | None:
        if has_experts and cell.kind == "eight":
            return "its program gives all streams token 0, so they share their experts"
        return None

    def refills(self, cell: Cell) -> bool:
        return cell.depth > 0

    def open(
        self, cells: dict[Cell, Settings], passes: int, stack: contextlib.ExitStack
    ) -> dict[Cell, Pass]:
        opened = {}
        for cell, settings in cells.items():
            if cell.kind == "eight":
                opened[cell] = self._batched(cell, settings, passes, stack)
            elif cell.depth:
                opened[cell] = functools.partial(self._sweep, cell, settings)
            else:
                command = [self.folder / "llama-bench", *_common(cell), *_tests([cell], passes)]
                command += ["-fa", int(settings.flash_attention), "-rtr", int(settings.repack)]
                held = _hold([*command, "-o", "json"], _bench_seconds, stack)
                opened[cell] = functools.partial(_rate, cell, held)
        return opened

    def _sweep(self, cell: Cell, settings: Settings) -> float:
        step, steps = (cell.tokens, 1) if cell.kind == "prompt" else (512, cell.tokens)
        command = [self.folder / "llama-sweep-bench", *_common(cell), *self._flags(cell, settings)]
        command += ["-c", cell.depth + step, "-ub", step, "-n", steps]
        command += ["--sweep-stride", cell.depth // step]

        def seconds_in(line: str) -> float | None:
            numbers = _table_row(line)  # PP, TG, N_KV, T_PP, S_PP, T_TG, S_TG
            if not numbers or numbers[2] != cell.depth:
                return None
            return numbers[3 if cell.kind == "prompt" else 5]

        with contextlib.ExitStack() as stack:
            return _rate(cell, _hold(command, seconds_in, stack))

    def _flags(self, cell: Cell, settings: Settings) -> list[str]:
        return ["-fa", _on(settings.flash_attention), *(["-rtr"] if settings.repack else [])]


def rival_in(folder: Path) -> Upstream:
    usage = subprocess.run([folder / "llama-bench", "--help"], capture_output=True, text=True)
    return Ik(folder) if "--run-time-repack" in usage.stdout else Upstream(folder)


def _common(cell: Cell) -> list[object]:
    return ["-m", cell.model, "-t", THREADS, "-ctk", cell.cache_type, "-ctv", cell.cache_type]


def _tests(cells: list[Cell], passes: int) -> list[object]:
    sizes = {cell.kind: _repeated(cell.tokens, passes) for cell in cells}
    return ["-r", 1, "-p", sizes.get("prompt", 0), "-n", sizes.get("one", 0)]


def _repeated(number: int, times: int) -> str:
    return ",".join([str(number)] * times)


def _on(flag: bool) -> str:
    return "on" if flag else "off"


def _hold(
    command: list[object], seconds_in: Callable[[str], float | None], stack: contextlib.ExitStack
) -> Held:
    return stack.enter_context(contextlib.closing(Held(command, seconds_in)))


def _rate(cell: Cell, held: Held) -> float:
    seconds = held.seconds()
    return cell.streams * cell.tokens / seconds if seconds else 0


def _bench_seconds(line: str) -> float | None:
    match = re.search(r'"samples_ns": \[ (\d+) \]', line)
    return int(match[1]) / 1e9 if match else None


def _generation_seconds(line: str) -> float | None:
    numbers = _table_row(line)  # PP, TG, B, N_KV, T_PP, S_PP, T_TG, ...
    return numbers[6] if numbers else None


def _table_row(line: str) -> list[float]:
    match = re.search(r"(\| *[\d.]+ ){7,}\|", line)
    return [float(number) for number in re.findall(r"[\d.]+", match[0])] if match else []
