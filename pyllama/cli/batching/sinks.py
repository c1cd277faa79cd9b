"""Where a batch's results go: stdout, JSON Lines, or a table."""

import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pyllama.cli.batching import results_file
from pyllama.cli.batching.requests import Requests
from pyllama.cli.outputs.output import Output
from pyllama.cli.outputs.store import Result
from pyllama.cli.outputs.work import Answered, Work
from pyllama.cli.tables.rows import Row, Table, beside

Sink = tuple[Iterator[Answered], Callable[[Row, Result], object]]
"""The results, and what to do with each."""

_ALWAYS = ("text", "finish_reason", "error")
_SOMETIMES = ("reasoning", "tool_calls", "logprobs")


@contextmanager
def to_lines(output: Output | None, work: Work, table: Table, requests: Requests) -> Iterator[Sink]:
    indices = itertools.count()

    def line(row: Row, result: Result) -> bytes:
        return results_file.spelled(work, next(indices), row, requests.passed_on(row), result)

    def show(row: Row, result: Result) -> None:
        sys.stdout.buffer.write(line(row, result))
        sys.stdout.buffer.flush()

    if output is None:
        yield itertools.chain.from_iterable(work.answers(table.rows)), show
        return
    file = results_file.ResultsFile(output, work, table.rows)
    with file.writing() as add:
        yield file.results(), lambda row, result: add(line(row, result))


@contextmanager
def to_table(
    output: Output, kind: str, work: Work, table: Table, requests: Requests, fields: list[str]
) -> Iterator[Sink]:
    """Each of the schema's `fields` becomes a column, and none that a model makes up beside them."""

    def columns(value: dict[str, Any], result: Result) -> Result:
        own = {name: value.get(name) for name in fields} if fields else value
        names = beside(own, (*_ALWAYS, *_SOMETIMES), "value_")
        rest = {name: result.get(name) for name in (*_ALWAYS, *filter(result.get, _SOMETIMES))}
        return {names[name]: each for name, each in own.items()} | rest

    def add(row: Row, result: Result) -> None:
        if not isinstance(value := result.get("value"), dict):
            value = {} if value in (None, result.get("text")) else {"value": value}
        writer.add(requests.passed_on(row), columns(value, result))

    results = output.results(work, table.rows)
    known = table.columns if table.has_header or table.types else []
    with output.writing(kind, known, columns({}, {}), table.types) as writer:
        yield results, add
