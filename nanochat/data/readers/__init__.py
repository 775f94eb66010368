"""From a file as people save it to its records or documents. Whatever is wrong with a file becomes a UserError."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from nanochat.data.readers.columns import Columns, Records, TextColumn
from nanochat.data.readers.delimited import read_csv
from nanochat.data.readers.json_values import read_json
from nanochat.data.readers.markers import documents_in, documents_in_chunks
from nanochat.data.readers.tables import read_table
from nanochat.data.readers.text_file import Notes, open_text

Text = str | Iterator[str]  # a document, whole or in chunks; a null one is empty

TEXT, JSONL, PARQUET, ARROW = "text", "jsonl", "parquet", "arrow"
FORMATS = {
    **dict.fromkeys([".txt", ".text", ".md", ".markdown", ".rst"], TEXT),
    **dict.fromkeys([".jsonl", ".ndjson"], JSONL),
    **dict.fromkeys([".parquet", ".pq"], PARQUET),
    ".arrow": ARROW,
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
}
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
RECORD_FORMATS = ".jsonl, .json, .csv, .tsv, .parquet or .arrow, which may be followed by .gz or .zst"

_READERS = {JSONL: read_json, "json": read_json, "csv": read_csv, "tsv": read_csv}  # of files of characters


@dataclass(frozen=True)
class Reading:
    """What the user has said about their files."""

    column: Columns = field(default_factory=TextColumn)
    encoding: str | None = None
    literal: bool = False  # for a stored run whose rows have markers and rejected records in them


def format_of(name: str) -> str | None:
    path = PurePath(name.lower())
    return FORMATS.get(path.with_suffix("").suffix if path.suffix in _COMPRESSED else path.suffix)


def read_records(path: Path, name: str, reading: Reading, notes: Notes, kind: str | None = None) -> Records:
    """`name` stands for the file in messages, and gives the format unless `kind` does."""
    if (kind := kind or str(format_of(name))) in _READERS:
        with open_text(path, name, notes, reading.encoding) as file:
            yield from _READERS[kind](file, reading.column)
    else:
        for group in read_table(path, name, reading.column, kind == ARROW):
            yield from group


def read_documents(
    path: Path, name: str, reading: Reading, notes: Notes, watch: Callable[[Records], Records] = iter
) -> Iterator[Text]:
    """Use up each document before taking the next."""
    if format_of(name) == TEXT:
        with open_text(path, name, notes, reading.encoding) as file:
            yield from [file.chunks()] if reading.literal else documents_in_chunks(file.chunks())
    else:
        yield from documents_of(watch(read_records(path, name, reading, notes)), name, reading, notes)


def documents_of(records: Records, name: str, reading: Reading, notes: Notes) -> Iterator[str]:
    column = TextColumn(reading.column.given)
    if reading.literal:
        return column.texts(records, name)
    return (each for text in column.texts(column.accepted(records, name, notes), name) for each in documents_in(text))
