"""Which of a table's first records is its header, and so which delimiter it has."""

import csv
import re
from dataclasses import dataclass

from nanochat.data.readers.columns import TextColumn
from nanochat.data.readers.text_file import TextFile

WITHIN_LINES = 50
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # for a single column, where Excel leaves another locale's delimiter unquoted


@dataclass(frozen=True)
class Record:
    line: int
    last_line: int
    delimiter: str
    cells: list[str]

    @property
    def width(self) -> int:
        """Up to the last cell that holds anything."""
        return max((number for number, cell in enumerate(self.cells, 1) if cell.strip()), default=0)

    def suits(self, row: list[str]) -> bool:
        return len(row) >= self.width and not any(map(str.strip, row[self.width :]))


@dataclass(frozen=True)
class _Candidate:
    """A record that names the column. It could also be a title, or a row, that has the word in it."""

    record: Record
    above: list[Record]
    below: list[Record]

    def suits_the_rows(self) -> bool:
        return 2 * sum(self.record.suits(row.cells) for row in self.below) > len(self.below)

    def is_surely_the_header(self, column: TextColumn) -> bool:
        """The rows have its shape and most of their text in its column, where the name comes only once."""
        record, index = self.record, [column.is_among([cell]) for cell in self.record.cells].index(True)
        rows = [row.cells for row in self.below if record.suits(row.cells)]
        sizes = [sum(len(row[each]) for row in rows) for each in range(record.width)]
        alike = [row for row in self.above if row.width == record.width]
        others = [cells for cells in [*(row.cells for row in alike), *rows] if cells != record.cells]
        if any(column.is_among([cells[index]]) for cells in others) or (alike and self._goes_on_from(alike)):
            return False
        return self.suits_the_rows() and sizes[index] == max(sizes)

    def _goes_on_from(self, alike: list[Record]) -> bool:
        """A title may be as wide as the header; but two such lines right above, or a number, mean a table."""
        has_number = any(cell.strip().isdigit() for cell in self.record.cells)
        return has_number or (len(alike) > 1 and alike[-1].last_line + 1 == self.record.line)


def find_header(opening: list[str], file: TextFile, column: TextColumn) -> Record | None:
    """None if the file is empty."""
    readings = [_records(opening, delimiter) for delimiter in _DELIMITERS]
    if not any(readings) and len(opening) < WITHIN_LINES:
        return None
    naming = [
        _Candidate(record, records[:index], records[index + 1 :])
        for records in readings
        for index, record in enumerate(records)
        if column.is_among(record.cells)
    ]
    naming.sort(key=lambda each: each.record.line)
    wide = [each for each in naming if len(each.record.cells) > 1]
    alone = [each.record for each in naming if len(each.record.cells) == 1]

    header = next((each.record for each in wide if each.is_surely_the_header(column)), None)
    if not header and not any(each.suits_the_rows() for each in wide):
        # Under some delimiter, the word alone on a line may be inside a quoted field.
        single = (each for each in alone if sum(other.line == each.line for other in alone) == len(_DELIMITERS))
        header = next((Record(each.line, each.last_line, _NO_DELIMITER, each.cells) for each in single), None)
    if not header and wide and all(row.width < wide[0].record.width for row in wide[0].above):
        header = wide[0].record
    if not header:
        raise _missing(readings, file, column)
    if any(records[0].line < header.line for records in readings if records):
        file.notes.add("Lines above the header were skipped", f"{file.name}, before line {header.line}")
    return header


def _missing(readings: list[list[Record]], file: TextFile, column: TextColumn) -> Exception:
    """Offers the cells of the first record that has the commonest shape."""
    records = [record for records in readings for record in records]
    records = [record for record in records if record.width > 1] or records or [Record(1, 1, "", [])]
    shapes = [(record.delimiter, record.width) for record in records]
    likeliest = records[shapes.index(max(shapes, key=shapes.count))]
    return column.missing(f"{file.name}, line {likeliest.line}", [name for name in likeliest.cells if name.strip()])


def _records(opening: list[str], delimiter: str) -> list[Record]:
    """Those with content."""
    rows, records, line = csv.reader((text[: 2**16] for text in opening), delimiter=delimiter), [], 1
    for cells in rows:
        if "".join(cells).strip(_DELIMITERS + ' \n"') and not re.fullmatch(r'"?sep=."?\s*', opening[line - 1]):
            records.append(Record(line, rows.line_num, delimiter, cells))
        line = rows.line_num + 1
    return records
