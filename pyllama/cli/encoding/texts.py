"""The texts of an encoder's command: its arguments, and then the rows of its files."""

from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

from pyllama.cli import inputs
from pyllama.cli.tables import choosing, reading
from pyllama.cli.tables.rows import Row, Table
from pyllama.errors import InvalidArgumentError


class Texts:
    """What can be refused is refused now, before a model loads."""

    def __init__(
        self,
        texts: Sequence[str],
        files: Sequence[BinaryIO],
        encoding: str,
        column: str | None,
        layout: str | None,
        wanted: str,
    ) -> None:
        if list(texts) == ["-"]:
            texts, files = [], inputs.with_stdin(files)
        self.files = files or ([] if texts else [inputs.piped(f"{wanted} or --input")])
        if layout is None:
            for text in texts:
                inputs.require_no_file_name(text)
        if column is not None and not self.files:
            raise InvalidArgumentError("--column needs a table: pass one with -i")
        self._texts, self._tables = texts, list[tuple[Table, str]]()
        for file in self.files:
            table = reading.read(file, encoding, layout, [] if column is None else [column])
            table.require([chosen := choosing.only_column(table) if column is None else column])
            self._tables.append((table, chosen))
        self.columns = [name for table, _ in self._tables for name in table.columns]
        self.types: Any = self._tables[0][0].types if len(self._tables) == 1 and not texts else {}

    def rows(self) -> Iterator[Row]:
        """Each has its text as its `spelling`."""
        yield from (Row.of_text(f"text {n}", text) for n, text in enumerate(self._texts, 1))
        for table, column in self._tables:
            where = f" of {table.name}" if len(self._tables) > 1 else ""
            for row in table.rows:
                try:
                    text = row.text(column)
                except InvalidArgumentError as error:
                    message = row.blamed(error).replace(row.place, row.place + where, 1)
                    raise InvalidArgumentError(message) from None
                yield Row(row.place + where, row.cells, text, row.is_lone)
