"""From a record, in any of the usual forms, to a conversation."""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import cycle, islice
from typing import Any

from nanochat.config import comma_list
from nanochat.data.chat_values import as_lines, as_list, as_text, as_text_or_list, has_value, list_in, texts_in
from nanochat.data.readers import columns
from nanochat.data.readers.columns import Columns, NoSuchColumn, Records, Unreadable, has_prose, is_null, listed
from nanochat.data.readers.markers import without_markers
from nanochat.errors import UserError
from nanochat.text.conversation import Message, checked

# The parts of a record and of a turn, each with the names that it goes by. The first that a record has is taken.
_OF_A_RECORD = {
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
_PARTS = _OF_A_RECORD | _OF_A_TURN | {"ignore": ()}
_ROLES = {"human": "user", "developer": "system"} | dict.fromkeys(["gpt", "chatgpt", "model", "bot"], "assistant")
_SIDES = {"user", "human", "input", *_OF_A_RECORD["prompt"]}, {"assistant", "bot", "gpt", *_OF_A_RECORD["response"]}
# However short these are, a reply means something else without them.
_NEEDED = re.compile(
    r"choices|options|candidates|endings|tools|functions|toolcalls|functioncall|images?"
    r"|[a-h]|(choice|option|op|answer|ans|ending|distractor)[a-h\d]|sol\d"
)
# And these only describe a conversation, or hold replies that were not chosen.
_ABOUT_IT = re.compile(
    r"id|url|source|origin|dataset|licen[cs]e|author|category|topic|subject|domain|tags|date|time|timestamp"
    r"|created(at)?|meta(data)?|notes?|comments?|rejected|reasoning|explanation|rationale"
)

_BESIDE = "input", "context"  # a prompt

Unused = tuple[str, str, Any]  # a field's name, what it is a field of, and its value

plain = lru_cache(1024)(columns.plain)


class Unclear(UserError):
    """Only the user can say what a column means. Skipping the row would be no answer."""


@dataclass(frozen=True)
class Form(Columns):
    """`given` is --columns."""

    literal: bool = False  # for a stored run whose rows have markers, empty replies and rejected records in them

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
        return {plain(name): name for part in _OF_A_RECORD for name in self.members.get(part, ())}

    @cached_property
    def ignored(self) -> set[str]:
        return set(map(plain, self.members.get("ignore", ())))

    @cached_property
    def names(self) -> dict[str, list[str]]:
        """For each part. The user's word overrules the usual meaning of a name."""
        names = dict[str, list[str]]()
        for parts in (_OF_A_RECORD, _OF_A_TURN):
            given = {part: [plain(column)] for part, column in self.mapped.items() if part in parts}
            usual = {part: [plain(name) for name in parts[part]] for part in parts}
            names |= {part: [name for name in usual[part] if [name] not in given.values()] for part in parts} | given
        return names

    @cached_property
    def known(self) -> set[str]:
        return {name for part in _OF_A_RECORD for name in self.names[part]} | set(self.required)

    def is_among(self, names: Sequence[str]) -> bool:
        return any(columns.plain(name) in self.known for name in names)

    def missing(self, where: str, candidates: Sequence[str]) -> NoSuchColumn:
        return NoSuchColumn(f"{where}: {self._lacks(candidates)}.")

    def is_in(self, records: Records, name: str) -> bool:
        return any(
            self.is_among(list(record)) if isinstance(record, dict) else isinstance(record, list | Unreadable)
            for _, record in islice(records, 100)
        )

    def is_part_of_a_record(self, value: Any) -> bool:
        keys = set(map(plain, value)) if isinstance(value, dict) else set()
        return all(keys.intersection(self.names[part]) for part in ("role", "content")) and not self.known & keys

    def conversation(self, record: Any, note: Callable[[str], None]) -> list[Message]:
        """Raises ValueError or Unclear. `note` hears of all that is left out.

        A reply that is empty, and each in a record that is rejected, gets a weight of 0.
        """
        if isinstance(record, Unreadable):
            raise ValueError(record.cause)
        if not isinstance(record, dict | list):
            raise ValueError("it is neither an object nor a list of turns")
        unused, fields = list[Unused](), _Fields(self._gathered(record), self.names)
        turns = self._turns(record, unused) if isinstance(record, list) else self._of_fields(fields, unused)
        if self.literal:
            return checked(turns)
        rejection = self._rejection(fields.left)
        messages = checked([_as_meant(turn, bool(rejection), note) for turn in turns])
        if rejection:
            note(columns.left_out_by(rejection))
        elif unused := [(name, "", value) for name, value in fields.left.items()] + unused:
            self._account_for(unused, turns, "context" if "context" in fields.sought else "system", note)
        return messages

    def _gathered(self, record: Any) -> dict[str, Any]:
        """Without the columns to ignore, and with those that make one part together as one."""
        if not (isinstance(record, dict) and self.mapped):
            return record if isinstance(record, dict) else {}
        record = {name: value for name, value in record.items() if plain(name) not in self.ignored}
        for part, members in self.members.items():
            if part in _OF_A_RECORD and len(members) > 1:
                keys = {member: key for member in members for key in record if plain(key) == plain(member)}
                if cells := {member: record.pop(key, None) for member, key in keys.items()}:
                    record[self.mapped[part]] = as_lines(cells)
        return record

    def _rejection(self, left: dict[str, Any]) -> str | None:
        """The field that rejects the record, if one does."""
        for name, value in left.items():
            if plain(name) in ("label", "weight", *self.names["weight"]) and plain(name) != "loss":
                if re.fullmatch(r"(?i)0(\.0)?|false", said := str(value).strip()):
                    return name
                if re.fullmatch(r"-?\d*\.?\d+", said) and float(said) != 1:
                    raise Unclear(
                        f"{name!r} is {said}, where 0 would leave the record out and 1 would keep it. "
                        f"If it means something else, give --columns {self._with('ignore', [name])}"
                    )
        return next(iter(columns.rejections(left)), None)

    def _account_for(self, unused: list[Unused], turns: list[Message], part: str, note: Callable[[str], None]) -> None:
        """Refuse the fields without which the conversation may mean something else, and name any others with text."""
        unused = [each for each in unused if has_value(each[2]) and plain(each[0]) not in self.ignored]
        names, needed = [plain(name) for name, _, _ in unused], list[str]()
        reply = columns.plain(text) if isinstance(text := turns[-1]["content"], str) and len(text) < 40 else None
        # A reply that names a column picks one of several, whatever they are called.
        picks = reply in names and len(names) > 1 and not _ABOUT_IT.fullmatch(str(reply))
        has_letters = sum(len(name) == 1 for name in names) > 1
        for name, (key, where, value) in zip(names, unused, strict=True):
            is_needed = _NEEDED.fullmatch(name) and (len(name) > 1 or has_letters) and value != "[]"
            if not (is_needed or picks or name in self.known or name in _BESIDE or has_prose(value)):
                continue
            if not _ABOUT_IT.fullmatch(name) and (is_needed or picks or self._says_more(name, value, turns)):
                needed.append(key)
            elif not _repeats_them(value, turns):
                note(f"The field {key[:60] + where!r} holds text and is not used; --columns can give it a part")
        if needed := list(dict.fromkeys(needed)):
            use = f"To add it to the prompt, give --columns {self._with(part, needed)}. "
            raise Unclear(
                f"{listed(needed)} would be dropped, and the reply may mean something else without that. "
                + use * (set(needed) <= {name for name, where, _ in unused if not where})
                + f"To train without it, give --columns {self._with('ignore', needed)}"
            )

    def _says_more(self, name: str, value: Any, turns: list[Message]) -> bool:
        """Whether it is a part or has a sentence, as no label does. A user who names the prompt has chosen."""
        if self.mapped.keys() & {"prompt", "messages"} or _repeats_them(value, turns):
            return False
        starts = (text[:200] for text in texts_in(value))
        return name in {*self.known, *_BESIDE} or any(
            len(text.split()) > 3 or len(text.encode()) > len(text) + 16 for text in starts
        )

    def _with(self, part: str, names: list[str]) -> str:
        """--columns, with these added to the part."""
        given = self.mapped | {part: "+".join([*self.members.get(part, ()), *(name.strip()[:60] for name in names)])}
        return shlex.quote(",".join(map("=".join, given.items())))

    def _of_fields(self, fields: "_Fields", unused: list[Unused]) -> list[Message]:
        system = [{"role": "system", "content": text}] if (text := fields.take("system", self._text("system"))) else []
        if not self._is_an_exchange(fields) and (turns := fields.take("messages", as_list)):
            messages = self._turns(_unpaired(turns, True), unused)
            if messages[-1]["role"] != "assistant" and (reply := fields.take("response", as_text)):
                messages.append({"role": "assistant", "content": reply})
        else:
            messages = self._turns(fields.take("history", _as_history) or [], unused) + self._exchange(fields, unused)
        return messages if _repeats(messages[:1], system) else system + messages

    def _text(self, part: str) -> Callable[[Any], str | None]:
        """A column that the user names may hold a list, such as the choices."""
        return as_lines if part in self.mapped and not self.literal else as_text

    def _is_an_exchange(self, fields: "_Fields") -> bool:
        """A list of turns comes before a prompt and its response, unless the user named those or its name is vague."""
        if "messages" in self.mapped or not (fields.found("prompt") and fields.found("response")):
            return False
        return bool(self.mapped.keys() & {"prompt", "response"}) or fields.found("messages") == "conversation"

    def _exchange(self, fields: "_Fields", unused: list[Unused]) -> list[Message]:
        prompt, reply = (fields.take(part, as_text_or_list) for part in ("prompt", "response"))
        prompt = self._turns_in(prompt) or prompt
        if reply is None and fields.has("response") and not (fields.found("response") or self.literal):
            reply = None if fields.has("messages") else ""  # a null is what most formats make of an empty cell
        given = [] if isinstance(prompt, list) else [fields.take(part, self._text(part)) for part in _BESIDE]
        input_is_the_prompt = prompt is None and any(given) and not ("prompt" in self.mapped or fields.has("prompt"))
        if reply is None or (prompt is None and not input_is_the_prompt):
            if fields.has("messages"):
                raise ValueError("its messages are not a list of turns")
            raise ValueError(self._lacks(list(fields.record)))
        if isinstance(prompt, list):  # what the assistant says within a prompt is not for it to learn
            asked = [turn | {"weight": 0} for turn in self._turns(prompt, unused)]
        else:
            texts = [*([] if prompt is None else [prompt]), *filter(None, given)]
            asked = [{"role": "user", "content": "\n\n".join(texts)}]
        if turns := self._turns(self._turns_in(reply), unused):
            if turns[0]["role"] != "assistant" and _repeats(turns, asked):  # as preference sets do
                return turns
            if turns[0]["role"] == "assistant" or isinstance(reply, list):  # or else the reply is about a conversation
                return asked + turns
        return [*asked, {"role": "assistant", "content": reply}]

    def _turns_in(self, value: Any) -> list[Any]:
        """Empty unless it is a list of turns, which a table holds as text."""
        if isinstance(value, list):
            return value if any(map(self.is_part_of_a_record, value)) else []
        items = (list_in(value) if isinstance(value, str) else None) or []
        roles = (self.is_part_of_a_record(item) and _Fields(item, self.names).role() for item in items)
        return items if all(role in ("system", "user", "assistant") for role in roles) else []

    def _turns(self, turns: list[Any], unused: list[Unused]) -> list[Message]:
        messages = []
        for turn in turns:
            fields = _Fields(turn if isinstance(turn, dict) else {}, self.names)
            if not (role := fields.role()):
                raise ValueError("each item of its list must be a turn, with role and content, or from and value")
            content, weight = fields.take("content", as_text_or_list), fields.take("weight")
            if isinstance(content, list):
                content = [_part(part, unused) if isinstance(part, dict) else part for part in content]
            weight = int(weight) if weight in ("0", "1") else weight
            messages.append({"role": role, "content": content, "weight": weight})
            unused += [(name, " of a turn", value) for name, value in fields.left.items()]
        return messages

    def _lacks(self, names: Sequence[str]) -> str:
        return (
            f"there are no messages, nor a prompt with a response as text, among {listed(names) or 'its fields'}. "
            "If they go by other names, give --columns, as in prompt=query,response=reply"
        )


class _Fields:
    """Keeps track of which have been used."""

    def __init__(self, record: dict[str, Any], names: dict[str, list[str]]) -> None:
        self.record, self._names, self.sought = record, names, set[str]()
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

    def role(self) -> str:
        role = (self.take("role", as_text) or "").strip().lower()
        return _ROLES.get(role, role)

    def found(self, part: str) -> str | None:
        """The name under which it has a value."""
        return next(
            (name for name in self._names[part] if name in self._keys and self.left[self._keys[name]] != ""), None
        )

    def has(self, part: str) -> bool:
        """Even as a null."""
        return any(plain(key) in self._names[part] for key in self.record)


def _as_meant(turn: Message, rejected: bool, note: Callable[[str], None]) -> Message:
    if isinstance(parts := turn["content"], str):
        if parts and not (rejected or "<" in parts or parts.isspace()):
            return turn
        parts = [{"type": "text", "text": parts}]
    if not isinstance(parts, list) or not all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in parts):
        return turn  # which is refused
    parts = [part | {"text": without_markers(part["text"])} for part in parts]
    is_empty = all(not part["text"] or part["text"].isspace() for part in parts)
    if turn["role"] == "assistant" and (rejected or is_empty):
        if not rejected:
            note("A reply is empty, and is not trained on")
        return turn | {"content": [part | {"weight": 0} for part in parts], "weight": 0}
    return turn | {"content": parts}


