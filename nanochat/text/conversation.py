"""Conversations as tokens."""

import re
from typing import Any

from nanochat.text.tokenizer import Tokenizer

# A role, and content: text, or a list of parts, each {type, text}. An assistant's may have a weight of 0 or 1.
Message = dict[str, Any]
Part = dict[str, Any]

_MOST_SPACES = 999_000  # in a row; at a million, the tokenizer's regex overflows its stack
_TOO_MANY_SPACES = re.compile(rf"(?<!\s)\s{{{_MOST_SPACES + 1}}}")

# For each kind of part: the tokens around it, and whether the model is trained to write it.
_PARTS = {
    "text": ((), (), True),
    "python": (("<|python_start|>",), ("<|python_end|>",), True),
    "python_output": (("<|output_start|>",), ("<|output_end|>",), False),
}


def checked(messages: Any) -> list[Message]:
    """Alternating turns from the user on. Raises ValueError.

    A system message counts as the user's, and neighbours of one role are joined with a blank line.
    """
    if not isinstance(messages, list) or not messages or not all(isinstance(each, dict) for each in messages):
        raise ValueError("the messages must be a list of objects with role and content")
    turns: list[list[list[Part]]] = []  # the parts of each message of each turn
    for number, message in enumerate(messages, 1):
        parts, is_reply = _parts(message, number), message["role"] == "assistant"
        if is_reply == len(turns) % 2:
            turns.append([parts])
        elif turns:
            turns[-1].append(parts)
        else:
            raise ValueError("the assistant speaks first, but the user or a system message must")
    if all(message["role"] == "system" for message in messages):
        raise ValueError("a system message must be followed by a user's")
    return [_message(("user", "assistant")[index % 2], _joined(each)) for index, each in enumerate(turns)]


def _parts(message: Message, number: int) -> list[Part]:
    role, content = message.get("role"), message.get("content")
    if role not in ("system", "user", "assistant"):
        raise ValueError(f"the role of turn {number} is {str(role)[:40]!r}, and must be system, user or assistant")
    parts = (content or [_text("")]) if isinstance(content, list) else [_text(content)]
    kinds = _PARTS if role == "assistant" else ("text",)
    if not all(isinstance(p, dict) and str(p.get("type")) in kinds and isinstance(p.get("text"), str) for p in parts):
        raise ValueError(f"the content of turn {number} is not text")
    if role != "assistant":
        return [_text("".join(part["text"] for part in parts))]
    weights = [next((w for w in (part.get("weight"), message.get("weight")) if w is not None), 1) for part in parts]
    if any(weight not in (0, 1) for weight in weights):
        raise ValueError(f"the weight of turn {number} must be 0 or 1")
    return [{"type": p["type"], "text": p["text"], "weight": int(w)} for p, w in zip(parts, weights, strict=True)]


def _text(text: Any, weight: int | None = None) -> Part:
    return {"type": "text", "text": text, "weight": weight}


def _joined(messages: list[list[Part]]) -> list[Part]:
    if len(messages) == 1:
        return messages[0]
    parts, texts = messages[0], [[part["text"]] for part in messages[0]]  # as lists, so that each is copied once
    for more in messages[1:]:
        if parts[-1]["type"] != "text":
            parts.append(_text("", parts[-1]["weight"]))
            texts.append([])
        texts[-1].append("\n\n")
        if (more[0]["type"], more[0]["weight"]) == ("text", parts[-1]["weight"]):  # parts are tokenized apart
            texts[-1].append(more.pop(0)["text"])
        parts += more
        texts += ([part["text"]] for part in more)
    return [part | {"text": "".join(text)} for part, text in zip(parts, texts, strict=True)]


def _message(role: str, parts: list[Part]) -> Message:
    if any(len(part["text"]) > _MOST_SPACES and _TOO_MANY_SPACES.search(part["text"]) for part in parts):
        raise ValueError(f"a run of white space is over the limit of {_MOST_SPACES:,} characters")
    if len(parts) > 1 or parts[0]["type"] != "text":
        return {"role": role, "content": parts}
    return {"role": role, "content": parts[0]["text"]} | ({"weight": 0} if parts[0]["weight"] == 0 else {})


def render(tokenizer: Tokenizer, messages: list[Message], most: int = 2**40) -> tuple[list[int], list[bool]]:
    """The ids, and for each whether it is a target in training. Past `most` of them, text is left out."""
    ids, trained = [tokenizer.bos], [False]

    def add(before: tuple[str, ...], text: str, after: tuple[str, ...], is_target: bool) -> None:
        special = tokenizer.special.__getitem__
        new = [*map(special, before), *_opening(tokenizer, text, most + 1 - len(ids)), *map(special, after)]
        ids.extend(new)
        trained.extend([is_target] * len(new))

    for turn in checked(messages):
        content = turn["content"]
        if turn["role"] == "user":
            add(("<|user_start|>",), content, ("<|user_end|>",), False)
            continue
        add(("<|assistant_start|>",), "", (), False)
        for part in [_text(content, turn.get("weight", 1))] if isinstance(content, str) else content:
            before, after, is_target = _PARTS[part["type"]]
            add(before, part["text"], after, is_target and part["weight"] == 1)
        add((), "", ("<|assistant_end|>",), part["weight"] == 1)
    return ids, trained


def _opening(tokenizer: Tokenizer, text: str, count: int) -> list[int]:
    """Its first tokens, from a stretch so much longer than they are that its end cannot alter them."""
    if not text or count <= 0:
        return []
    enough = 2 * count + 256
    chars = 16 * enough
    while len(ids := tokenizer.encode(text[:chars])) < enough and chars < len(text):
        chars *= 4
    return ids[:count]


def render_prompt(tokenizer: Tokenizer, messages: list[Message]) -> list[int]:
    """For the assistant to continue."""
    return [*render(tokenizer, messages)[0], tokenizer.special["<|assistant_start|>"]]
