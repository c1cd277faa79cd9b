"""What a row of a batch asks for."""

import json
from collections.abc import Callable
from typing import Any

from pyllama._base import checks
from pyllama.cli.tables import choosing
from pyllama.cli.tables.choosing import Wording
from pyllama.cli.tables.rows import LONE, Cells, Row, Table, as_json, named
from pyllama.errors import InvalidArgumentError

USUAL_COLUMNS = ("prompt", "messages")


class Requests:
    """A row of JSON is a request with its options, unless a flag picks its text as from any table."""

    def __init__(self, table: Table, column: str | None, wording: Wording | None) -> None:
        usual = [found for name in USUAL_COLUMNS if (found := named(name, table.columns))]
        is_lone = len(table.columns) == 1 and table.columns[0] not in (*USUAL_COLUMNS, "id")
        self._is_picked = bool(wording or column)
        self._has_options = table.is_json and not self._is_picked
        self._lone = table.columns[0] if is_lone else None
        self._text: Callable[[Row], str] | None = None
        self._column = LONE
        if wording:
            table.require(wording.columns)
            self._text = wording.filled
        elif not self._has_options:
            self._column = column or (usual[0] if usual else choosing.only_column(table))
            table.require([self._column])

    def item(self, row: Row) -> dict[str, Any]:
        """As `LLM.map` takes it."""
        row.require_sound()
        if self._text:
            return {"prompt": self._text(row)}
        if not self._has_options:
            return self._of_column(row, self._column)
        if row.is_lone:
            return {"prompt": row.cells[LONE]}
        if self._lone and list(row.cells) == [self._lone]:
            return self._of_column(row, self._lone)
        if not isinstance(row.cells.get("id"), str | int | None):
            raise checks.invalid("id", "a string or an integer", row.cells["id"])
        return dict(row.cells)

    def asked(self, row: Row) -> str:
        """Only what the model sees, so that a change to another column costs nothing."""
        if row.spelling and not self._is_picked:
            return row.spelling
        try:
            return json.dumps(self.item(row), default=as_json)
        except InvalidArgumentError:
            return ""

    def passed_on(self, row: Row) -> Cells:
        if row.is_lone and not self._is_picked:
            return {"prompt": row.cells[LONE]}
        if not self._has_options or list(row.cells) == [self._lone]:
            return row.cells
        kinds: dict[str, Any] = {"id": str | int | None, "prompt": str}
        present = ((name, kind) for name, kind in kinds.items() if name in row.cells)
        return {
            name: row.cells[name] for name, kind in present if isinstance(row.cells[name], kind)
        }

    def explained(self, error: Exception) -> str:
        is_stray = str(error).startswith(("unknown option", "it needs one of"))
        hint = ". With --column or --prompt, other fields pass through"
        return str(error).removesuffix(".") + hint if is_stray else str(error)

    def _of_column(self, row: Row, column: str) -> dict[str, Any]:
        said = row.cell(column)
        if isinstance(said, list) and said and all(isinstance(each, dict) for each in said):
            return {"messages": said}
        if not (text := row.text(column)).strip():
            raise InvalidArgumentError(f"its {column!r} is empty")
        return {"prompt": text}
