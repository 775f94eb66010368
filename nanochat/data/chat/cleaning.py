"""What of a record is not trained on: rejected records, empty replies, markers and unused fields."""

import math
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from nanochat.data.chat.columns import ChatColumns, has_value
from nanochat.data.chat.forms import ChatRecord
from nanochat.data.copies import LINE_BYTES, key_of
from nanochat.data.documents import without_markers
from nanochat.data.holdout import ChatKeys
from nanochat.data.marks import left_out_by, rejection
from nanochat.data.readers.columns import REJECTING, SPLIT, listed, plain
from nanochat.errors import UserError
from nanochat.text.conversation import Message, checked

# The usual names of metadata, each with the most words that it may hold. More would be text for the model to read.
_LABEL_WORDS = 6
_METADATA: dict[str, float] = {
    **dict.fromkeys(["", "no", "source", "origin", "dataset", "version", "license", "licence"], _LABEL_WORDS),
    **dict.fromkeys(["author", "annotator", "model", "lang", "meta", "metadata", SPLIT, *REJECTING], _LABEL_WORDS),
    **dict.fromkeys(["category", "topic", "subject", "domain", "type", "tag", "tags", "difficulty"], _LABEL_WORDS),
    **dict.fromkeys(["date", "time", "created", "updated", "quality", "loss"], _LABEL_WORDS),
    **dict.fromkeys(["note", "notes", "comment", "comments", "remark", "remarks"], 1),
    "rejected": math.inf,  # the reply that was not chosen
}
# So is a name that has one of these words, such as prompt_id.
_BOOKKEEPING = re.compile(
    r"\b(u?u?id|idx|index|unnamed|hash|url|timestamp|(created|updated) at|score|rating|count|tokens|turns)\b"
)
_WORD = re.compile(r"[\u2e80-\U0010ffff]|[^\s\u2e80-\U0010ffff]+")  # East Asian scripts have no spaces


class Conversation(NamedTuple):
    messages: list[Message]
    keys: ChatKeys = ChatKeys()


def conversation_in(record: Any, columns: ChatColumns, where: str, note: Callable[[str, str], None]) -> Conversation:
    """A reply that is empty or rejected, and each in a record that is rejected, gets a weight of 0.

    Raises ValueError for a row that can be skipped, and UserError where only the user can say what a column means.
    """
    parsed = ChatRecord(record, columns)
    if columns.literal:
        return Conversation(checked(parsed.turns), _keys(parsed.turns))
    turns = [_without_markers(turn) for turn in parsed.turns]
    why = _rejection(parsed.fields.left, columns, where)
    for index, turn in enumerate(turns):
        if turn["role"] == "assistant" and (parts := _parts(turn)) is not None:
            own = _rejection(turn.get("left", {}), columns, where)
            if all(not part["text"] or part["text"].isspace() for part in parts):
                own = "A reply is empty, and is not trained on"
            if why or own:
                turns[index] = turn | {"content": [part | {"weight": 0} for part in parts], "weight": 0}
            if own and not why:
                note(own, where)
    messages = checked(turns)
    if why:
        note(why, where)
    else:
        _refuse_unused(parsed, where)
    return Conversation(messages, _keys(turns))


def _keys(turns: list[Message]) -> ChatKeys:
    """Before `checked` joins the system text to the first prompt."""
    said = [(turn["role"], "".join(part["text"] for part in _parts(turn) or ())) for turn in turns]
    prompts, system, replies = ([text for by, text in said if by == role] for role in ("user", "system", "assistant"))
    whole, reply = system + prompts, max(replies, key=len, default="")
    scored = [reply] if len(reply) >= LINE_BYTES.start else whole  # a short reply may be anyone's
    parts = prompts[:1], prompts[:2], prompts[:-1], prompts, system, whole, scored
    return ChatKeys(*(key_of("\0".join(each)) for each in parts))


def _parts(turn: Message) -> list[dict[str, Any]] | None:
    """None for content that `checked` refuses."""
    if isinstance(parts := turn["content"], str):
        return [{"type": "text", "text": parts}]
    is_text = isinstance(parts, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in parts)
    return parts if is_text else None


def _without_markers(turn: Message) -> Message:
    if isinstance(turn["content"], str):
        return turn | {"content": without_markers(turn["content"])}
    if parts := _parts(turn):
        return turn | {"content": [part | {"text": without_markers(part["text"])} for part in parts]}
    return turn


def _rejection(fields: dict[str, Any], columns: ChatColumns, where: str) -> str | None:
    """Here a number can only be a verdict, though in a table of texts it may be a class."""
    fields = {name: value for name, value in fields.items() if plain(name) not in columns.ignored}
    for name, value in fields.items():
        if plain(name) in ("label", "weight", *columns.names["weight"]) and plain(name) != "loss":
            if re.fullmatch(r"(?i)0(\.0)?|false", said := str(value).strip()):
                return left_out_by(name)
            if re.fullmatch(r"-?\d*\.?\d+", said) and float(said) != 1:
                raise UserError(
                    f"{where}: {name!r} is {said}, where 0 would leave it out and 1 would keep it. "
                    f"If it means something else, give {columns.flag_with('ignore', [name])}"
                )
    return rejection(fields)


def _refuse_unused(parsed: ChatRecord, where: str) -> None:
    """Every field must be used, be ignored by name, be a metadata label, or repeat the conversation."""
    columns, fields = parsed.columns, parsed.fields
    unused = [
        name
        for name, value in (*fields.left.items(), *parsed.left_in_turns)
        if has_value(value) and value not in ("[]", "{}") and plain(name) not in columns.ignored
        if not (_is_metadata(name, value) or _repeats(value, parsed.turns))
    ]
    if unused := list(dict.fromkeys(unused)):
        part = "context" if "context" in fields.sought else "system"
        use = f"To add it to the prompt, give {columns.flag_with(part, unused)}. "
        raise UserError(
            f"{where}: {listed(unused)} would be dropped, and the reply may mean something else without that. "
            + (use if set(unused) <= set(fields.left) else "")
            + f"To train without it, give {columns.flag_with('ignore', unused)}"
        )


def _is_metadata(name: str, value: Any) -> bool:
    return (most := _most_words(name)) > 0 and _longest(value) <= most


@lru_cache(1024)
def _most_words(name: str) -> float:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", name).lower()
    return _METADATA.get(plain(words), _LABEL_WORDS if _BOOKKEEPING.search(words) else 0)


def _longest(value: Any, depth: int = 8) -> int:
    """In words, of the texts that it holds."""
    if isinstance(value, dict | list) and depth:
        members = value.values() if isinstance(value, dict) else value
        return max((_longest(member, depth - 1) for member in members), default=0)
    return len(_WORD.findall(value[:1000])) if isinstance(value, str) else 0


def _repeats(value: Any, turns: list[Message]) -> bool:
    """As a prompt beside its messages does, or a text that sets out the whole exchange."""
    said = [text for turn in turns[:2] + turns[-1:] if isinstance(text := turn["content"], str)]
    if not (isinstance(value, str) and said):
        return False
    return value in said or all(text[:30].partition("\n")[0] in value for text in (said[0], said[-1]))
