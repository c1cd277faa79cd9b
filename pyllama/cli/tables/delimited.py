"""CSV and TSV, as spreadsheets and people really save them."""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from pyllama._base.reprs import counted
from pyllama.cli import terminal, text_files
from pyllama.cli.tables.rows import Row, Table, named
from pyllama.cli.text_files import Line
from pyllama.errors import InvalidArgumentError

_NAME = r'"?[^\W\d][\w .#-]{0,39}"?'
# Prose has a space after a comma. pandas gives its index no name.
HEADER = re.compile(rf'({_NAME}|"")?([,;\t]{_NAME})+')

_DECLARED = re.compile(r'"?sep=([^"])"?', re.IGNORECASE)  # Excel's own first line
_NO_NAME = re.compile(r"[\s\d]")  # how the rest of a sentence or of a number starts
_NO_DELIMITER = "\udfff"  # which no decoder gives
_SAMPLE_LINES = 50


class _Record(NamedTuple):
    lines: list[Line]
    cells: list[str]

    @property
    def place(self) -> str:
        return f"line {self.lines[0].number}"

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())

    @property
    def width(self) -> int:
        """A spreadsheet pads each row to the widest."""
        return max((at for at, cell in enumerate(self.cells, 1) if cell.strip()), default=0)

    def require_text(self) -> None:
        for line in self.lines:
            text_files.checked(line.raw, f"line {line.number}", line.encoding)


def read(lines: Iterator[Line], name: str, wanted: Collection[str], *, has_tabs: bool) -> Table:
    csv.field_size_limit(text_files.MAX_CHARACTERS)
    lines = itertools.dropwhile(lambda line: not line.raw.strip(), lines)
    sample = list(itertools.islice(lines, _SAMPLE_LINES))
    delimiters = "\t" if has_tabs else ",;\t"
    if sample and (declared := _DECLARED.fullmatch(sample[0].text.strip())):
        delimiters, sample = declared[1], sample[1:]
    delimiter, rest = _layout(sample, delimiters, wanted, name)
    later = [cell for each in _sampled(rest, delimiter)[:1] for cell in each.cells[1:]]
    is_spaced = bool(later) and all(cell.startswith(" ") for cell in later)  # as in `id, body`
    records = _records(itertools.chain(rest, lines), delimiter, is_spaced=is_spaced)
    if (header := next(records, None)) is None:
        return Table(name, [], iter(()))
    header.require_text()
    names = _names(header, wanted, name)
    columns = names[: header.width]
    if len(rest) < len(sample):
        terminal.note(f"Skipping what is above the header on {header.place} of {name}.")
    # A lone name with cells beside its column may be a title.
    unnamed = names[header.width :] if header.width > 1 else []
    return Table(name, columns, (_row(each, columns, unnamed) for each in records), has_header=True)


def _layout(
    sample: list[Line], delimiters: str, wanted: Collection[str], name: str
) -> tuple[str, list[Line]]:
    """The delimiter, and the sample from its header on."""
    tried = {each: _sampled(sample, each) for each in delimiters}
    found = [
        (delimiter, record, _fits(record, records[index + 1 :]))
        for delimiter, records in tried.items()
        for index, record in enumerate(records)
        if wanted and _is_header(record, records[:index], wanted)
    ]
    fitting = [(delimiter, record) for delimiter, record, fits in found if fits]
    headers = fitting or [(delimiter, record) for delimiter, record, _ in found]
    firsts = [(delimiter, records[0]) for delimiter, records in tried.items() if records]
    if not firsts:
        return delimiters[0], sample
    delimiter, header = max(headers or firsts, key=lambda each: (each[1].width, len(each[1].cells)))
    rest = sample[sample.index(header.lines[0]) :]
    if header.width == 1 and not headers:
        for records in tried.values():
            _require_no_title(records, name)
    # With one column, a program that parts cells by semicolons leaves commas unquoted.
    return delimiter if len(header.cells) > 1 else _NO_DELIMITER, rest


