"""Hashed n-gram tables: a memory of pairs and triples of tokens, which costs bytes but next to no FLOPs.

The rows are narrow and a matrix widens them, as in nanochat's pull request 854. `ngram_update` in optim.py trains them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanochat.model.cache import KVCache

ORDERS = (2, 3)  # a layer has a table for each
MOST_COLUMNS = 64
BEFORE_THE_START = 2**20  # no token has this id
_PRIME = 2**31 - 1


class NGrams(nn.Module):
    weight: Tensor  # (tables, rows, columns). A buffer, so that it never has a gradient of its own size

    def __init__(self, layers: int, rows: int, width: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(layers * len(ORDERS), rows, min(width // 2, MOST_COLUMNS)))
        self.last_read: Tensor | None = None  # in training; the backward pass leaves the gradient on it

    @property
    def columns(self) -> int:
        """What one layer gets."""
        return len(ORDERS) * self.weight.size(2)

    def forward(self, tokens: Tensor, cache: KVCache | None = None) -> tuple[Tensor, ...]:
        """(B, T) -> for each layer (B, T, columns)."""
        tables, rows, _ = self.weight.shape
        index = self.index(tokens, cache) + rows * torch.arange(tables, device=tokens.device)
        read = F.embedding(index, self.weight.flatten(0, 1))
        if torch.is_grad_enabled():
            self.last_read = read.requires_grad_()
        return read.flatten(2).split(self.columns, dim=2)

    def index(self, tokens: Tensor, cache: KVCache | None = None) -> Tensor:
        """Each position's row in each table, (B, T, tables). Every table has multipliers of its own."""
        start = tokens.new_full((len(tokens), max(ORDERS) - 1), BEFORE_THE_START)
        padded = cache.extend("tokens", tokens, start) if cache else torch.cat([start, tokens], dim=1)
        table, back = (torch.arange(size, device=tokens.device) for size in (len(self.weight), max(ORDERS)))
        in_order = back[:, None] < ORDERS[0] + table % len(ORDERS)
        return self.hash(padded, ((3 * table + back[:, None] + 7) ** 3 * 2654435761 % _PRIME | 1) * in_order)

    def hash(self, padded: Tensor, multipliers: Tensor) -> Tensor:
        """The part that is compiled. The multipliers stay outside, where their products cannot be cut to 32 bits."""
        hashed, first = padded.new_zeros(()), len(multipliers) - 1
        for back, multiplier in enumerate(multipliers):
            hashed = hashed ^ (padded[:, first - back : padded.size(1) - back, None] + 1) * multiplier
        return hashed % _PRIME % self.weight.size(1)
