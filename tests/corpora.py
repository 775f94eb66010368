"""The same documents in every format, and in every form that people save them in."""

import csv
import gzip
import io
import json
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from helpers import documents

AWKWARD = [
    'She said "café, s’il vous plaît"; he paid €3.',
    "Two lines,\nthe second\twith a tab.",
    "  Indented — and “quoted”.\n\nA new paragraph | with a bar.",
    "text",
    "null",
    "A backslash \\n, a brace } and a bracket ].",
]
TEXTS = [*documents(150, 0), *AWKWARD, *documents(150, 1)]
TABLES = ["jsonl", "json", "csv", "tsv", "parquet"]


def saved(kind, texts=TEXTS, column="text", *, encoding="utf-8", newline="\n", delimiter=None, title=False, gaps=False):
    """`gaps` adds empty rows, and records with null, empty and blank text."""
    texts = [text.replace("\n", newline) for text in texts]
    if gaps:
        texts = [None, *texts[:5], "", " \t", *texts[5:], None]
    records = [{"id": number, column: text, "source": "a test"} for number, text in enumerate(texts)]
    if kind == "parquet":
        buffer = io.BytesIO()
        pq.write_table(pa.Table.from_pylist(records), buffer, row_group_size=100 if gaps else None)
        return buffer.getvalue()
    if kind == "json":
        return json.dumps(records, indent=1, ensure_ascii=False).replace("\n", newline).encode(encoding)
    if kind == "jsonl":
        end = newline * (3 if gaps else 1)
        return "".join(json.dumps(record, ensure_ascii=False) + end for record in records).encode(encoding)
    rows = [list(records[0]), *(list(record.values()) for record in records)]
    if gaps:
        rows = [[], rows[0], [], *rows[1:9], ["", "", ""], *rows[9:], []]
    if title:
        rows = [["Export of all text, March 2024"], ["Made by", "the test", ""], [], *rows]
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter or {"csv": ",", "tsv": "\t"}[kind], lineterminator=newline).writerows(rows)
    return buffer.getvalue().encode(encoding)


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def in_two_parts(compress):
    return lambda data: compress(data[:999]) + compress(data[999:])


FORMS = {
    "clean": {},
    "byte-order mark": {"encoding": "utf-8-sig"},
    "UTF-16": {"encoding": "utf-16"},
    "UTF-16, big end first and unmarked": {"encoding": "utf-16-be"},
    "CRLF": {"newline": "\r\n"},
    "semicolons": {"delimiter": ";"},
    "empty rows and texts": {"gaps": True},
    "a title": {"title": True},
    "another spelling of the column": {"column": " TEXT "},
    "all at once": {"encoding": "utf-16", "newline": "\r\n", "delimiter": ";", "gaps": True, "title": True},
}
COMPRESSIONS = {"": bytes, ".gz": in_two_parts(partial(gzip.compress, mtime=0)), ".zst": in_two_parts(zstd)}


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path