def _sampled(sample: list[Line], delimiter: str) -> list[_Record]:
    """As far as they make sense: the delimiter may be wrong, and the sample may end in a cell."""
    records = []
    try:
        for record in _records(sample, delimiter):
            records.append(record)
    except InvalidArgumentError:
        pass
    return records


def _is_header(record: _Record, above: list[_Record], wanted: Collection[str]) -> bool:
    has_all = all(named(name, record.cells) is not None for name in wanted)
    return has_all and all(title.filled < max(record.filled, 2) for title in above)


def _fits(header: _Record, below: list[_Record]) -> bool:
    return 2 * sum(len(each.cells) == len(header.cells) for each in below) > len(below)


def _require_no_title(records: list[_Record], name: str) -> None:
    for index, record in enumerate(records[1:], 1):
        has_names = record.width > 1 and not any(map(_NO_NAME.match, record.cells[: record.width]))
        if has_names and _fits(record, records[index + 1 :]):
            raise InvalidArgumentError(
                f"{records[0].place} of {name} seems to be a title, above the header on "
                f"{record.place}: pass --column with a name from the true header"
            )


def _records(
    lines: Iterable[Line], delimiter: str, *, is_spaced: bool = False
) -> Iterator[_Record]:
    """Those that are not empty."""
    upcoming, again, taken = iter(lines), deque[Line](), list[Line]()

    def fed() -> Iterator[str]:
        while line := again.popleft() if again else next(upcoming, None):
            taken.append(line)
            yield line.raw.replace("\0", "\udc80") + "\n"  # Python 3.10's reader stops at a NUL

    reader = csv.reader(fed(), delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    while True:
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if delimiter != "\t":
                raise InvalidArgumentError(
                    f"line {taken[0].number} has a quote that is not closed, or not doubled "
                    f"inside a quoted cell ({error})".replace(_NO_DELIMITER, ",")
                ) from None
            # Many programs write tabs with no quoting at all.
            cells, reader = taken[0].raw.split("\t"), csv.reader(fed(), reader.dialect)
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
        if cells is None:
            return
        if any(map(str.strip, cells)):
            yield _Record(taken.copy(), cells)
        taken.clear()


def _names(header: _Record, wanted: Collection[str], name: str) -> list[str]:
    """One for each cell. Those that repeat are numbered, as pandas does."""
    given = [cell.strip() or f"column {number}" for number, cell in enumerate(header.cells, 1)]
    counts = Counter(given)
    for column in (named(each, counts) for each in wanted):
        if column and counts[column] > 1:
            raise InvalidArgumentError(
                f"the header on {header.place} of {name} has {column!r} twice: rename one"
            )
    names, numbers = dict[str, None](), Counter[str]()
    for column in given:
        unique = column
        while unique in names or (unique != column and unique in counts):
            numbers[column] += 1
            unique = f"{column}.{numbers[column]}"
        names[unique] = None
    return list(names)


def _row(record: _Record, columns: list[str], unnamed: list[str]) -> Row:
    """The `unnamed` columns follow the others, and count only where they hold something."""
    try:
        record.require_text()
    except InvalidArgumentError as error:
        return Row(record.place, {}, problem=str(error))
    cells, count = dict(zip(columns, record.cells, strict=False)), len(record.cells)
    if count == len(columns) or record.width <= len(columns) < count:
        return Row(record.place, cells)
    if count == len(columns) + len(unnamed):
        beside = zip(unnamed, record.cells[len(columns) :], strict=True)
        return Row(record.place, cells | {name: cell for name, cell in beside if cell.strip()})
    problem = (
        f"it has {counted(count, 'cell')}, and the header has {len(columns)}. "
        "A cell with a delimiter or a line break needs quotes, and a title must go"
    )
    return Row(record.place, cells, problem=problem)
