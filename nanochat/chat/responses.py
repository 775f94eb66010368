"""OpenAI's responses: a reply's pieces as a choice, whole or in chunks."""

import time
import uuid
from dataclasses import dataclass

from nanochat.chat.engine import Engine, Logprob, Piece, Reply

Json = dict[str, object]


@dataclass(frozen=True)
class Answer:
    replies: list[Reply]
    n: int  # choices for each prompt
    chat: bool
    stream: bool

    def head(self) -> Json:
        kind = ("chat.completion.chunk" if self.stream else "chat.completion") if self.chat else "text_completion"
        id_ = f"{'chatcmpl' if self.chat else 'cmpl'}-{uuid.uuid4().hex}"
        return {"id": id_, "object": kind, "created": int(time.time()), "model": self.replies[0].engine.name}

    def openings(self) -> list[Json]:
        """Clients add up a chat's deltas, so the role comes once."""
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [{"index": index, **opening} for index in range(len(self.replies))] if self.chat else []

    def chunk(self, index: int, piece: Piece | None) -> Json:
        """None is the reply's end."""
        return self._last(index, []) if piece is None else self._choice(index, piece, None)

    def whole(self, written: list[tuple[int, Piece | None]]) -> Json:
        pieces: list[list[Piece]] = [[] for _ in self.replies]
        for index, piece in written:
            pieces[index] += [piece] if piece else []
        return self.head() | {"choices": [self._last(*each) for each in enumerate(pieces)], "usage": self.usage()}

    def usage(self) -> Json:
        read = sum(len(reply.prompt) for reply in self.replies[:: self.n])
        written = sum(reply.tokens for reply in self.replies)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def _last(self, index: int, unsent: list[Piece]) -> Json:
        reply, logprobs = self.replies[index], [each for piece in unsent for each in piece.logprobs]
        if reply.ending and not self.chat:  # evaluation tools drop the last entry, so there must be one
            logprobs.append(reply.ending)
        return self._choice(index, Piece("".join(piece.text for piece in unsent), logprobs), reply.finish_reason)

    def _choice(self, index: int, piece: Piece, finish_reason: str | None) -> Json:
        reply, content = self.replies[index], Json(text=piece.text)
        if self.chat:
            message = {"role": "assistant", "content": piece.text, "refusal": None}
            content = {"delta": {"content": piece.text}} if self.stream else {"message": message}
        describe = _chat_logprobs if self.chat else _completion_logprobs
        logprobs = None if reply.options.logprobs is None else describe(reply.engine, piece.logprobs)
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish_reason}


def _chat_logprobs(engine: Engine, logprobs: list[Logprob]) -> Json:
    def entry(token: int, logprob: float | None) -> Json:
        return {"token": _name(engine, token), "bytes": list(engine.spelling(token)), "logprob": logprob}

    content = [
        entry(each.token, each.logprob) | {"top_logprobs": [entry(*pair) for pair in each.top.items()]}
        for each in logprobs
    ]
    return {"content": content, "refusal": None}


def _completion_logprobs(engine: Engine, logprobs: list[Logprob]) -> Json:
    def top(each: Logprob) -> Json:
        return {_name(engine, token): value for token, value in [*each.top.items(), (each.token, each.logprob)]}

    return {
        "tokens": [_name(engine, each.token) for each in logprobs],
        "token_logprobs": [each.logprob for each in logprobs],
        "top_logprobs": [None if each.logprob is None else top(each) for each in logprobs],
        "text_offset": [each.offset for each in logprobs],
    }


def _name(engine: Engine, token: int) -> str:
    """Tokens that hold part of a character must still differ, since their names are keys."""
    try:
        return engine.spelling(token).decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in engine.spelling(token))
