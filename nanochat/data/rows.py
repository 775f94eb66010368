"""Packed rows on disk. The first n rows never depend on how many follow, so a longer set serves a shorter run."""

import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nanochat.data.cache import Progress, read_manifest, write_manifest
from nanochat.data.packing import Row, Seen
from nanochat.store.storage import atomic_path, file_sha256

FORMAT = 1
TOKENS, COUNTS = "tokens.bin", "counts.bin"
NOT_A_TARGET = 2**31  # added to a token that is read, but not predicted
_VERIFIED = ".verified"  # hidden, so that it is never shared
_STRETCHES = 256
_COUNT_TYPE = np.dtype([("documents", "<u4"), ("repeated", "<u4"), ("tokens", "<u8")])


@dataclass(frozen=True)
class Rows:
    tokens: np.ndarray  # (rows, context + 1), memory-mapped
    sha256: str
    documents: int
    repeated_documents: int
    source_tokens: int  # of those documents, cropped parts included
    corpus_documents: int
    path: Path

    def sample(self, most_tokens: int) -> np.ndarray:
        """Evenly spaced stretches, read rather than mapped: each touch of a map brings in many pages."""
        size, dtype = self.tokens.size, self.tokens.dtype
        if size <= most_tokens:
            return np.fromfile(self.path, dtype, size)
        starts = (index * size // _STRETCHES * dtype.itemsize for index in range(_STRETCHES))
        return np.concatenate([np.fromfile(self.path, dtype, most_tokens // _STRETCHES, offset=at) for at in starts])


def write_rows(
    folder: Path, rows: Iterator[Row], count: int, vocab_size: int, corpus_documents: int, what: str, progress: Progress
) -> None:
    """`count` rows, or fewer if they run out."""
    dtype = "<u2" if vocab_size <= 2**16 else "<u4"
    digest, seen, row_length, done = hashlib.sha256(), Seen(), 0, 0
    with (
        atomic_path(folder / TOKENS, durable=False) as tokens_path,
        atomic_path(folder / COUNTS) as counts_path,
        tokens_path.open("wb") as tokens_file,
        counts_path.open("wb") as counts_file,
    ):
        for done, (tokens, documents) in enumerate(itertools.islice(rows, count), 1):
            data, row_length = tokens.astype(dtype).tobytes(), len(tokens)
            digest.update(data)
            tokens_file.write(data)
            begun = [document.epoch > 0 for document in documents if seen.is_new(document)]
            counts = (len(begun), sum(begun), sum(document.length for document in documents))
            counts_file.write(np.array(counts, dtype=_COUNT_TYPE).tobytes())
            if done % 256 == 0 and done < count:
                progress(what, done, count)
    progress(what, count, count)
    hashes = {TOKENS: digest.hexdigest(), COUNTS: file_sha256(folder / COUNTS)}
    write_manifest(
        folder, FORMAT, rows=done, row_length=row_length, dtype=dtype, corpus_documents=corpus_documents, sha256=hashes
    )


def open_rows(folder: Path, count: int | None, attempt: str = "") -> Rows:
    """The first `count` rows, or all. Damage raises OSError, ValueError or KeyError.

    Of the processes that name the same `attempt`, only the first reads the whole file.
    """
    manifest = read_manifest(folder, FORMAT)
    shape = (manifest["rows"], manifest["row_length"])
    tokens = np.memmap(folder / TOKENS, manifest["dtype"], mode="r", shape=shape)[:count]

    note, reader = folder / _VERIFIED, f"{attempt} {len(tokens)}"
    noted, _, sha256 = note.read_text().partition("\n") if attempt and note.exists() else ("", "", "")
    if noted != reader:
        sha256 = _verify(folder, manifest["sha256"], tokens.nbytes)
        if attempt:
            note.write_text(f"{reader}\n{sha256}")

    counts = np.fromfile(folder / COUNTS, _COUNT_TYPE, len(tokens))
    documents, repeated, source_tokens = (int(counts[name].sum()) for name in ("documents", "repeated", "tokens"))
    return Rows(tokens, sha256, documents, repeated, source_tokens, manifest["corpus_documents"], folder / TOKENS)


def _verify(folder: Path, expected: dict[str, str], used_bytes: int) -> str:
    """Returns the hash of the part that is used."""
    digest = hashlib.sha256()
    with (folder / TOKENS).open("rb") as file:  # read rather than mapped, so that memory stays level
        while chunk := file.read(min(2**22, used_bytes - file.tell())):
            digest.update(chunk)
        sha256 = digest.hexdigest()
        while chunk := file.read(2**22):
            digest.update(chunk)
    if {TOKENS: digest.hexdigest(), COUNTS: file_sha256(folder / COUNTS)} != expected:
        raise ValueError("a checksum is wrong")
    return sha256
