"""From a file, or a stream of records, to the documents that its author meant."""

import re
from collections.abc import Generator, Iterator
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path

from nanochat.data.holdout import TRAIN
from nanochat.data.marks import rejection, side_of
from nanochat.data.passages import Text
from nanochat.data.readers import TEXT, Reading, format_of, read_records
from nanochat.data.readers.columns import Records, TextColumn
from nanochat.data.readers.text_file import Notes

# Markers are other models' tokens for the ends of a text, such as <|endoftext|>. Data sets often come with them.
_OF_A_TEXT = r"[|｜](?:(?:end|begin|start)[_▁]?of[_▁]?(?:text|sentence)|bos|eos)[|｜]>"
_OF_A_TURN = r"(?:\|(?:im_end|eot_id|end|assistant_end)\||end_of_turn|eos|/s)>"
# Just after an opening quote, a marker is being talked about. `</s>` is also HTML, so it must be alone on its line.
_BETWEEN = re.compile(rf"""<(?:(?<![\s(\[={{]["'`]<){_OF_A_TEXT}|(?<=\n<)(?:/s|eos)>(?=\r?\n|\Z))""")
_AT_THE_START = re.compile(rf"\s*<(?:{_OF_A_TEXT}|bos>)\s*")
_AT_THE_END = re.compile(rf"<(?:{_OF_A_TEXT}|{_OF_A_TURN})\s*\Z")
_LONGEST = 64  # of a marker, with the white space that follows it

Documents = Generator[tuple[int, Text], None, None]  # each after the side that its author gave it


def read_documents(path: Path, name: str, reading: Reading, notes: Notes) -> Documents:
    """Use up each document before taking the next."""
    if format_of(name) != TEXT:
        return documents_of(read_records(path, name, reading, notes), name, reading, notes)
    chunks = reading.text_file(path, name).chunks()
    return ((TRAIN, text) for text in ([chunks] if reading.literal else _documents_in_chunks(chunks)))


def documents_of(records: Records, name: str, reading: Reading, notes: Notes) -> Documents:
    column = TextColumn(reading.column.given)

    def accepted() -> Records:
        for place, record in records:
            if isinstance(record, dict) and (why := rejection(record, but=column.wants)):
                notes.add(why, f"{name}, {place}")
            else:
                yield place, record

    for record, text in column.texts(records if reading.literal else accepted(), name):
        for document in [text] if reading.literal else _documents_in(text):
            yield side_of(record), document


def without_markers(text: str) -> str:
    """Less those at its start and its end."""
    if "<" not in text:
        return text
    start, end = match.end() if (match := _AT_THE_START.match(text)) else 0, len(text)
    is_html = text.find("<s>", 1) > 0
    while (match := _AT_THE_END.search(text, max(end - _LONGEST, start), end)) and not (is_html and "/s" in match[0]):
        end = match.start()
    if end == len(text):
        return text[start:]
    inner = text[start:end].rstrip()
    return inner.removeprefix("<s>").lstrip() if inner.startswith("<s>") and "</s>" not in inner else inner


def _documents_in(text: str) -> list[str]:
    """Those between its markers; at least one, though it may be empty."""
    if len(parts := _BETWEEN.split(text := without_markers(text))) == 1:
        return [text]
    return [part for part in parts if part.strip()] or [""]


def _documents_in_chunks(chunks: Iterator[str]) -> Iterator[Iterator[str]]:
    """The same for a text of any length. Use up each document before taking the next."""
    found = False
    for _, group in groupby(_numbered(chunks), itemgetter(0)):
        pieces, opening = map(itemgetter(1), group), []
        for piece in pieces:
            opening.append(piece)
            if piece.strip():
                found = True
                yield chain(opening, pieces)
                break
    if not found:
        yield iter([""])


def _numbered(chunks: Iterator[str]) -> Iterator[tuple[int, str]]:
    """Pieces of text, each with the number of its document."""
    number, held, start = 0, "\n\n", 2  # `held` begins with the two characters that a marker looks back on
    for chunk in chain(chunks, [""]):
        held += chunk
        settled = len(held) - _LONGEST * bool(chunk)  # a marker that begins later may be cut off
        for match in _BETWEEN.finditer(held, start):
            if match.start() < settled:
                yield number, held[start : match.start()]
                number, start = number + 1, match.end()
        if start < settled:
            yield number, held[start:settled]
            start = settled
        held, start = held[start - 2 :], 2
