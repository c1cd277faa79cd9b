"""Which of a row's cells make its text: a column, or a prompt that names several."""

import operator
import re

import click

from pyllama.cli import flags, terminal
from pyllama.cli.tables.reading import FORMATS
from pyllama.cli.tables.rows import LONE, Row, Table, as_text, listed

# Braces around quotes or other braces are an example of JSON, and no column's name.
_SPECIAL = re.compile(r"""\{\{|\}\}|\\[nt\\]|\{([^{}"\n]+)\}""")
_ESCAPES = {r"\n": "\n", r"\t": "\t", "\\\\": "\\"}

column_option = flags.one("--column", "NAME", "The column of a table that holds the text.")
format_option = click.option(
    "--format",
    "layout",
    type=click.Choice(FORMATS, case_sensitive=False),
    help="Of the input. The default goes by its name and its first line.",
)


class Wording:
    """Text with `{column}` in it. It is filled in one pass, so braces in a cell stay as they are."""

    def __init__(self, text: str) -> None:
        self.columns: list[str] = []
        self._between = [""]
        at = doubled = 0
        for match in _SPECIAL.finditer(text):
            self._between[-1] += text[at : match.start()]
            at, mark = match.end(), match[0]
            if match[1]:
                self.columns.append(match[1])
                self._between.append("")
            elif mark == "{{" or (mark == "}}" and doubled):  # any other ends nested JSON
                doubled += 1 if mark == "{{" else -1
                self._between[-1] += mark[0]
            else:
                self._between[-1] += _ESCAPES.get(mark, mark)
        self._between[-1] += text[at:]
        if not self.columns:
            raise click.UsageError("--prompt names no column: put one in braces, as in {text}.")

    def filled(self, row: Row) -> str:
        cells = ["", *(as_text(row.cell(name)) for name in self.columns)]
        return "".join(map(operator.add, cells, self._between))


def only_column(table: Table) -> str:
    if len(table.columns) > 1:
        raise click.UsageError(
            f"{table.name} is a table with the columns {listed(table.columns)}: choose one with "
            "--column. To take each line whole, pass --format text."
        )
    if table.has_header:  # a list with no header would lose its first text unnoticed
        terminal.note(f"Reading the column {listed(table.columns)} of {table.name}.")
    return table.columns[0] if table.columns else LONE
