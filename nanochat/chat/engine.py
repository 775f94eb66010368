"""Text in, text out, for a base model or a fine-tuned one."""

import codecs
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nanochat.config import Sampling
from nanochat.model.cache import KVCache
from nanochat.model.generate import Row, TextStream, choose, generator_for
from nanochat.model.gpt import GPT
from nanochat.model.shared_pass import read
from nanochat.text.conversation import Message, checked, render_prompt
from nanochat.text.tokenizer import BREAK, Tokenizer

CHARS_PER_TOKEN_AT_MOST = 32  # text longer than this allows is refused without being tokenized
PROMPT_CHUNK = 256  # tokens that are read in one pass, so that a long prompt holds up no other reply for long
_NO_LIMIT = {"top_k": 0, "max_tokens": sys.maxsize}


class ContextFull(ValueError):
    """The prompt leaves no room for a reply."""


@dataclass(frozen=True)
class Options:
    """What a client of the server may ask for, beyond `Sampling`."""

    stops: Sequence[str] = ()
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logprobs: int | None = None  # give each token's log-probability, and those of this many likeliest tokens
    echo: bool = False  # begin with the prompt
    prompt_only: bool = False  # and add nothing to it


PLAIN = Options()


def sampling_of(settings: Mapping[str, Any]) -> Sampling:
    """A limit of -1 is none, as for other servers."""
    return Sampling(**{name: _NO_LIMIT.get(name, -1) if value == -1 else value for name, value in settings.items()})


class Logprob(NamedTuple):
    token: int
    offset: int  # in characters, from the start of the prompt
    logprob: float | None  # the model's own, before temperature or bias; None for a BOS that nothing precedes
    top: dict[int, float]


class Piece(NamedTuple):
    text: str
    logprobs: list[Logprob]  # of the tokens that start in this text


@dataclass
class Reply:
    """Iterate for its text, a token at a time. Work stops when iteration does."""

    engine: "Engine"
    prompt: list[int]
    given: list[int]  # the prompt, less a BOS that we added
    sampling: Sampling
    options: Options
    tokens: int = 0
    finish_reason: str = "interrupted"  # until it has run to its end
    ending: Logprob | None = None  # of the token that ended the turn or document

    def __iter__(self) -> Iterator[str]:
        draft = Draft(self)
        while not draft.finished:
            (logits,) = next_logits(self.engine.model, [draft])
            yield from (piece.text for piece in draft.take(logits))


class Draft:
    """A reply while it is written. It owns all that it needs, so it can share a pass with any others."""

    def __init__(self, reply: Reply) -> None:
        self._reply, self._options, self._engine = reply, reply.options, reply.engine
        model, tokenizer, biased = reply.engine.model, reply.engine.tokenizer, reply.options.logit_bias
        self.cache = KVCache(1, len(reply.prompt) + reply.sampling.max_tokens, model.device)
        self.finished = False
        self._row, self._generator = Row(tokenizer), generator_for(reply.sampling, model.device)
        self._bias, self._seen = torch.zeros(model.config.vocab_size, device=model.device), set[int]()
        self._bias[list(biased)] = self._bias.new_tensor(list(biased.values()))
        self._text, self._prompt_text = TextStream(tokenizer, reply.options.stops), tokenizer.decode(reply.given)
        self._held, self._released = list[Logprob](), len(self._prompt_text)
        self._of_prompt = [Logprob(reply.prompt[0], 0, None, {})]

    @property
    def unread(self) -> int:
        """Of the prompt's tokens."""
        return max(len(self._reply.prompt) - self.cache.used, 0)

    @property
    def scores_prompt(self) -> bool:
        return self._options.echo and self._options.logprobs is not None

    def next_tokens(self) -> list[int]:
        return self._reply.prompt[self.cache.used :][:PROMPT_CHUNK] or self._row.tokens[-1:]

    def take(self, logits: Tensor) -> list[Piece]:
        """What comes of `next_logits`."""
        reply, options, text, pieces = self._reply, self._options, self._text, []
        if self.scores_prompt and not reply.tokens:
            following = reply.prompt[len(self._of_prompt) : self.cache.used + 1]
            self._of_prompt += self._logprobs(logits[: len(following)], following, 0)
        if self.unread:
            return []
        if options.echo and not reply.tokens:
            pieces.append(Piece(self._prompt_text, self._prompt_logprobs()))
        if options.prompt_only:
            return [*pieces, self._finish()]
        token = self._row.take(int(choose(logits[-1:] + self._bias, reply.sampling, self._generator)))
        logprobs = self._logprobs(logits[-1:], [token], len(self._prompt_text) + text.length)
        if self._row.ended:
            reply.ending = logprobs[0] if logprobs else None
            return [*pieces, self._finish()]
        reply.tokens += 1
        self._bias[token] -= options.frequency_penalty + options.presence_penalty * (token not in self._seen)
        self._seen.add(token)
        self._held += logprobs
        pieces.append(self._release(text.add(token)))
        return [*pieces, self._finish()] if text.stopped or reply.tokens == reply.sampling.max_tokens else pieces

    def _release(self, new: str) -> Piece:
        """Text that may yet become a stop string is held back, and so are its tokens."""
        self._released += len(new)
        ready = [each for each in self._held if each.offset < self._released]
        del self._held[: len(ready)]
        return Piece(new, ready)

    def _finish(self) -> Piece:
        last = self._release(self._text.finish())
        self.finished, self._reply.finish_reason = True, "stop" if self._row.ended or self._text.stopped else "length"
        return last if self._text.stopped else Piece(last.text, last.logprobs + self._held)

    def _prompt_logprobs(self) -> list[Logprob]:
        if not self.scores_prompt:
            return []
        decoder, offset, placed = codecs.getincrementaldecoder("utf-8")("replace"), 0, []
        for each in self._of_prompt[len(self._reply.prompt) - len(self._reply.given) :]:
            placed.append(each._replace(offset=offset))
            offset += len(decoder.decode(self._engine.spelling(each.token)))
        return placed

    def _logprobs(self, logits: Tensor, tokens: list[int], offset: int) -> list[Logprob]:
        """`logits` are (T, V), from the position before each token."""
        if self._options.logprobs is None:
            return []
        logprobs = logits.log_softmax(-1)
        own, (values, ids) = logprobs[range(len(tokens)), tokens].tolist(), logprobs.topk(self._options.logprobs)
        tops = [dict(zip(*row, strict=True)) for row in zip(ids.tolist(), values.tolist(), strict=True)]
        return [Logprob(token, offset, value, top) for token, value, top in zip(tokens, own, tops, strict=True)]


