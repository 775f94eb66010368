"""Parquet and Arrow files."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from nanochat.data.readers import text_file
from nanochat.data.readers.columns import Columns
from nanochat.data.readers.text_file import open_bytes
from nanochat.errors import UserError

GROUP_DOCUMENTS = 128


def read_table(path: Path, name: str, column: Columns, arrow: bool = False) -> Iterator[list[tuple[str, Any]]]:
    """Records with their places, in groups that never span a row group."""
    number = 1
    for batch in (_arrow_batches if arrow else _parquet_batches)(path, name, column):
        try:
            rows = batch.to_pylist()
        except (ValueError, OverflowError, pa.ArrowException) as error:
            raise UserError(f"{name}, row {number} or soon after, cannot be read ({error}). Replace it.") from error
        if any("binary" in str(kind) for kind in batch.schema.types):
            rows = decoded(rows)
        group = [(f"row {at}", row) for at, row in enumerate(rows, number)]
        for place, row in group if batch.nbytes > text_file.MAX_RECORD_CHARS else []:
            if any(isinstance(value, str) and len(value) > text_file.MAX_RECORD_CHARS for value in row.values()):
                raise text_file.too_long(f"{name}, {place}")
        number += len(group)
        yield group


def decoded(value: Any) -> Any:
    """With text in place of all bytes that are UTF-8. Some writers do not mark their strings as such."""
    if isinstance(value, dict):
        return {key: decoded(member) for key, member in value.items()}
    if isinstance(value, list):
        return [decoded(member) for member in value]
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        return value


def count_rows(path: Path, name: str) -> int:
    with _opened(path, name, "parquet") as file, pq.ParquetFile(file) as table:
        return int(table.metadata.num_rows)


def _parquet_batches(path: Path, name: str, column: Columns) -> Iterator[pa.RecordBatch]:
    options = {"buffer_size": 2**20, "pre_buffer": False, "page_checksum_verification": True}
    with _opened(path, name, "parquet") as file, pq.ParquetFile(file, **options) as table:
        names = column.to_read(table.schema_arrow, name)
        for row_group in range(table.num_row_groups):
            yield from table.iter_batches(GROUP_DOCUMENTS, [row_group], names, use_threads=False)


def _arrow_batches(path: Path, name: str, column: Columns) -> Iterator[pa.RecordBatch]:
    with _opened(path, name, "Arrow") as file:
        if file.read_at(6, 0) == b"ARROW1":
            table = pa.ipc.open_file(file)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:  # a stream, as `datasets` writes
            file.seek(0)
            batches = table = pa.ipc.open_stream(file)
        names = column.to_read(table.schema, name)
        for batch in batches:
            (batch := batch.select(names) if names else batch).validate(full=True)  # nothing else checks its offsets
            yield from (batch.slice(start, GROUP_DOCUMENTS) for start in range(0, len(batch), GROUP_DOCUMENTS))


@contextmanager
def _opened(path: Path, name: str, kind: str) -> Iterator[pa.NativeFile]:
    with ExitStack() as stack:
        file = stack.enter_context(open_bytes(path, name))
        if not file.seekable():  # compressed as a whole, and a table is read from its end
            unpacked: IO[bytes] = stack.enter_context(tempfile.NamedTemporaryFile())
            shutil.copyfileobj(file, unpacked)
            unpacked.flush()
            path = Path(unpacked.name)
        try:
            yield stack.enter_context(pa.OSFile(str(path)))
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(f"{name} cannot be read as {kind} ({error}). Replace or remove it.") from error
