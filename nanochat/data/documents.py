"""From a file, or a stream of records, to the documents that its author meant."""

from collections.abc import Generator, Iterator
from pathlib import Path

from nanochat.data.holdout import TRAIN
from nanochat.data.markers import documents_in, documents_in_chunks
from nanochat.data.marks import rejection, side_of
from nanochat.data.readers import TEXT, Reading, format_of, read_records
from nanochat.data.readers.columns import Records, TextColumn
from nanochat.data.readers.text_file import Notes

Text = str | Iterator[str]  # a document, whole or in chunks; a null one is empty
Documents = Generator[tuple[int, Text], None, None]  # each after the side that its author gave it


def read_documents(path: Path, name: str, reading: Reading, notes: Notes) -> Documents:
    """Use up each document before taking the next."""
    if format_of(name) != TEXT:
        return documents_of(read_records(path, name, reading, notes), name, reading, notes)
    chunks = reading.text_file(path, name).chunks()
    return ((TRAIN, text) for text in ([chunks] if reading.literal else documents_in_chunks(chunks)))


def documents_of(records: Records, name: str, reading: Reading, notes: Notes) -> Documents:
    column = TextColumn(reading.column.given)

    def accepted() -> Records:
        for place, record in records:
            if isinstance(record, dict) and (why := rejection(record, but=column.wants)):
                notes.add(why, f"{name}, {place}")
            else:
                yield place, record

    for record, text in column.texts(records if reading.literal else accepted(), name):
        for document in [text] if reading.literal else documents_in(text):
            yield side_of(record), document
