"""From a record, in any of the usual forms, to its turns."""

from itertools import cycle
from typing import Any

from nanochat.data.chat.columns import (
    OF_A_RECORD,
    ChatColumns,
    Fields,
    as_lines,
    as_list,
    as_text,
    as_text_or_list,
    list_in,
    no_conversation,
)
from nanochat.data.readers.columns import Unreadable, plain
from nanochat.text.conversation import Message

_ROLES = {"human": "user", "developer": "system"} | dict.fromkeys(["gpt", "chatgpt", "model", "bot"], "assistant")
_SIDES = {"user", "human", "input", *OF_A_RECORD["prompt"]}, {"assistant", "bot", "gpt", *OF_A_RECORD["response"]}


class ChatRecord:
    """Its turns, and the fields that they leave unused. Raises ValueError for a record that has none."""

    def __init__(self, record: Any, columns: ChatColumns) -> None:
        if isinstance(record, Unreadable):
            raise ValueError(record.cause)
        if not isinstance(record, dict | list):
            raise ValueError("it is neither an object nor a list of turns")
        self.columns = columns
        self.fields = Fields(columns.gathered(record) if isinstance(record, dict) else {}, columns)
        self.left_in_turns: list[tuple[str, Any]] = []
        self.turns = self._turns(record) if isinstance(record, list) else self._of_fields()

    def _of_fields(self) -> list[Message]:
        fields = self.fields
        system = [{"role": "system", "content": text}] if (text := self._text("system")) else []
        if not self._is_an_exchange() and (turns := fields.take("messages", as_list)):
            messages = self._turns(_unpaired(turns, True))
            if messages[-1]["role"] != "assistant" and (reply := fields.take("response", as_text)):
                messages.append({"role": "assistant", "content": reply})
        else:
            messages = self._turns(fields.take("history", _as_history) or []) + self._exchange()
        return messages if _repeats(messages[:1], system) else system + messages

    def _text(self, part: str) -> Any:
        """A column that the user names may hold a list, such as the choices."""
        return self.fields.take(part, as_lines if part in self.columns.mapped and not self.columns.literal else as_text)

    def _is_an_exchange(self) -> bool:
        """A list of turns comes before a prompt and its response, unless the user named those or its name is vague."""
        fields, mapped = self.fields, self.columns.mapped
        if "messages" in mapped or not (fields.found("prompt") and fields.found("response")):
            return False
        return "prompt" in mapped or "response" in mapped or fields.found("messages") == "conversation"

    def _exchange(self) -> list[Message]:
        fields = self.fields
        prompt, reply = (fields.take(part, as_text_or_list) for part in ("prompt", "response"))
        prompt = self._turns_in(prompt) or prompt
        if reply is None and fields.has("response") and not (fields.found("response") or self.columns.literal):
            reply = None if fields.has("messages") else ""  # a null is what most formats make of an empty cell
        beside = [] if isinstance(prompt, list) else [self._text("input"), self._text("context")]
        input_is_the_prompt = any(beside) and not ("prompt" in self.columns.mapped or fields.has("prompt"))
        if reply is None or (prompt is None and not input_is_the_prompt):
            if fields.has("messages"):
                raise ValueError("its messages are not a list of turns")
            raise ValueError(no_conversation(list(fields.record)))
        if isinstance(prompt, list):  # what the assistant says within a prompt is not for it to learn
            asked = [turn | {"weight": 0} for turn in self._turns(prompt)]
        else:
            texts = [*([] if prompt is None else [prompt]), *filter(None, beside)]
            asked = [{"role": "user", "content": "\n\n".join(texts)}]
        if turns := self._turns(self._turns_in(reply)):
            if turns[0]["role"] != "assistant" and _repeats(turns, asked):  # as preference sets do
                return turns
            if turns[0]["role"] == "assistant" or isinstance(reply, list):  # or else the reply is about a conversation
                return asked + turns
        return [*asked, {"role": "assistant", "content": reply}]

    def _turns_in(self, value: Any) -> list[Any]:
        """Empty unless it is a list of turns, which a table holds as text."""
        if isinstance(value, list):
            return value if any(map(self.columns.is_turn, value)) else []
        items = (list_in(value) if isinstance(value, str) else None) or []
        roles = (self.columns.is_turn(item) and _role(Fields(item, self.columns)) for item in items)
        return items if all(role in ("system", "user", "assistant") for role in roles) else []

    def _turns(self, turns: list[Any]) -> list[Message]:
        messages = []
        for turn in turns:
            fields = Fields(turn if isinstance(turn, dict) else {}, self.columns)
            if not (role := _role(fields)):
                raise ValueError("each item of its list must be a turn, with role and content, or from and value")
            content, weight = fields.take("content", as_text_or_list), fields.take("weight")
            if isinstance(content, list):
                content = [self._part(part) if isinstance(part, dict) else part for part in content]
            weight = int(weight) if weight in ("0", "1") else weight
            messages.append({"role": role, "content": content, "weight": weight, "left": fields.left})
            self.left_in_turns += [each for each in fields.left.items() if each[0] != "name"]  # the speaker's
        return messages

    def _part(self, part: dict[str, Any]) -> dict[str, Any]:
        self.left_in_turns += [each for each in part.items() if each[0] not in ("type", "text", "weight")]
        is_text = part.get("type") in ("input_text", "output_text")  # as OpenAI's Responses API calls it
        return part | {"type": "text"} if is_text else part


def _role(fields: Fields) -> str:
    role = (fields.take("role", as_text) or "").strip().lower()
    return _ROLES.get(role, role)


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
