"""Where an encoder's results go: stdout, or a file that resumes."""

import itertools
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pyllama.cli import terminal
from pyllama.cli.encoding.texts import Texts
from pyllama.cli.encoding.work import LIMIT, Encoding
from pyllama.cli.outputs.output import Output, claimed
from pyllama.cli.outputs.store import Result
from pyllama.cli.tables import writing
from pyllama.cli.tables.rows import LONE, Cells, as_json, joined


class Encoded(NamedTuple):
    number: int
    """From 0."""
    cells: Cells
    text: str
    result: Result


@dataclass(frozen=True)
class Sink:
    texts: Texts
    output: Output | None = None
    kind: str = "jsonl"

    def results(self, work: Encoding) -> Iterator[Encoded]:
        from tqdm import tqdm

        rows = self.texts.rows()
        if self.output:
            answered = self.output.results(work, rows)
        else:
            answered = itertools.chain.from_iterable(work.answers(rows))
        has_bar = terminal.shows_progress() and bool(self.output or not sys.stdout.isatty())
        with tqdm(answered, unit=" texts", leave=False, disable=not has_bar) as counted:
            for number, (row, result) in enumerate(counted):
                del result[LIMIT]
                yield Encoded(number, row.cells, row.spelling, result)

    def write(
        self,
        results: Iterable[Encoded],
        columns: list[str],
        record: Callable[[Encoded], Result],
        line: Callable[[Encoded], str] | None,
        width: int = 0,
    ) -> None:
        """A file gets the input's columns and these. Stdout gets each's `line`, or else its `record`."""
        if self.output:
            texts = self.texts
            with self.output.writing(
                self.kind, texts.columns, columns, texts.types, width
            ) as writer:
                for each in results:
                    writer.add(each.cells, each.result)
            return
        for each in results:
            if line:
                terminal.show(line(each))
            else:
                own = {"index": each.number, **record(each)}
                others = {k: v for k, v in each.cells.items() if (k, v) != (LONE, each.text)}
                print(json.dumps(joined(others, own), default=as_json), flush=True)


@contextmanager
def opened(texts: Texts, path: Path | None, *, has_vectors: bool = False) -> Iterator[Sink]:
    if path is None:
        yield Sink(texts)
        return
    kind = writing.format_of(path, has_vectors=has_vectors)
    with claimed(path, texts.files) as output:
        output.require_ours()
        yield Sink(texts, output, kind)
