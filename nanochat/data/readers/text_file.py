"""A file's characters, whatever its compression, encoding and line ends."""

import codecs
import io
import json
import logging
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from nanochat.errors import UserError

MAX_RECORD_CHARS = 2**27
MAX_RECORD_VALUES = 2**23  # each takes some 60 bytes once it is parsed
CHUNK_CHARS = 2**18

_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd"}  # the last is pzstd's
_QUOTED = re.compile(r'"(?:[^"\\]++|\\.)*+"?')

log = logging.getLogger(__name__)


class Notes:
    """What the reading passed over, once for each kind."""

    def __init__(self) -> None:
        self._first: dict[str, str] = {}
        self._counts = Counter[str]()

    def add(self, what: str, where: str) -> None:
        self._first.setdefault(what, where)
        self._counts[what] += 1

    def messages(self) -> list[str]:
        return [
            f"{what}: {self._first[what]}" + (f", and {count - 1:,} more." if count > 1 else ".")
            for what, count in self._counts.items()
        ]

    def warn(self) -> None:
        for message in self.messages():
            log.warning("%s", message)


def too_long(where: str) -> UserError:
    return UserError(
        f"{where}: a line or record is over the limit of {MAX_RECORD_CHARS:,} characters. "
        "Save the file as JSONL, with a shorter record on each line. Pretraining also takes .txt files of any size."
    )


def check_values(text: str, where: str, marks: str = ",[{") -> None:
    """Refuse JSON, or a table's line, that is small as text and would be huge once parsed."""
    if len(text) > MAX_RECORD_VALUES and sum(map(text.count, marks)) > MAX_RECORD_VALUES:
        unquoted, strings = _QUOTED.subn("", text, MAX_RECORD_VALUES)
        if max(strings + 1, sum(map(unquoted.count, marks))) > MAX_RECORD_VALUES:
            raise UserError(
                f"{where}: a record is over the limit of {MAX_RECORD_VALUES:,} values. Split it, or remove it."
            )


@contextmanager
def open_bytes(source: Path | bytes, name: str) -> Iterator["io.BufferedReader[Any]"]:
    """Decompressed if its first bytes call for that: browsers unpack a download and keep its name."""
    try:
        with io.BufferedReader(io.BytesIO(source) if isinstance(source, bytes) else io.FileIO(source)) as file:
            codec = next((codec for magic, codec in _CODECS.items() if file.peek(4).startswith(magic)), None)
            yield io.BufferedReader(pa.CompressedInputStream(file, codec)) if codec else file
    except (OSError, pa.ArrowException) as error:
        if "too much memory" in str(error):  # Arrow cannot raise zstd's limit on the window
            command = f"zstd -d --long=31 {shlex.quote(name)}"
            raise UserError(f"{name} was packed with a long window. Unpack it first: {command}") from error
        raise UserError(f"{name} cannot be read ({error}). Replace or remove it.") from error


def read_text(source: Path | bytes, name: str) -> str:
    """For a small file that has no --encoding."""
    return "".join(TextFile(source, name, remedy="save the file as UTF-8").chunks())


@dataclass(frozen=True)
class TextFile:
    """The one place where bytes become text. Each reading starts from the top."""

    source: Path | bytes
    name: str
    encoding: str | None = None  # without it, UTF-8, UTF-16 or UTF-32
    remedy: str = "save the file as UTF-8, or give --encoding (Windows in Western languages writes cp1252)"

    def error(self, line: int, message: str) -> UserError:
        return UserError(f"{self.name}, line {line}: {message}")

    def chunks(self) -> Iterator[str]:
        return self._pieces(lambda file: file.read(CHUNK_CHARS))

    def lines(self) -> Iterator[str]:
        for number, line in enumerate(self._pieces(lambda file: file.readline(MAX_RECORD_CHARS + 1)), 1):
            if len(line) > MAX_RECORD_CHARS:
                raise too_long(f"{self.name}, line {number}")
            if len(line) > MAX_RECORD_VALUES:
                check_values(line, f"{self.name}, line {number}", ",;\t|")
            yield line

    def is_unicode(self) -> bool:
        """Plain ASCII does not count, since some other encodings look like it."""
        with open_bytes(self.source, self.name) as raw:
            if json.detect_encoding(raw.peek(4)) != "utf-8":
                return True
            chunks = codecs.iterdecode(iter(lambda: raw.read(CHUNK_CHARS), b""), "utf-8")
            try:
                return sum(not chunk.isascii() for chunk in chunks) > 0
            except UnicodeDecodeError:
                return False

    def _pieces(self, read: Callable[[io.TextIOWrapper], str]) -> Iterator[str]:
        line = 1
        with open_bytes(self.source, self.name) as raw:
            file = io.TextIOWrapper(raw, self.encoding or json.detect_encoding(raw.peek(4)), "surrogateescape")
            try:
                while text := read(file):
                    text.isascii() or text.encode()  # raises at a byte that was escaped, so that its line is known
                    if (position := text.find("\0")) >= 0:
                        line += text.count("\n", 0, position)
                        raise self.error(line, f"there is a NUL byte. Remove it, or {self.remedy}.")
                    line += text.count("\n")
                    yield text
            except UnicodeError as error:
                line += text.count("\n", 0, error.start) if isinstance(error, UnicodeEncodeError) else 0
                raise self.error(line, f"it is not valid {file.encoding}. Mend that line, or {self.remedy}.") from error
