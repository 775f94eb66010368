"""From a file as people save it to its records. Whatever is wrong with a file becomes a UserError."""

from dataclasses import dataclass, field
from pathlib import Path, PurePath

from nanochat.data.readers.columns import Columns, Records, TextColumn
from nanochat.data.readers.delimited import read_csv
from nanochat.data.readers.json_values import read_json
from nanochat.data.readers.tables import read_table
from nanochat.data.readers.text_file import Notes, TextFile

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


@dataclass(frozen=True)
class Reading:
    """What the user has said about their files."""

    column: Columns = field(default_factory=TextColumn)
    encoding: str | None = None
    literal: bool = False  # for a stored run that was split by position: no mark or marker is heeded

    def text_file(self, path: Path, name: str) -> TextFile:
        """One --encoding serves all of a run's files, and must not garble those that are Unicode."""
        if self.literal and self.encoding:  # those runs applied it to every file, and otherwise assumed Windows-1252
            return TextFile(path, name, self.encoding)
        file, other = TextFile(path, name), "cp1252" if self.literal else self.encoding
        return TextFile(path, name, other) if other and not file.is_unicode() else file


def format_of(name: str) -> str | None:
    path = PurePath(name.lower())
    return FORMATS.get(path.with_suffix("").suffix if path.suffix in _COMPRESSED else path.suffix)


def read_records(path: Path, name: str, reading: Reading, notes: Notes, kind: str | None = None) -> Records:
    """`name` stands for the file in messages, and gives the format unless `kind` does."""
    kind = kind or format_of(name)
    if kind in ("csv", "tsv"):
        return read_csv(reading.text_file(path, name), reading.column, notes, kind == "tsv")
    if kind in ("json", JSONL):
        return read_json(reading.text_file(path, name), reading.column)
    return (record for group in read_table(path, name, reading.column, kind == ARROW) for record in group)
