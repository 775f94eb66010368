"""Continuing prompts: in a batch, a token at a time, with the KV cache."""

import codecs
import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nanochat.config import Sampling
from nanochat.model.cache import KVCache
from nanochat.model.gpt import GPT
from nanochat.text.calculator import calculate
from nanochat.text.tokenizer import Tokenizer


@torch.no_grad()
def complete(
    model: GPT, prompts: Sequence[Sequence[int]], sampling: Sampling, tokenizer: Tokenizer | None = None
) -> list[list[int]]:
    """With a tokenizer, calculator calls are answered and rows can end."""
    sizes = [len(prompt) for prompt in prompts]
    lengths = torch.tensor(sizes, device=model.device) if len(set(sizes)) > 1 else None
    tokens = pad_sequence([torch.tensor(prompt) for prompt in prompts], batch_first=True).to(model.device)
    cache = KVCache(len(prompts), tokens.size(1) + sampling.max_tokens, model.device)
    rows, generator = [Row(tokenizer) for _ in prompts], generator_for(sampling, model.device)
    for _ in range(sampling.max_tokens):
        with torch.compiler.set_stance("force_eager"):  # each new shape would compile again
            hidden = model(tokens, cache, lengths)
        last = hidden[:, -1] if lengths is None else hidden[torch.arange(len(prompts)), lengths - 1]
        drawn = choose(model.logits(last), sampling, generator).tolist()
        chosen = [row.take(token) for row, token in zip(rows, drawn, strict=True)]
        if all(row.ended for row in rows):
            break
        tokens, lengths = torch.tensor(chosen, device=model.device)[:, None], None
    return [row.tokens for row in rows]


def greedy(model: GPT, prompts: Sequence[Sequence[int]], count: int) -> list[list[int]]:
    """Exactly `count` likeliest tokens for each prompt."""
    return complete(model, prompts, Sampling(temperature=0, max_tokens=count))


def generator_for(sampling: Sampling, device: torch.device) -> torch.Generator:
    generator = torch.Generator(device)
    generator.seed() if sampling.seed is None else generator.manual_seed(sampling.seed)
    return generator


def choose(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> Tensor:
    """(B, V) -> (B,)."""
    if sampling.temperature < 1e-5:
        return logits.argmax(-1)
    logits, ids = logits.topk(min(sampling.top_k or logits.size(-1), logits.size(-1)))
    chances = (logits / sampling.temperature).softmax(-1)
    if sampling.top_p < 1:
        chances = chances * (chances.cumsum(-1) - chances < max(sampling.top_p, 1e-9))  # the first always stays
    return ids.gather(1, torch.multinomial(chances, 1, generator=generator))[:, 0]


class Row:
    """What follows one prompt, up to the token that ends the turn or document."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer, self.ended = tokenizer, False
        self.tokens: list[int] = []
        self._call: list[int] | None = None
        self._forced: deque[int] = deque()

    def take(self, drawn: int) -> int:
        token = drawn if self._tokenizer is None else self._with_calls(drawn, self._tokenizer)
        if not self.ended:
            self.tokens.append(token)
        return token

    def _with_calls(self, drawn: int, tokenizer: Tokenizer) -> int:
        token, special = self._forced.popleft() if self._forced else drawn, tokenizer.special
        self.ended |= token in (tokenizer.bos, special["<|assistant_end|>"])
        if token == special["<|python_start|>"]:
            self._call = []
        elif token == special["<|python_end|>"] and self._call is not None:
            result, self._call = calculate(tokenizer.decode(self._call)), None
            if result is not None:
                self._forced += [special["<|output_start|>"], *tokenizer.encode(result), special["<|output_end|>"]]
        elif self._call is not None:
            self._call.append(token)
        return token


@dataclass
class TextStream:
    """Tokens to text, never splitting a character, and ending before a stop string. A call shows as `<<6*7=42>>`."""

    tokenizer: Tokenizer
    stops: Sequence[str] = ()
    stopped: bool = False
    length: int = 0  # of the text so far, with any that is held back or cut off

    def __post_init__(self) -> None:
        self._decoder, self._held, self._in_call = codecs.getincrementaldecoder("utf-8")("replace"), "", False
        self._names = {token: name for name, token in self.tokenizer.special.items()}

    def add(self, token: int) -> str:
        name = self._names.get(token)
        closing = b">>" if self._in_call and name != "<|output_start|>" else b""  # a call that got no answer
        self._in_call = name == "<|python_end|>"
        marks = {"<|python_start|>": b"<<", "<|output_start|>": b"=", "<|output_end|>": b">>"}
        return self._release(closing + (marks.get(name, b"") if name else self.tokenizer.tokens[token]), final=False)

    def finish(self) -> str:
        return self._release(b">>" * self._in_call, final=True)

    def _release(self, data: bytes, final: bool) -> str:
        if self.stopped:
            return ""
        text = self._held + self._decoder.decode(data, final)
        self.length += len(text) - len(self._held)
        if found := [at for stop in self.stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        # Hold back an ending that may yet grow into a stop string.
        may_start = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self.stops))
        keep = len(text) if final else next(itertools.chain(may_start, [len(text)]))
        self._held = text[keep:]
        return text[:keep]
