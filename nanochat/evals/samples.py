"""Greedy continuations of fixed prompts, to see what a number cannot show."""

import itertools

from nanochat.generate import greedy
from nanochat.model.gpt import GPT
from nanochat.tokenizer import Tokenizer

PROMPTS = (
    "The capital of France is",
    "Water freezes at a temperature of",
    "The days of the week are Monday,",
    "Three plus four equals",
    "def fibonacci(n):",
)
TOKENS = 24


def sample(model: GPT, tokenizer: Tokenizer) -> list[dict[str, str]]:
    continuations = greedy(model, [[tokenizer.bos, *tokenizer.encode(prompt)] for prompt in PROMPTS], TOKENS)
    return [
        {"prompt": prompt, "text": tokenizer.decode(list(itertools.takewhile(lambda id_: id_ != tokenizer.bos, ids)))}
        for prompt, ids in zip(PROMPTS, continuations, strict=True)
    ]
