"""Parquet, through pyarrow, which is an extra."""

import importlib.util
import itertools
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, BinaryIO

from pyllama._base.gaps import is_gap
from pyllama.cli.tables.rows import Cells, Row, Table, as_text
from pyllama.cli.versions import Unchanged
from pyllama.errors import InvalidArgumentError

_ROWS_AT_A_TIME = 1024


def require_pyarrow() -> None:
    if importlib.util.find_spec("pyarrow") is None:
        raise InvalidArgumentError(
            'Parquet needs pyarrow: run pip install ".[tables]" in a clone of pyllama'
        )


def read(file: BinaryIO, name: str) -> Table:
    require_pyarrow()
    schema = next(contents := _contents(file, name))
    if len(set(schema.names)) < len(schema.names):
        raise InvalidArgumentError(f"{name} has two columns of the same name: rename one")
    rows = (Row(f"row {number}", _with_gaps(cells)) for number, cells in enumerate(contents, 1))
    return Table(name, schema.names, rows, types=dict(zip(schema.names, schema.types, strict=True)))


def _contents(file: BinaryIO, name: str) -> Iterator[Any]:
    """The schema, and then each row."""
    import pyarrow.parquet as pq

    unchanged = Unchanged(file)
    with ExitStack() as owned, _explained(f"{name} cannot be read as Parquet"):
        if not file.seekable():  # its index is at its end
            shutil.copyfileobj(file, copy := owned.enter_context(tempfile.TemporaryFile()))
            file = copy
        source = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        yield source.schema_arrow
        for batch in source.iter_batches(_ROWS_AT_A_TIME, use_threads=False):
            unchanged.require()
            yield from batch.to_pylist()


def _with_gaps(cells: Cells) -> Cells:
    return {name: None if is_gap(value) else value for name, value in cells.items()}


def write(
    file: BinaryIO,
    kinds: Mapping[str, set[type]],
    declared: Mapping[str, Any],
    rows: Iterator[list[Any]],
) -> None:
    """A column that has no one simple type becomes text, which for lists and objects is JSON."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    simple: list[tuple[set[type], Any]] = [
        ({str}, pa.string()),
        ({bool}, pa.bool_()),
        ({int}, pa.int64()),
        ({int, float}, pa.float64()),
        ({np.ndarray}, pa.list_(pa.float32())),
    ]
    schema = pa.schema(
        (name, declared.get(name) or next((t for fit, t in simple if held <= fit), pa.string()))
        for name, held in kinds.items()
    )

    def array(values: tuple[Any, ...], kind: Any) -> Any:
        if kind == pa.string():
            texts = (None if value is None else as_text(value) for value in values)
            values = tuple(text and text.encode(errors="backslashreplace") for text in texts)
        elif kind == pa.float64():
            values = tuple(None if value is None else float(value) for value in values)
        return pa.array(values, kind)

    with (
        _explained("the results cannot be written as Parquet"),
        pq.ParquetWriter(file, schema) as out,
    ):
        while group := list(itertools.islice(rows, _ROWS_AT_A_TIME)):
            arrays = list(map(array, zip(*group, strict=True), schema.types))
            out.write_batch(pa.record_batch(arrays, schema=schema))


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
    except (pa.ArrowException, ValueError, OverflowError, OSError) as error:
        if isinstance(error, OSError) and error.errno:  # the disk's fault, and not the file's
            raise
        raise InvalidArgumentError(f"{failure}: {error}") from None
