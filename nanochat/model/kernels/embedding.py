"""An embedding's gradient, added straight into `weight.grad`, with no temporary of the table's size.

Positions are sorted by token, and each token's are summed in float32 in that order. Atomic adds would be simpler, but
they round to bf16 at every term, which loses most of a frequent token's gradient, and their order is not fixed.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from nanochat.model.kernels.product import dot

TILE_POSITIONS, TILE_COLUMNS = 32, 128


def definition(embedding: Any, tokens: Tensor) -> Tensor:
    return F.embedding(tokens, embedding.weight)


def fused(embedding: Any, tokens: Tensor) -> Tensor:
    return _Lookup.apply(tokens, embedding.weight)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(tokens)
        ctx.weight = weight
        return F.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        add_rows(gradient_of(ctx.weight), ctx.saved_tensors[0].flatten(), grad.flatten(0, -2))
        return None, None


def gradient_of(weight: Tensor) -> Tensor:
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


def add_rows(table: Tensor, tokens: Tensor, rows: Tensor) -> None:
    """table[tokens[i]] += rows[i]"""
    in_order, order = tokens.int().sort(stable=True)
    run_ends = torch.searchsorted(in_order, in_order, right=True, out_int32=True)
    grid = triton.cdiv(len(tokens), TILE_POSITIONS), triton.cdiv(table.size(1), TILE_COLUMNS)
    sizes = len(tokens), table.size(1), TILE_POSITIONS, TILE_COLUMNS
    _add_rows[grid](table, rows.contiguous(), in_order, order, run_ends, *sizes)


@triton.jit
def _add_rows(
    table: tl.tensor,
    rows: tl.tensor,
    in_order: tl.tensor,
    order: tl.tensor,
    run_ends: tl.tensor,
    count: int,
    WIDTH: tl.constexpr,
    POSITIONS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program owns the tokens whose runs begin among its positions, and follows the last of them to its end."""
    start = tl.program_id(0) * POSITIONS
    own = start + tl.arange(0, POSITIONS)
    tokens = tl.load(in_order + own, own < count, -1)
    begins = (own < count) & (tokens != tl.load(in_order + own - 1, (own > 0) & (own < count), -1))
    end = tl.max(tl.load(run_ends + own, begins, 0))
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]

    totals = tl.zeros((POSITIONS, COLUMNS), tl.float32)
    while start < end:
        places = start + tl.arange(0, POSITIONS)
        same = tokens[:, None] == tl.load(in_order + places, places < end, -2)[None, :]
        positions = tl.load(order + places, places < end, 0)[:, None]
        terms = tl.load(rows + positions * WIDTH + columns, (places < end)[:, None] & (columns < WIDTH), 0.0)
        totals = dot(tl.where(same, 1.0, 0.0).to(terms.dtype), terms, totals)  # sums each token's terms
        start += POSITIONS

    at, mask = table + tokens.to(tl.int64)[:, None] * WIDTH + columns, begins[:, None] & (columns < WIDTH)
    tl.store(at, tl.load(at, mask, 0.0).to(tl.float32) + totals, mask)
