"""JSON and JSONL, parsed a value at a time by Python's `json`. Either may come under the other's name."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from nanochat.data.readers import text_file
from nanochat.data.readers.columns import Columns, Records, Unreadable, as_record
from nanochat.data.readers.text_file import TextFile

_DECODER = json.JSONDecoder(object_pairs_hook=as_record)
_SPACE = re.compile(r"[ \t\r\n\ufeff]*")  # files that were joined have a byte-order mark at each seam
_LONGEST_LITERAL = len("-Infinity")


def read_json(file: TextFile, column: Columns) -> Records:
    values, line = _Values(file), 0
    for number, record in enumerate(_records(values, column), 1):
        yield f"line {values.line}" + (f", record {number}" if values.line == line else ""), record
        line = values.line


def _records(values: "_Values", column: Columns) -> Iterator[Any]:
    if values.skip("["):
        items = values.items()
        if (head := list(islice(items, 1))) and column.is_turn(head[0]):
            yield [*head, *items]
        else:
            yield from chain(head, items)
            if values.peek():
                raise values.file.error(values.line, f"{_not_json('more follows the list that ends here').cause}.")
    elif values.peek():
        first = values.take()
        yield from _unwrapped(first, column) if isinstance(first, dict) and not values.peek() else [first]
    while values.peek():
        yield values.take()


def _unwrapped(whole: dict[str, Any], column: Columns) -> list[Any]:
    """A file that is one object may be one record, a table by columns, records by id, or a wrapper of their list."""
    members = list(whole.values())
    lists = {key: value for key, value in whole.items() if isinstance(value, list)}
    of_objects = [key for key, value in lists.items() if value and isinstance(value[0], dict)]
    named = list(filter(column.wants, whole))
    if named and any(column.is_turn(lists[key][0]) for key in of_objects):
        return [whole]
    if members and all(isinstance(member, dict) for member in members):
        return [{key: cells.get(row) for key, cells in whole.items()} for row in whole[named[0]]] if named else members
    if named and len(lists) == len(whole) and not of_objects and len({len(member) for member in members}) == 1:
        return [dict(zip(whole, row, strict=True)) for row in zip(*members, strict=True)]
    if len(inner := named or of_objects) != 1 or inner[0] not in lists:
        return [whole]
    beside = {key: value for key, value in whole.items() if key != inner[0]}  # these hold for every record
    return [beside | item if isinstance(item, dict) else beside | {inner[0]: item} for item in whole[inner[0]]]


def _not_json(cause: str) -> Unreadable:
    return Unreadable(f"this is not JSON ({cause}). Mend or remove that record")


class _Values:
    """Holds little more of the file than the value last taken."""

    def __init__(self, file: TextFile) -> None:
        self.file, self._chunks = file, file.chunks()
        self._text, self._start, self._at = "", 0, 0
        self.line = 1  # where the value last taken begins

    def peek(self) -> str:
        """The next character that is not white space; empty at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def items(self) -> Iterator[Any]:
        """Of the list that has begun. After a fault in it, there is no telling where the next record starts."""
        while not self.skip("]"):
            item = self.take()
            if not isinstance(item, Unreadable):
                yield item
                if self.skip(",") or self.peek() == "]":
                    continue
                item = _not_json("a comma or ] should follow this record")
            raise self.file.error(self.line, f"{item.cause}.")

    def take(self) -> Any:
        """The next value. If that is broken, the rest of its line is passed over."""
        self.peek()
        self.line += self._text.count("\n", self._start, self._at)
        self._start = self._at
        while True:
            try:
                value, self._at = _DECODER.raw_decode(self._text, self._start)
                return value
            except json.JSONDecodeError as error:
                cut_off = error.pos >= len(self._text) - _LONGEST_LITERAL or error.msg.startswith("Unterminated")
                line = self.line + self._text.count("\n", self._start, error.pos)
                if not (cut_off and self._read_more()):
                    cause = error.msg.removesuffix(" at").removesuffix(" starting")
                    return self._passed_over(cause + (f" in line {line}" if line != self.line else ""))
            except (ValueError, RecursionError):
                return self._passed_over("it is nested too deeply, or a number is too long")

    def _passed_over(self, cause: str) -> Unreadable:
        while (end := self._text.find("\n", self._start)) < 0 and self._read_more():
            pass
        self._at = len(self._text) if end < 0 else end
        return _not_json(cause)

    def _read_more(self) -> bool:
        held, limit = len(self._text) - self._start, text_file.MAX_RECORD_CHARS
        if held > limit:
            raise text_file.too_long(f"{self.file.name}, line {self.line}")
        wanted = min(3 * held, limit - held)  # so that a long value takes few tries
        more = "".join(islice(self._chunks, wanted // text_file.CHUNK_CHARS + 1))
        self._text, self._at, self._start = self._text[self._start :] + more, self._at - self._start, 0
        if held:
            text_file.check_values(self._text, f"{self.file.name}, line {self.line}")
        return bool(more)
