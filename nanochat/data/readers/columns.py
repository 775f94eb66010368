"""Records, and which of their columns or keys are wanted."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa

from nanochat.data.readers.text_file import Notes
from nanochat.errors import UserError

Records = Iterator[tuple[str, Any]]  # each with its place in the file, such as "line 3"

LABEL_CHARS = 16  # a table with no longer text holds labels
_MOST_SHOWN = 12
_KINDS = {dict: "an object", list: "a list", bool: "true or false", bytes: "bytes that are not UTF-8"}
_STRINGS = ("string", "large_string", "string_view", "binary", "large_binary", "binary_view", "null")
_NO, _ZERO = ("false", "no"), ("0", "0.0")
# The values that reject a record, by the name of their field. A `label` of 0 is a class, in a table of texts.
_REJECTING = {
    "label": (*_NO, "rejected"),
    **dict.fromkeys(["weight", "train", "training", "keep", "include", "accepted", "approved"], _NO + _ZERO),
    **dict.fromkeys(["rejected", "exclude", "skip"], ("true", "yes")),
}


class Unreadable(NamedTuple):
    """Stands for a record that is broken, in a file that can be read on."""

    cause: str  # and remedy


class NoSuchColumn(UserError):
    """A file of records that may be about something else."""


class _Repeated(str):
    """A name that comes again in one record. Its own hash keeps it from hiding the first."""

    __hash__ = object.__hash__


@dataclass(frozen=True)
class Columns(ABC):
    """What is looked for in a file. The readers need it to tell a header from a title, and a record from a wrapper."""

    given: str | None = None  # the user's flag

    takes_text_files: ClassVar[bool]
    named_sets: ClassVar[str]  # what else --data may be

    @abstractmethod
    def is_among(self, names: Sequence[str]) -> bool: ...

    @abstractmethod
    def missing(self, where: str, candidates: Sequence[str]) -> NoSuchColumn: ...

    @abstractmethod
    def is_in(self, records: Records, name: str) -> bool:
        """Whether the file belongs to the data, or only lies beside it."""

    def is_part_of_a_record(self, value: Any) -> bool:
        """If so, a list of such values is one record."""
        return False

    def to_read(self, schema: pa.Schema, name: str) -> list[str] | None:
        """None for all."""
        return None


class TextColumn(Columns):
    takes_text_files, named_sets = True, "climbmix, fineweb-edu or builtin"

    @property
    def name(self) -> str:
        return self.given or "text"

    def find(self, names: Sequence[str]) -> int | None:
        """Its index. Raises ValueError if several names fit."""
        fitting = _fitting(tuple(names), self.name)
        if len(fitting) > 1 and self.given:
            fitting = [index for index in fitting if names[index] == self.given] or fitting
        if len(fitting) > 1:
            raise ValueError(
                f"{listed([names[index] for index in fitting])} could each be the text. "
                "Rename all but one, or give its exact name as --text-column"
            )
        return fitting[0] if fitting else None

    def is_among(self, names: Sequence[str]) -> bool:
        return any(plain(name) == plain(self.name) for name in names)

    def missing(self, where: str, candidates: Sequence[str]) -> NoSuchColumn:
        remedy = f"Give --text-column, with one of {listed(candidates)}" if candidates else "Add one, with strings"
        if {"messages", "conversations"} & set(candidates):
            remedy += "; conversations are for `nanochat sft`"
        return NoSuchColumn(f"{where}: there is no column named {self.name!r}. {remedy}.")

    def is_in(self, records: Records, name: str) -> bool:
        return any(len(text) > LABEL_CHARS for text in self.texts(records, name))

    def to_read(self, schema: pa.Schema, name: str) -> list[str]:
        strings = [
            field.name
            for field in schema
            if str(field.type.value_type if pa.types.is_dictionary(field.type) else field.type) in _STRINGS
        ]
        try:
            index = self.find(schema.names)
        except ValueError as error:
            raise UserError(f"{name}: {error}.") from error
        if index is None:
            raise self.missing(name, strings or schema.names)
        if (field := schema.field(index)).name not in strings:
            raise UserError(
                f"{name}: {field.name!r} holds {field.type}, and must be a column of strings. "
                "Convert it, or name another with --text-column."
            )
        return list(dict.fromkeys([field.name, *filter(_rejecting_values, schema.names)]))

    def texts(self, records: Records, name: str) -> Iterator[str]:
        lacking, found = None, False
        for place, record in records:
            if isinstance(record, Unreadable):
                raise UserError(f"{name}, {place}: {record.cause}.")
            try:
                text = self._text_in(record)
            except (ValueError, TypeError) as error:
                kind = NoSuchColumn if isinstance(error, TypeError) and not found else UserError
                raise kind(f"{name}, {place}: {error}. Mend or remove that record.") from error
            # Some writers leave out a null. But where there is prose, it may be the text under another name.
            if text is None and record and (not lacking or has_prose(record)):
                strings = [key for key, value in record.items() if isinstance(value, str | None)]
                lacking = self.missing(f"{name}, {place}", strings or list(record))
                if has_prose(record):
                    raise UserError(*lacking.args) if found else lacking
            found = found or text is not None
            yield text or ""
        if lacking and not found:
            raise lacking

    def accepted(self, records: Records, name: str, notes: Notes) -> Records:
        for place, record in records:
            marks = rejections(record) if isinstance(record, dict) else []
            if marks := [mark for mark in marks if not self.is_among([mark])]:
                notes.add(left_out_by(marks[0]), f"{name}, {place}")
            else:
                yield place, record

    def _text_in(self, record: Any) -> str | None:
        """None if the record has no place for it."""
        if record is None:
            return None
        if isinstance(record, dict):
            if (index := self.find(names := tuple(record))) is None:
                return None
            record = record[names[index]]
        if is_null(record):
            return ""
        if not isinstance(record, str):
            raise TypeError(f"the text is {kind_of(record)}, not a string")
        if not record.isascii():
            try:
                record.encode()
            except UnicodeEncodeError as error:
                raise ValueError(f"the text holds half a character, {record[error.start]!a}") from error
        return record


@lru_cache(1024)
def _rejecting_values(name: str) -> tuple[str, ...]:
    return _REJECTING.get(plain(name), ())


def rejections(fields: dict[str, Any]) -> list[str]:
    """The names of those that say that their record is not to be trained on."""
    marks = filter(_rejecting_values, fields)
    return [name for name in marks if str(fields[name]).strip().lower() in _rejecting_values(name)]


def left_out_by(name: str) -> str:
    return f"Left out, since the field {name!r} rejects it"


def as_record(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        record = {}
        for name, value in pairs:
            record[_Repeated(name) if name in record else name] = value
    return record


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


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value != value)  # pandas writes NaN


def kind_of(value: Any) -> str:
    return _KINDS.get(type(value), "a number" if isinstance(value, int | float) else f"a {type(value).__name__}")


def has_prose(value: Any, depth: int = 8) -> bool:
    if isinstance(value, str):
        return " " in value or len(value) > 40 or not value.isascii()
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return depth > 0 and any(has_prose(member, depth - 1) for member in members)


@lru_cache(256)
def _fitting(names: tuple[str, ...], wanted: str) -> list[int]:
    return [index for index, name in enumerate(names) if plain(name) == plain(wanted)]


def plain(name: str) -> str:
    """Names that differ only in case and spacing are the same."""
    return re.sub(r"[\s_\ufeff\u200b-]", "", name).casefold()


def listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:_MOST_SHOWN]) + (", ..." if len(names) > _MOST_SHOWN else "")