def _repeats_them(value: Any, turns: list[Message]) -> bool:
    """As a prompt beside its messages does, or a text that sets out the whole exchange."""
    said = [text for turn in turns[:2] + turns[-1:] if isinstance(text := turn["content"], str)]
    if not (isinstance(value, str) and said):
        return False
    return value in said or all(text[:30].partition("\n")[0] in value for text in (said[0], said[-1]))


def _part(part: dict[str, Any], unused: list[Unused]) -> dict[str, Any]:
    unused += [(name, " of a part", value) for name, value in part.items() if name != "text" and has_prose(value)]
    is_text = part.get("type") in ("input_text", "output_text")  # as OpenAI's Responses API calls it
    return part | {"type": "text"} if is_text else part


def _repeats(turns: list[Message], others: list[Message]) -> bool:
    said = {(turn["role"], repr(turn["content"])) for turn in turns} if others else set()
    return all((turn["role"], repr(turn["content"])) in said for turn in others)


def _as_history(value: Any) -> list[Any] | None:
    """The name is also used for lists that are no conversation."""
    turns = _unpaired(items, False) if (items := as_list(value)) is not None else [None]
    return turns if all(isinstance(turn, dict) for turn in turns) else None


def _unpaired(items: list[Any], may_alternate: bool) -> list[Any]:
    """Turns, from [question, answer] as in Alpaca, {input, output} as in Capybara, or bare texts as in LIMA."""
    if may_alternate and all(isinstance(item, str) for item in items):
        return [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), items)]
    turns = list[Any]()
    for item in items:
        if isinstance(item, dict) and len(item) == 2:
            sides = [[text for name, text in item.items() if plain(name) in names] for names in _SIDES]
            turns += exchange(sides[0][0], sides[1][0]) if all(sides) else [item]
        else:
            turns += exchange(*item) if isinstance(item, list) and len(item) == 2 else [item]
    return turns


def exchange(question: Any, answer: Any) -> list[Message]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
