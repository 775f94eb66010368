"""Which fields of a record make which part of a conversation: the usual names, and `--columns`."""

import ast
import json
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nanochat.config import comma_list
from nanochat.data.readers.columns import NOT_DATA, Columns, is_null, listed, plain
from nanochat.data.readers.text_file import check_values
from nanochat.errors import UserError

# The parts of a record and of a turn, each with the names that it goes by. The first that a record has is taken.
OF_A_RECORD = {
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "prompt": ("instruction", "prompt", "question"),
    "input": ("input",),
    "context": ("context",),
    "response": ("output", "response", "completion", "answer"),
}
_OF_A_TURN = {
    "role": ("role", "from"),
    "content": ("value", "content"),
    "weight": ("weight", "loss", "train", "training"),
}
_PARTS = OF_A_RECORD | _OF_A_TURN | {"ignore": ()}

_LONGEST_PYTHON_CELL = 2**20  # its syntax tree takes a hundred times as much
_NESTED = re.compile(r"\s*\[\s*[\[{]")
_ITEM_END = re.compile(r"""('(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?|\})(\s+(?=['"{]))?""")


@dataclass(frozen=True)
class ChatColumns(Columns):
    """`given` is --columns."""

    literal: bool = False  # as in `Reading`

    takes_text_files, named_sets = False, "or mixture"

    @cached_property
    def mapped(self) -> dict[str, str]:
        mapped = {}
        for pair in comma_list(self.given):
            left, _, column = pair.partition("=")
            parts = [part for part, names in _PARTS.items() if plain(left) in map(plain, (part, *names))]
            if not (parts and plain(column)) or parts[0] in mapped:
                raise UserError(
                    f"--columns has {pair!r}. Give PART=COLUMN once for any of {', '.join(_PARTS)}, "
                    "as in prompt=query,response=reply."
                )
            mapped[parts[0]] = column.strip()
        return mapped

    @cached_property
    def members(self) -> dict[str, list[str]]:
        """For each part that the user has named, its columns. A+B is two, and C++ is one."""
        split = {part: [each.strip() for each in given.split("+")] for part, given in self.mapped.items()}
        return {
            part: each if all(map(plain, each)) and not self.literal else [self.mapped[part]]
            for part, each in split.items()
        }

    @cached_property
    def required(self) -> dict[str, str]:
        """The columns that some record must have, by their plain names."""
        return {plain(name): name for part in OF_A_RECORD for name in self.members.get(part, ())}

    @cached_property
    def ignored(self) -> set[str]:
        return set(map(plain, self.members.get("ignore", ())))

    @cached_property
    def names(self) -> dict[str, list[str]]:
        """For each part. The user's word overrules the usual meaning of a name."""
        names = dict[str, list[str]]()
        for parts in (OF_A_RECORD, _OF_A_TURN):
            given = {part: [plain(column)] for part, column in self.mapped.items() if part in parts}
            usual = {part: [plain(name) for name in parts[part]] for part in parts}
            names |= {part: [name for name in usual[part] if [name] not in given.values()] for part in parts} | given
        return names

    @cached_property
    def _essential(self) -> set[str]:
        parts = "messages", "prompt", "response"
        return {plain(name) for part in parts for name in (*self.names[part], *self.members.get(part, ()))}

    def wants(self, name: str) -> bool:
        return plain(name) in self._essential

    def missing(self, where: str, candidates: Sequence[str]) -> UserError:
        return UserError(f"{where}: {no_conversation(candidates)}. {NOT_DATA}")

    def is_turn(self, value: Any) -> bool:
        keys = set(map(plain, value)) if isinstance(value, dict) else set()
        has_both = all(keys.intersection(self.names[part]) for part in ("role", "content"))
        return has_both and not any(map(self.wants, keys))

    def gathered(self, record: dict[str, Any]) -> dict[str, Any]:
        """Without the columns to ignore, and with those that make one part together as one."""
        record = {name: value for name, value in record.items() if plain(name) not in self.ignored}
        for part, members in self.members.items():
            if part in OF_A_RECORD and len(members) > 1:
                keys = {member: key for member in members for key in record if plain(key) == plain(member)}
                if cells := {member: record.pop(key, None) for member, key in keys.items()}:
                    record[self.mapped[part]] = as_lines(cells)
        return record

    def flag_with(self, part: str, names: list[str]) -> str:
        """--columns, with these added to the part."""
        given = self.mapped | {part: "+".join([*self.members.get(part, ()), *(name.strip()[:60] for name in names)])}
        return f"--columns {shlex.quote(','.join(map('='.join, given.items())))}"