@torch.inference_mode()
def next_logits(model: GPT, drafts: Sequence[Draft]) -> Tensor:
    """One pass, (B, T, V): for one draft, or for several that have read their prompts."""
    hidden = read(model, [draft.next_tokens() for draft in drafts], [draft.cache for draft in drafts])
    return model.logits(hidden if drafts[0].scores_prompt else hidden[:, -1:])


@dataclass(frozen=True)
class Engine:
    name: str
    model: GPT
    tokenizer: Tokenizer
    is_chat_model: bool

    def chat(self, messages: list[Message], sampling: Sampling, options: Options = PLAIN) -> Reply:
        """Raises ValueError for messages that cannot be answered."""
        if isinstance(messages, list):
            messages = [each | {"role": "system"} if _is_the_developers(each) else each for each in messages]
        turns = checked(messages)
        if turns[-1]["role"] != "user":
            raise ValueError("the last message must be the user's")
        contents = [turn["content"] for turn in turns]
        texts = [each if isinstance(each, str) else "".join(part["text"] for part in each) for each in contents]
        self._check_size(sum(map(len, texts)) // CHARS_PER_TOKEN_AT_MOST)
        if self.is_chat_model:
            return self.complete(render_prompt(self.tokenizer, turns), sampling, options)
        # A base model has never seen the chat tokens, but it can continue a transcript.
        lines = [f"{turn['role'].title()}: {text.strip()}\n" for turn, text in zip(turns, texts, strict=True)]
        tokens = self.tokenizer.encode("".join(lines) + "Assistant:")
        return self.complete(tokens, sampling, replace(options, stops=[*options.stops, "\nUser:"]))

    def complete(self, given: str | list[int], sampling: Sampling, options: Options = PLAIN) -> Reply:
        """The model has never seen a row that starts without BOS, so token ids that lack one get it, as text does."""
        if isinstance(given, str):
            self._check_size(len(given) // CHARS_PER_TOKEN_AT_MOST)
            given = self.encode(given)
        prompt = given if given[:1] == [self.tokenizer.bos] else [self.tokenizer.bos, *given]
        self._check_size(len(prompt))
        room = max(self.model.config.context - len(prompt), 1)  # the last position still predicts a token
        return Reply(self, prompt, given, replace(sampling, max_tokens=min(sampling.max_tokens, room)), options)

    def encode(self, prompt: str) -> list[int]:
        """A raw prompt may come from a chat template, so here the name of a special token is that token."""
        special, tokens = self.tokenizer.special, list[int]()
        whole = prompt.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        for part in filter(None, re.split(f"({'|'.join(map(re.escape, special))})", whole)):
            text = part.replace(f"<{BREAK}|", "<|")
            tokens += [special[part]] if part in special else self.tokenizer.encode_to_array(text).tolist()
        return tokens

    def spelling(self, token: int) -> bytes:
        """A special token is spelt by its name."""
        ordinary = self.tokenizer.tokens
        return ordinary[token] if token < len(ordinary) else self.tokenizer.decode([token]).encode()

    def _check_size(self, tokens: int) -> None:
        if tokens > self.model.config.context:
            raise ContextFull(f"this overflows the model's context of {self.model.config.context} tokens; shorten it")


def _is_the_developers(message: object) -> bool:
    """OpenAI's newer name for a system message."""
    return isinstance(message, dict) and message.get("role") == "developer"
