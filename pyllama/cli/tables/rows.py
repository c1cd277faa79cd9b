"""What every kind of input is read as."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pyllama._base.gaps import is_gap
from pyllama.errors import InvalidArgumentError

Cells = Mapping[str, Any]

LONE = "text"
"""The column of a plain line, or of a lone string in JSON."""


class Row(NamedTuple):
    place: str
    """What an error calls it, such as `line 3`."""
    cells: Cells
    spelling: str = ""
    """Its text in the file, if that is plain or JSON."""
    is_lone: bool = False
    """Whether it is a text, and not a record."""
    problem: str | None = None
    """Why it cannot be read. One bad row need not end a file."""

    @classmethod
    def of_text(cls, place: str, text: str, spelling: str | None = None) -> "Row":
        return cls(place, {LONE: text}, text if spelling is None else spelling, is_lone=True)

    def require_sound(self) -> None:
        if self.problem:
            raise InvalidArgumentError(self.problem)

    def cell(self, name: str) -> Any:
        self.require_sound()
        if (column := name if name in self.cells else named(name, self.cells)) is None:
            raise InvalidArgumentError(f"it has no column {name!r}, only {listed(self.cells)}")
        return self.cells[column]

    def text(self, name: str) -> str:
        """A cell that holds many values is most likely a whole table, in a shape that is not read."""
        if isinstance(value := self.cell(name), dict | list):
            kind = "an object" if isinstance(value, dict) else "a list"
            raise InvalidArgumentError(
                f"its {name!r} is {kind}, and not a text. A table in JSON has an object for each row"
            )
        return as_text(value)

    def blamed(self, problem: object) -> str:
        is_named = str(problem).startswith(f"{self.place} ")
        return str(problem) if is_named else f"{self.place}: {problem}"


@dataclass(frozen=True)
class Table:
    name: str
    columns: list[str]
    """In JSON, the keys of the first row."""
    rows: Iterator[Row]
    is_json: bool = False
    has_header: bool = False
    """Whether a line of the file was taken for the columns' names."""
    types: Mapping[str, Any] = field(default_factory=dict)
    """Arrow's, if the file declares them."""

    def require(self, names: Iterable[str]) -> None:
        """A row of JSON may have keys that the first lacks."""
        if self.is_json or not self.columns:
            return
        for name in names:
            if named(name, self.columns) is None:
                raise InvalidArgumentError(
                    f"{self.name} has no column {name!r}, only {listed(self.columns)}"
                )


def named(name: str, columns: Collection[str]) -> str | None:
    """The column of that name, or else the only one that differs just in case or outer spaces."""
    if name in columns:
        return name
    alike = [each for each in columns if each.strip().casefold() == name.strip().casefold()]
    return alike[0] if len(alike) == 1 else None


def listed(columns: Collection[str]) -> str:
    shown = [repr(name[:40]) for name in list(columns)[:30]]
    return ", ".join(shown + ["..."] * (len(columns) > len(shown))) or "none"


def as_text(value: object) -> str:
    if is_gap(value):
        return ""
    if not isinstance(value, str | int | float | list | tuple | dict):
        value = as_json(value)
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=as_json)


def as_json(value: Any) -> Any:
    """For what JSON lacks: a vector, and Parquet's dates, decimals and bytes."""
    if hasattr(value, "dtype"):
        return [float(str(number)) for number in value]  # the fewest digits of the same float32
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def beside(columns: Collection[str], taken: Collection[str], prefix: str) -> dict[str, str]:
    """A name for each column that is not taken: its own, or that after the prefix."""
    names: dict[str, str] = {}
    for column in columns:
        name = column
        while name in taken or (name != column and (name in columns or name in names.values())):
            name = prefix + name
        names[column] = name
    return names


def joined(cells: Cells, results: Cells, reserved: Collection[str] = ()) -> dict[str, Any]:
    """Results keep their names, which scripts depend on."""
    names = beside(cells, {*results, *reserved}, "input_")
    return {**{names[name]: value for name, value in cells.items()}, **results}