class Fields:
    """Those of a record or a turn. It keeps track of which are left."""

    def __init__(self, record: dict[str, Any], columns: ChatColumns) -> None:
        self.record, self._names, self.sought = record, columns.names, set[str]()
        self.left = {key: value for key, value in record.items() if not is_null(value)}
        self._keys = {plain(key): key for key in self.left}

    def take(self, part: str, convert: Callable[[Any], Any] = lambda value: value) -> Any:
        """The first value that `convert` accepts. One that is empty gives way, since tables have no other null."""
        empty = None
        self.sought.add(part)
        for name in self._names[part]:
            if name in self._keys and (value := convert(self.left[self._keys[name]])) is not None:
                del self.left[self._keys.pop(name)]
                if value != "":
                    return value
                empty = value
        return empty

    def found(self, part: str) -> str | None:
        """The name under which it has a value."""
        return next(
            (name for name in self._names[part] if name in self._keys and self.left[self._keys[name]] != ""), None
        )

    def has(self, part: str) -> bool:
        """Even as a null."""
        return any(plain(key) in self._names[part] for key in self.record)


def no_conversation(names: Sequence[str]) -> str:
    return (
        f"there are no messages, nor a prompt with a response as text, among {listed(names) or 'its fields'}. "
        "If they go by other names, give --columns, as in prompt=query,response=reply"
    )


# What a field's value stands for, whichever format it was saved in. Each function gives None for another kind.


def as_text(value: Any) -> str | None:
    """A number is what it would be in a CSV file."""
    return str(value) if type(value) in (str, int, float) else None


def as_lines(value: Any) -> str:
    """A list with an item on each line, and an object with a name before each."""
    if isinstance(value, dict):
        return "\n".join(f"{name.strip()}: {as_lines(member)}" for name, member in value.items() if has_value(member))
    return "\n".join(map(as_lines, value)) if isinstance(value, list) else str(value)


def has_value(value: Any) -> bool:
    return not is_null(value) and value not in ("", [], {})


def as_text_or_list(value: Any) -> Any:
    return value if isinstance(value, list) else str(value) if isinstance(value, bool) else as_text(value)


def as_list(value: Any) -> list[Any] | None:
    """Raises ValueError for text that can only be meant as a list of turns, and is broken."""
    if isinstance(value, str) and (found := list_in(value)) is None and _NESTED.match(value):
        raise ValueError("a list of turns is not JSON. Write the column with json.dumps")
    return found if isinstance(value, str) else value if isinstance(value, list) else None


def list_in(cell: str) -> list[Any] | None:
    """A cell of a table holds one as JSON, or as pandas prints a list or an array."""
    if cell.lstrip().startswith("["):
        check_values(cell, "A list of turns")
        for parse in (json.loads, _as_printed)[: 1 + (len(cell) < _LONGEST_PYTHON_CELL)]:
            try:
                return found if isinstance(found := parse(cell.strip()), list) else None
            except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                continue
    return None


def _as_printed(cell: str) -> Any:
    """An array has no commas between its items."""
    return ast.literal_eval(_ITEM_END.sub(lambda match: match[1] + "," * bool(match[2]), cell))
