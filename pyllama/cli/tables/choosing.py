"""Which of a row's cells make its text: a column, or a prompt that names several."""

import re

import click

from pyllama.cli import flags, terminal
from pyllama.cli.tables.reading import FORMATS
from pyllama.cli.tables.rows import LONE, Row, Table, listed

# Braces around quotes or other braces are an example of JSON, and no column's name.
_SPECIAL = re.compile(r"""\{\{|\}\}|\\[nt\\]|\{([^{}"\n]+)\}""")
_ESCAPES = {"{{": "{", "}}": "}", r"\n": "\n", r"\t": "\t", "\\\\": "\\"}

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
        self._text = text
        self.columns = [match[1] for match in _SPECIAL.finditer(text) if match[1]]
        if not self.columns:
            raise click.UsageError("--prompt names no column: put one in braces, as in {text}.")

    def filled(self, row: Row) -> str:
        return _SPECIAL.sub(lambda m: row.text(m[1]) if m[1] else _ESCAPES[m[0]], self._text)


def only_column(table: Table) -> str:
    if len(table.columns) > 1:
        raise click.UsageError(
            f"{table.name} is a table with the columns {listed(table.columns)}: choose one with "
            "--column. To take each line whole, pass --format text."
        )
    if table.has_header:  # a list with no header would lose its first text unnoticed
        terminal.note(f"Reading the column {listed(table.columns)} of {table.name}.")
    return table.columns[0] if table.columns else LONE
