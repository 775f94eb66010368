"""Real text that every machine has: the documentation and source of Python's standard library."""

import random
import sys
import sysconfig
import zlib
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from nanochat.config import home
from nanochat.data.files import File, local_file
from nanochat.errors import UserError
from nanochat.store.storage import atomic_path, fingerprint

PIECE_CHARS = 600  # about a row of the `main` preset, so that cropping drops little
VALIDATION_ONE_IN = 16
# Optional in some builds of Python, or generated tables rather than text.
_LEFT_OUT = {"test", "tests", "idlelib", "tkinter", "turtledemo", "lib2to3", "encodings", "pydoc_data", "ensurepip"}


def builtin_shards() -> list[File]:
    """One to train on and one to validate on, written on first use."""
    library = Path(sysconfig.get_path("stdlib"))
    folder = home() / "downloads" / f"builtin-{fingerprint(sys.version, PIECE_CHARS, VALIDATION_ONE_IN)}"
    train, validation = folder / "shard_00000.parquet", folder / "shard_00001.parquet"
    if not (train.exists() and validation.exists()):
        pieces: dict[Path, list[str]] = {train: [], validation: []}
        for name, text in _texts(library):
            pieces[train if zlib.crc32(name.encode()) % VALIDATION_ONE_IN else validation] += _pieces(text)
        if not all(pieces.values()):
            raise UserError(f"This Python has no library source in {library}. Give --data some text of your own.")
        for path, documents in pieces.items():
            random.Random(0).shuffle(documents)
            with atomic_path(path) as temporary:
                pq.write_table(pa.table({"text": documents}), temporary, row_group_size=1024)
    return [local_file(train), local_file(validation)]


def _texts(library: Path) -> Iterator[tuple[str, str]]:
    from pydoc_data.topics import topics

    yield from sorted(topics.items())
    for module in sorted(sys.stdlib_module_names - _LEFT_OUT):
        for path in [*library.glob(f"{module}.py"), *sorted((library / module).rglob("*.py"))]:
            name = path.relative_to(library)
            if not _LEFT_OUT.intersection(name.parts):
                yield name.as_posix(), path.read_text(encoding="utf-8", errors="replace")


def _pieces(text: str) -> Iterator[str]:
    piece = ""
    for paragraph in text.split("\n\n"):
        piece += paragraph + "\n\n"
        if len(piece) >= PIECE_CHARS:
            yield piece
            piece = ""
    if piece.strip():
        yield piece
