"""Continuing prompts."""

from collections.abc import Sequence

import torch
from torch.nn.utils.rnn import pad_sequence

from nanochat.model.cache import KVCache
from nanochat.model.gpt import GPT


@torch.no_grad()
def greedy(model: GPT, prompts: Sequence[Sequence[int]], count: int) -> list[list[int]]:
    """The `count` likeliest tokens, one after another, for each prompt."""
    lengths = torch.tensor([len(prompt) for prompt in prompts], device=model.device)
    tokens = pad_sequence([torch.tensor(prompt) for prompt in prompts], batch_first=True).to(model.device)
    cache = KVCache(len(prompts), tokens.size(1) + count, model.device)
    with torch.compiler.set_stance("force_eager"):  # each new shape would compile again
        hidden = model(tokens, cache, lengths)[torch.arange(len(prompts)), lengths - 1, None]
        chosen = [model.logits(hidden).argmax(-1)]
        while len(chosen) < count:
            chosen.append(model.logits(model(chosen[-1], cache)).argmax(-1))
    return torch.cat(chosen, dim=1).tolist()
