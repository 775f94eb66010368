"""Which fields of a record make which part of a conversation: the usual names, and `--columns`."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nanochat.config import comma_list
from nanochat.data.chat_values import as_lines
from nanochat.data.readers.columns import NOT_DATA, Columns, is_null, listed, plain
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
