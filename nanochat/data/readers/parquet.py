"""The text column of a parquet file."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from nanochat.data.readers import text_file
from nanochat.data.readers.columns import TextColumn
from nanochat.data.readers.text_file import open_bytes
from nanochat.errors import UserError

GROUP_DOCUMENTS = 128
_STRINGS = (pa.string(), pa.large_string(), pa.string_view(), pa.null())


@contextmanager
def open_parquet(path: Path, name: str) -> Iterator[pq.ParquetFile]:
    with ExitStack() as stack:
        file = stack.enter_context(open_bytes(path, name))
        if not file.seekable():  # compressed as a whole, and parquet is read from its end
            unpacked: IO[bytes] = stack.enter_context(tempfile.NamedTemporaryFile())
            shutil.copyfileobj(file, unpacked)
            unpacked.flush()
            path = Path(unpacked.name)
        try:
            with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True) as table:
                yield table
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(f"{name} cannot be read as parquet ({error}). Replace or remove it.") from error


def read_parquet(path: Path, name: str, column: TextColumn) -> Iterator[list[str | None]]:
    """In groups that never span a row group."""
    with open_parquet(path, name) as table:
        chosen, row = _text_field(table.schema_arrow, name, column), 1
        for row_group in range(table.num_row_groups):
            for batch in table.iter_batches(GROUP_DOCUMENTS, [row_group], [chosen], use_threads=False):
                texts = batch.column(chosen).to_pylist()
                for text in texts:
                    if text and len(text) > text_file.MAX_RECORD_CHARS:
                        raise text_file.too_long(f"{name}, row {row}")
                    row += 1
                yield texts


def _text_field(schema: pa.Schema, name: str, column: TextColumn) -> str:
    def holds_strings(field: pa.Field) -> bool:
        return (field.type.value_type if isinstance(field.type, pa.DictionaryType) else field.type) in _STRINGS

    try:
        index = column.find(schema.names)
    except ValueError as error:
        raise UserError(f"{name}: {error}.") from error
    if index is None:
        raise column.missing(name, [field.name for field in schema if holds_strings(field)] or schema.names)
    if not holds_strings(field := schema.field(index)):
        raise UserError(
            f"{name}: {field.name!r} holds {field.type}, and must be a column of strings. "
            "Convert it, or name another with --text-column."
        )
    return str(field.name)
