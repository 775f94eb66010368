"""CSV and TSV. The header is the line that names the text column, and it tells the delimiter."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from nanochat.data.readers import text_file
from nanochat.data.readers.columns import TextColumn
from nanochat.data.readers.text_file import TextFile

HEADER_WITHIN_LINES = 50
_HEADER_CHARS = 2**16
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # for a single column, where Excel leaves another locale's delimiter unquoted
_NAME = re.compile(r"[^\W\d][\w .-]{0,30}")


class _Split(NamedTuple):
    """One way to read one line."""

    line: int
    delimiter: str
    cells: list[str]

    @property
    def width(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def could_be_header(self) -> bool:
        return self.width > 1 and all(_NAME.fullmatch(cell) for cell in self.cells if cell)


def read_csv(file: TextFile, column: TextColumn) -> Iterator[str]:
    csv.field_size_limit(text_file.MAX_RECORD_CHARS)
    lines = file.lines()
    opening = list(itertools.islice(lines, HEADER_WITHIN_LINES))
    if not (header := _find_header(opening, file, column)):
        return
    try:
        index = column.find(header.cells)
    except ValueError as error:
        raise file.error(header.line, f"{error}.") from error
    named = max(number for number, cell in enumerate(header.cells, 1) if cell.strip())
    spaced = named > 1 and all(cell.startswith(" ") for cell in header.cells[1:named])
    rest = itertools.chain(opening[header.line :], lines)
    rows, line = csv.reader(rest, delimiter=header.delimiter, skipinitialspace=spaced, strict=True), header.line + 1
    try:
        for row in rows:
            if named > 1 and [cell.lstrip("\ufeff") for cell in row] == header.cells:
                file.notes.add("A repeat of the header was skipped", f"{file.name}, line {line}")
            elif any(cell and not cell.isspace() for cell in row):
                if len(row) < named or any(map(str.strip, row[named:])):
                    raise file.error(
                        line,
                        f"there are {len(row)} fields, and the header has {named}. "
                        f"Put text that holds {header.delimiter!r} or a line break in double quotes.",
                    )
                yield row[index or 0]
            line = header.line + rows.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise file.too_long(line) from error
        raise file.error(
            line, 'a field starts with " and does not end with one. Quote it whole, and write each " in it twice.'
        ) from error


def _find_header(opening: list[str], file: TextFile, column: TextColumn) -> _Split | None:
    """None if the file is empty."""
    by_line = [splits for number, text in enumerate(opening, 1) if (splits := _splits(number, text))]
    if not by_line and len(opening) < HEADER_WITHIN_LINES:
        return None
    naming = [next((split for split in splits if column.is_among(split.cells)), None) for splits in by_line]
    widest = [splits[0] for splits in by_line]
    for position, header in enumerate(naming):
        if not header:
            continue
        following = naming[position + 1] if position + 1 < len(naming) else None
        if following and following.could_be_header and not header.could_be_header:
            continue  # a title that has the word in it
        if any(split.could_be_header and split.width >= header.width for split in widest[:position]):
            break  # a row that has the word in it, under a header that does not
        if position:
            file.notes.add("Lines above the header were skipped", f"{file.name}, before line {header.line}")
        return header
    likeliest = next((split for split in widest if split.could_be_header), widest[0] if widest else _Split(1, "", []))
    raise column.missing(f"{file.name}, line {likeliest.line}", [name for name in likeliest.cells if name.strip()])


def _splits(number: int, text: str) -> list[_Split]:
    """Widest first; none for a line without content."""
    if not text.strip(_DELIMITERS + ' \n"') or re.fullmatch(r'"?sep=."?\s*', text):
        return []
    text = text[:_HEADER_CHARS]
    splits = [_Split(number, each, next(csv.reader([text], delimiter=each))) for each in _NO_DELIMITER + _DELIMITERS]
    return sorted(splits, key=lambda split: -len(split.cells))
