"""CSV and TSV, parsed by Python's `csv`."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from nanochat.data.readers import text_file
from nanochat.data.readers.columns import Columns, Records, Unreadable, as_record
from nanochat.data.readers.text_file import Notes, TextFile
from nanochat.errors import UserError

HEADER_WITHIN_LINES = 50
_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\0"  # no delimiter: Excel leaves that of another locale unquoted
_ESCAPED_QUOTE = re.compile(r'(?:^|\t)"[^"\t]*+(?:""[^"\t]*+)++"(?:\t|$)')  # a cell that only quoting explains


class _BadQuoting(UserError):
    """In a TSV, it may show that there is no quoting at all."""


class _Row(NamedTuple):
    line: int
    last_line: int
    delimiter: str
    cells: list[str]

    @property
    def width(self) -> int:
        """Up to the last cell that holds anything."""
        return max((number for number, cell in enumerate(self.cells, 1) if cell.strip()), default=0)

    def is_like(self, other: "_Row") -> bool:
        return sorted(_names(self.cells)) == sorted(_names(other.cells))


def _names(cells: list[str]) -> list[str]:
    """Where files were joined, a header comes again after a byte-order mark."""
    return [cell.strip('\ufeff" ') for cell in cells]


def read_csv(file: TextFile, column: Columns, notes: Notes, is_tsv: bool) -> Records:
    csv.field_size_limit(text_file.MAX_RECORD_CHARS)
    opening = [line[: 2**16] for line in islice(file.lines(), HEADER_WITHIN_LINES)]
    readings = {delimiter: _opening_rows(opening, delimiter) for delimiter in _DELIMITERS}
    if not any(readings.values()) and len(opening) < HEADER_WITHIN_LINES:
        return
    header = _find_header(readings, "\t" if is_tsv else ",", file, column)
    if any(rows[0].line < header.line for rows in readings.values() if rows):
        notes.add("Lines above the header were skipped", f"{file.name}, before line {header.line}")
    has_tabs = header.delimiter == "\t" or (is_tsv and header.delimiter == _ONE_COLUMN)
    names, width = _names(header.cells), header.width
    for line, row in _rows(file, header, quoted=not has_tabs or _is_quoted(file, header)):
        if not any(map(str.strip, row)):
            continue
        if width > 1 and sorted(cells := _names(row)) == sorted(names):
            if cells != names:
                raise file.error(line, "the header comes again in another order. Save the two tables as two files.")
            notes.add("A repeat of the header was skipped", f"{file.name}, line {line}")
        elif len(row) < width or any(map(str.strip, row[width:])):
            remedy = f"Put text that holds {header.delimiter!r} or a line break in double quotes"
            yield f"line {line}", Unreadable(f"there are {len(row)} fields, and the header has {width}. {remedy}")
        else:
            yield f"line {line}", as_record(list(zip(header.cells, row, strict=False)))


def _rows(file: TextFile, header: _Row, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """Those below the header, each with its first line."""
    reader = csv.reader(
        islice(file.lines(), header.last_line, None),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=header.width > 1 and all(cell.startswith(" ") for cell in header.cells[1 : header.width]),
        strict=True,
    )
    line = header.last_line + 1
    try:
        for row in reader:
            yield line, row
            line = header.last_line + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise text_file.too_long(f"{file.name}, line {line}") from error
        raise _BadQuoting(
            f'{file.name}, line {line}: a field starts with " and does not end with one. '
            'Quote it whole, and write each " in it twice.'
        ) from error


def _is_quoted(file: TextFile, header: _Row) -> bool:
    """Spreadsheets quote a TSV's cells, and other programs write " as text. Only the whole file can tell."""
    if any('""' in line and _ESCAPED_QUOTE.search(line) for line in file.lines()):
        return True
    doubt = None
    try:
        for line, row in _rows(file, header, quoted=True):
            text = header.delimiter.join(row)
            widths = [each.count(header.delimiter) + 1 for each in text.split("\n") if each.strip()]
            if not doubt and len(widths) > 1 and set(widths) == {len(header.cells)}:
                doubt = line, line + text.count("\n")
    except _BadQuoting:
        return False
    if doubt:
        cause = 'a " joins lines {} to {} into one row, but each could be a row of its own'.format(*doubt)
        raise file.error(doubt[0], f"{cause}. Save the file as CSV or JSONL.")
    return True


def _opening_rows(opening: list[str], delimiter: str) -> list[_Row]:
    """Those with content."""
    reader, rows, line = csv.reader(opening, delimiter=delimiter), [], 1
    for cells in reader:
        if "".join(cells).strip(_DELIMITERS + ' \n"') and not re.fullmatch(r'"?sep=."?\s*', opening[line - 1]):
            rows.append(_Row(line, reader.line_num, delimiter, cells))
        line = reader.line_num + 1
    return rows


def _find_header(readings: dict[str, list[_Row]], usual: str, file: TextFile, column: Columns) -> _Row:
    """The first row that names a wanted column, unless the rows below show that it is a title."""
    naming = [row for rows in readings.values() for row in rows if any(map(column.wants, row.cells))]
    alone = [row._replace(delimiter=_ONE_COLUMN) for row in naming if row.delimiter == usual and len(row.cells) == 1]
    if wide := sorted((row for row in naming if len(row.cells) > 1), key=lambda row: row.line):
        first, rows = wide[0], readings[wide[0].delimiter]
        starts = {row.line for row in rows}  # a table within a quoted cell is that cell's text
        for row in wide:
            if row.line in starts and _heads_the_text(row, readings[row.delimiter], column):
                return next(each for each in wide if each.is_like(row))
        is_widest_yet = all(row.width < first.width for row in rows if row.line < first.line)
        if is_widest_yet and (not alone or _rows_below(first, rows)):
            return first
    if alone:
        return alone[0]
    widest = max((row for rows in readings.values() for row in rows[:3]), key=lambda row: row.width, default=None)
    line, cells = (widest.line, widest.cells) if widest else (1, [])
    raise column.missing(f"{file.name}, line {line}", [cell for cell in cells if cell.strip()])


def _rows_below(header: _Row, rows: list[_Row]) -> list[list[str]]:
    """Those that fit it, if most do."""
    below = [row for row in rows if row.line > header.line and not row.is_like(header)]
    fitting = [row.cells[: header.width] for row in below if row.width <= header.width <= len(row.cells)]
    return fitting if 2 * len(fitting) > len(below) else []


def _heads_the_text(header: _Row, rows: list[_Row], column: Columns) -> bool:
    """It holds no number, and its longest column is a wanted one, in which no such name comes again."""
    columns = zip(header.cells, zip(*_rows_below(header, rows), strict=True), strict=False)
    name, cells = max(columns, key=lambda each: sum(map(len, each[1])), default=("", ()))
    has_number = any(cell.strip().isdigit() for cell in header.cells)
    return column.wants(name) and not has_number and not any(map(column.wants, cells))
