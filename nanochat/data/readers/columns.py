"""Records, and which of their columns or keys are wanted."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa

from nanochat.errors import UserError

Records = Iterator[tuple[str, Any]]  # each with its place in the file, such as "line 3"

NOT_DATA = "If this file is not part of the data, move it, or choose the files with a quoted glob."
SPLIT = "split"  # the column that gives a row's side
_NO, _YES = ("false", "no", "f", "n", "0", "0.0"), ("true", "yes", "t", "y", "1", "1.0", "x")
# The values that reject a record, by the name of their field. A `label` of 0 is a class, in a table of texts.
REJECTING = {
    "label": ("false", "no", "rejected"),
    **dict.fromkeys(["weight", "train", "training", "keep", "include", "accepted", "approved"], _NO),
    **dict.fromkeys(["rejected", "exclude", "skip"], _YES),
}
_MOST_SHOWN = 12
_KINDS = {dict: "an object", list: "a list", bool: "true or false", bytes: "bytes that are not UTF-8"}
_STRINGS = ("string", "large_string", "string_view", "binary", "large_binary", "binary_view", "null")


class Unreadable(NamedTuple):
    """Stands for a record that is broken, in a file that can be read on."""

    cause: str  # and remedy


@dataclass(frozen=True)
class Columns(ABC):
    """What is looked for in a file. The readers need it to tell a header from a title, and a record from a wrapper."""

    given: str | None = None  # the user's flag

    takes_text_files: ClassVar[bool]
    named_sets: ClassVar[str]  # what else --data may be

    @abstractmethod
    def wants(self, name: str) -> bool: ...

    @abstractmethod
    def missing(self, where: str, candidates: Sequence[str]) -> UserError: ...

    def is_turn(self, value: Any) -> bool:
        """If so, a list of such values is one record."""
        return False

    def to_read(self, schema: pa.Schema, name: str) -> list[str] | None:
        """None for all."""
        return None


class TextColumn(Columns):
    takes_text_files, named_sets = True, "climbmix, fineweb-edu or builtin"

    def wants(self, name: str) -> bool:
        return plain(name) == plain(self.given or "text")

    def missing(self, where: str, candidates: Sequence[str]) -> UserError:
        remedy = f"Give --text-column, with one of {listed(candidates)}" if candidates else "Add one, with strings"
        if {"messages", "conversations"} & set(candidates):
            remedy += "; conversations are for `nanochat sft`"
        return UserError(f"{where}: there is no column named {self.given or 'text'!r}. {remedy}. {NOT_DATA}")

    def to_read(self, schema: pa.Schema, name: str) -> list[str]:
        strings = [
            field.name
            for field in schema
            if str(field.type.value_type if pa.types.is_dictionary(field.type) else field.type) in _STRINGS
        ]
        if (column := self._find(schema.names, name)) is None:
            raise self.missing(name, strings or schema.names)
        if column not in strings:
            raise UserError(
                f"{name}: {column!r} holds {schema.field(column).type}, and must be a column of strings. "
                "Convert it, or name another with --text-column."
            )
        return list(dict.fromkeys([column, *(each for each in schema.names if plain(each) in (SPLIT, *REJECTING))]))

    def texts(self, records: Records, name: str) -> Iterator[tuple[Any, str]]:
        """Each record with its text, which is empty for a null."""
        lacking, found = None, False
        for place, record in records:
            where, text = f"{name}, {place}", record
            if isinstance(record, dict):
                column = self._find(record, where)
                text, found = record.get(column), found or column is not None
                if record and column is None:
                    strings = [key for key, value in record.items() if isinstance(value, str | None)]
                    lacking = self.missing(where, strings or list(record))
                    # Some writers leave out a null. But where there is prose, it may be the text under another name.
                    if _has_prose(record):
                        raise lacking
            found = found or isinstance(record, str)
            yield record, _checked(text, where)
        if lacking and not found:
            raise lacking

    def _find(self, names: Iterable[str], where: str) -> str | None:
        fitting = list(filter(self.wants, names))
        if len(fitting) > 1 and len(exact := [name for name in fitting if name.strip() == self.given]) == 1:
            return exact[0]
        if len(fitting) > 1:
            raise UserError(
                f"{where}: {listed(fitting)} could each be the text. "
                "Rename all but one, or give its exact name as --text-column."
            )
        return fitting[0] if fitting else None


def _checked(text: Any, where: str) -> str:
    if isinstance(text, str):
        try:
            text.isascii() or text.encode()
            return text
        except UnicodeEncodeError as error:
            cause = f"holds half a character, {text[error.start]!a}"
    elif isinstance(text, Unreadable):
        raise UserError(f"{where}: {text.cause}.")
    elif is_null(text):
        return ""
    else:
        kind = "a number" if type(text) in (int, float) else _KINDS.get(type(text), f"a {type(text).__name__}")
        cause = f"is {kind}, not a string"
    raise UserError(f"{where}: the text {cause}. Mend or remove that record.")


def _has_prose(value: Any, depth: int = 8) -> bool:
    if isinstance(value, str):
        return " " in value or len(value) > 40 or not value.isascii()
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return depth > 0 and any(_has_prose(member, depth - 1) for member in members)


def as_record(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A name that comes again gains a space, so that it does not hide the first."""
    if len(record := dict(pairs)) < len(pairs):
        record = {}
        for name, value in pairs:
            record[f"{name} " if name in record else name] = value
    return record


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value != value)  # pandas writes NaN


@lru_cache(1024)
def plain(name: str) -> str:
    """Names that differ only in case and spacing are the same."""
    return re.sub(r"[\s_\ufeff\u200b-]", "", name).casefold()


def listed(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name.strip()[:40]) for name in names[:_MOST_SHOWN])
    return shown + (", ..." if len(names) > _MOST_SHOWN else "")
