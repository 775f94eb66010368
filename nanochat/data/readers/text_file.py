"""A file's characters, whatever its compression, encoding and line ends."""

import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from nanochat.errors import UserError

MAX_RECORD_CHARS = 2**27
CHUNK_CHARS = 2**18

_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd"}  # the last is pzstd's
_NOT_UTF8 = re.compile("[\udc80-\udcff]")  # such bytes, as `surrogateescape` passes them on
# Windows-1252 spells a character of UTF-8 now and then (`ß“`), but next to never one of these, or two in a row.
_SURELY_UTF8 = re.compile("[\x80-\u017f\u2000-\u2bff\U00010000-\U0010ffff]|[^\0-\x7f\udc80-\udcff]{2}")
_FOREIGN_FROM_BYTES, _FOREIGN_FROM_SHARE = 24, 0.4  # no Western language has so many accents


class Notes:
    """What the reading assumed or passed over, once for each kind."""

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


def too_long(where: str) -> UserError:
    return UserError(
        f"{where}: a line or record is over the limit of {MAX_RECORD_CHARS:,} characters. "
        "Split it, or save it as a .txt file, which has no limit."
    )


@contextmanager
def open_bytes(path: Path, name: str) -> Iterator[io.BufferedReader]:
    """Decompressed if its first bytes call for that: browsers unpack a download and keep its name."""
    try:
        with path.open("rb") as file:
            codec = next((codec for magic, codec in _CODECS.items() if file.peek(4).startswith(magic)), None)
            yield io.BufferedReader(pa.CompressedInputStream(file, codec)) if codec else file
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"{name} cannot be read ({error}). Replace or remove it.") from error


@contextmanager
def open_text(path: Path, name: str, notes: Notes) -> Iterator["TextFile"]:
    with open_bytes(path, name) as file:
        yield TextFile(file, name, notes)


class TextFile:
    """UTF-8, UTF-16 or UTF-32; or else Windows-1252, with a note, if nothing in the file speaks against it."""

    def __init__(self, file: io.BufferedReader, name: str, notes: Notes) -> None:
        self.name, self.notes = name, notes
        self.line = 1  # of the next character
        self._encoding = json.detect_encoding(file.peek(4)[:4])
        self._in_doubt = self._encoding.startswith("utf-8")
        self._file = io.TextIOWrapper(file, self._encoding, "surrogateescape" if self._in_doubt else "strict")
        self._is_utf8, self._first_other_line = self._encoding == "utf-8-sig", 0
        self._other_bytes = self._chars_around_them = 0

    def error(self, line: int, message: str) -> UserError:
        return UserError(f"{self.name}, line {line}: {message}")

    def too_long(self, line: int) -> UserError:
        return too_long(f"{self.name}, line {line}")

    def read(self, size: int) -> str:
        return self._read(size, one_line=False)

    def chunks(self) -> Iterator[str]:
        return iter(lambda: self.read(CHUNK_CHARS), "")

    def lines(self) -> Iterator[str]:
        while line := self._read(MAX_RECORD_CHARS + 1, one_line=True):
            if len(line) > MAX_RECORD_CHARS:
                raise self.too_long(self.line - line.endswith("\n"))
            yield line

    def _read(self, size: int, one_line: bool) -> str:
        try:
            text = self._file.readline(size) if one_line else self._file.read(size)
        except UnicodeError as error:
            raise self.error(
                self.line, f"here or further on, it is not valid {self._encoding}. Save it as UTF-8."
            ) from error
        except (OSError, pa.ArrowException) as error:
            raise self.error(
                self.line, f"here or further on, it cannot be read ({error}). Replace or remove it."
            ) from error
        if (position := text.find("\0")) >= 0:
            raise self.error(
                self._line_at(text, position),
                "there is a NUL byte, so this is binary, or UTF-16 with no byte-order mark. Save it as UTF-8 text.",
            )
        if self._in_doubt and not text.isascii():
            text = self._in_one_encoding(text)
        self.line += text.count("\n")
        return text

    def _in_one_encoding(self, text: str) -> str:
        if not self._first_other_line:
            try:
                text.encode()
            except UnicodeEncodeError as error:
                self._first_other_line = self._line_at(text, error.start)
                word = text[max(error.start - 12, 0) : error.start + 12].encode(errors="surrogateescape")
                shown = f"{self.name}, line {self._first_other_line} ({word.decode('cp1252', 'replace')!r})"
            else:
                self._is_utf8 = True
                return text
            self.notes.add("Not UTF-8, so read as Windows-1252", shown)
        self._other_bytes += len(_NOT_UTF8.findall(text))
        self._chars_around_them += len(text)
        foreign = self._other_bytes > max(_FOREIGN_FROM_BYTES, _FOREIGN_FROM_SHARE * self._chars_around_them)
        if not foreign and (self._is_utf8 or _SURELY_UTF8.search(text)):
            raise self.error(
                self._first_other_line,
                "a byte is not valid UTF-8, though other parts of the file are. Mend it, or save the file as UTF-8.",
            )
        decoded = text.encode(errors="surrogateescape").decode("cp1252", "replace")
        if foreign or "\ufffd" in decoded:
            raise self.error(
                self._line_at(decoded, max(decoded.find("\ufffd"), 0)),
                "the encoding is none of UTF-8, UTF-16 and Windows-1252. Convert it: iconv -f ENCODING -t UTF-8.",
            )
        return decoded

    def _line_at(self, text: str, position: int) -> int:
        return self.line + text.count("\n", 0, position)
