"""The columns that a stage reads and adds.

Their types are declared, never inferred, so a batch in which one is all null has the same schema.
"""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import pyarrow as pa

from pyllama._base import checks
from pyllama.errors import InvalidArgumentError
from pyllama.llm.results import Reply

_PAIR = [("token", pa.int32()), ("logprob", pa.float32())]
_LOGPROB = pa.struct([*_PAIR, ("top", pa.list_(pa.struct(_PAIR)))])
_TOOL_CALL = pa.struct([(name, pa.string()) for name in ("id", "name", "arguments", "error")])


class Column(NamedTuple):
    suffix: str
    type: pa.DataType
    read: Callable[[Any], object]


class Outcome(NamedTuple):
    """A reply that fails its schema is both a result and an error."""

    result: Any
    error: Exception | None = None


class Layout:
    def __init__(self, column: str, output: str, columns: Sequence[Column]) -> None:
        self._input = checks.text("column", column)
        self._columns = {checks.text("output", output) + each.suffix: each for each in columns}
        self._error = f"{output}_error"

    def check(self, names: Sequence[str]) -> None:
        if self._input not in names:
            raise InvalidArgumentError(
                f"the dataset has no column {self._input!r}: pass column= one of {list(names)}"
            )
        for name in (*self._columns, self._error):
            if name in names:
                raise InvalidArgumentError(
                    f"the dataset already has a column {name!r}: pass another output="
                )

    def inputs(self, batch: pa.Table) -> list[Any]:
        self.check(batch.column_names)
        return list(batch[self._input].to_pylist())

    def extended(self, batch: pa.Table, outcomes: Sequence[Outcome]) -> pa.Table:
        for name, column in self._columns.items():
            values = [None if result is None else column.read(result) for result, _ in outcomes]
            batch = batch.append_column(name, pa.array(values, column.type))
        errors = [None if error is None else _described(error) for _, error in outcomes]
        return batch.append_column(self._error, pa.array(errors, pa.string()))


def of_replies(options: Mapping[str, Any], *, chat: bool) -> list[Column]:
    columns = [
        Column("", pa.string(), attrgetter("text")),
        Column("_finish_reason", pa.string(), attrgetter("finish_reason")),
        Column("_prompt_tokens", pa.int64(), attrgetter("usage.prompt_tokens")),
        Column("_completion_tokens", pa.int64(), attrgetter("usage.completion_tokens")),
    ]
    if chat:
        columns.append(Column("_reasoning", pa.string(), attrgetter("reasoning")))
    if "tools" in options:
        columns.append(Column("_tool_calls", pa.list_(_TOOL_CALL), _tool_calls))
    if "logprobs" in options:
        columns.append(Column("_logprobs", pa.list_(_LOGPROB), _logprobs))
    return columns


def of_embeddings(settings: Mapping[str, Any]) -> list[Column]:
    vector = pa.list_(pa.float32())
    if str(settings.get("pooling") or "").lower() == "none":
        return [Column("", pa.list_(vector), list)]
    return [Column("", vector, lambda row: row)]


def _tool_calls(reply: Reply[Any]) -> object:
    return [(call.id, call.name, call.raw_arguments, call.error) for call in reply.tool_calls]


def _logprobs(reply: Reply[Any]) -> object:
    return [(entry.token, entry.logprob, entry.top) for entry in reply.logprobs or ()]


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".encode(errors="backslashreplace").decode()
