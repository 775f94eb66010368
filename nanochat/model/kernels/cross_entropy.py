"""The head's product with the soft cap and the softmax inside it, so that the logits themselves are never written.

What is written is their gradient, short of two things that need a whole row: the target's own entry, and the division
by the row's total. The first is filled in afterwards. The second is one factor for each position, so it is applied to
the head's narrow input and that input's gradient. The `definition` is that of `chunked_loss.py`.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from nanochat.model import fp8, loss, sampled_softmax
from nanochat.model.kernels import chunked_loss
from nanochat.model.kernels.embedding import gradient_of
from nanochat.model.kernels.product import COLUMNS, HALF, INTERPRETED, corner, halves, launch, multiply, tiled
from nanochat.model.kernels.quantize import E5M2, Matrix, quantize, quantized, times


def fused(model: Any, hidden: Tensor, targets: Tensor, ids: Tensor | None = None) -> Tensor:
    if ids is not None:
        targets = sampled_softmax.among(ids, targets)
    head, vocab_size = model.head.weight, model.config.vocab_size if ids is None else len(ids)
    return _Loss.apply(hidden.flatten(0, 1), head, targets.flatten(), ids, vocab_size, model.fp8 and fp8.suits(head))


class _Loss(torch.autograd.Function):
    """The head's gradient goes straight into `weight.grad`, so that sampled softmax touches only its own rows."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, ids: Tensor | None, vocab_size: int, in_fp8: bool
    ) -> Tensor:
        head = (weight if ids is None else weight.index_select(0, ids)).to(hidden.dtype)
        if missing := -len(head) % fp8.ALIGNMENT:
            head = F.pad(head, (0, 0, 0, missing))
        ctx.weight, ctx.ids, ctx.in_fp8, ctx.dtype = weight, ids, in_fp8, hidden.dtype
        if in_fp8:
            x, w = quantized(hidden), quantized(head)
            losses, grad, factors = score(x.values, w.values, x.scale * w.scale, targets, vocab_size, hidden.dtype)
            ctx.save_for_backward(*x, *w, *quantize(grad, factors, E5M2))
        else:
            losses, grad, factors = score(hidden, head, None, targets, vocab_size, hidden.dtype)
            ctx.save_for_backward(hidden, head, grad, factors[:, None])
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.in_fp8:
            x, w, g = (Matrix(*(*ctx.saved_tensors, scale)[at : at + 3]) for at in (0, 3, 6))
            hidden_grad, head_grad = times(g, w, ctx.dtype), times(g.T, x, ctx.dtype)
        else:
            hidden, head, grad, factors = ctx.saved_tensors
            factors = factors * scale
            hidden_grad, head_grad = (grad @ head).mul_(factors), grad.T @ chunked_loss.scaled(hidden, factors)
        if ctx.ids is None:
            gradient_of(ctx.weight).add_(head_grad)
        else:  # the ids differ, so the order of the additions cannot matter
            gradient_of(ctx.weight).index_add_(0, ctx.ids, head_grad[: len(ctx.ids)].to(ctx.weight.dtype))
        return hidden_grad, None, None, None, None, None


def score(
    x: Tensor, head: Tensor, scale: Tensor | None, targets: Tensor, vocab_size: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """The losses (N,), and their gradient with respect to scale * x @ head.T as two factors: (N, V) and (N,)."""
    grad, cap = x.new_empty(len(x), len(head), dtype=dtype), float(loss.SOFT_CAP)
    sums = x.new_empty(triton.cdiv(len(head), COLUMNS.value), len(x), dtype=torch.float32)
    launch(_score, x, head, grad, sums, targets.contiguous(), scale, vocab_size, cap)

    counts, index, others = targets != loss.IGNORE, targets.clamp_min(0)[:, None], sums.sum(0)
    squashed = grad.gather(1, index)[:, 0].float().div(cap).tanh()
    total = others + (cap * squashed).exp()
    grad.scatter_(1, index, (others * (squashed.square() - 1)).to(dtype)[:, None])
    return (total.log() - cap * squashed) * counts, grad, counts / total


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        result = 2 * tl.sigmoid(2 * x) - 1
    else:  # one instruction, good to 11 bits; the plain code's logits have 8
        result = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    return result


@triton.jit
def _score(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    targets: tl.tensor,
    scale: tl.tensor,
    VOCAB: tl.constexpr,
    CAP: tl.constexpr,
    positions: int,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROUNDS: tl.constexpr,
    GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    """A target is left out of its tile's sum, and its place gets its uncapped logit."""
    factor = 1.0 if scale is None else tl.load(scale)
    x, weight = tiled(x, positions, INPUTS, ROWS, DEPTH), tiled(weight, OUTPUTS, INPUTS, COLUMNS, DEPTH)
    out = tiled(out, positions, OUTPUTS, ROWS, HALF)
    for turn in tl.range(ROUNDS, flatten=True):
        row, column = corner(x, turn, GROUP, OUTPUTS)
        parts = halves(multiply(x, weight, row, column, INPUTS))
        rows = row + tl.arange(0, ROWS)
        target = tl.load(targets + rows, rows < positions, 0).to(tl.int32)[:, None]
        total = tl.zeros((ROWS,), tl.float32)
        for half in tl.static_range(2):
            at, columns = column + half * HALF, tl.arange(0, HALF)[None, :]
            is_target, squashed = columns == target - at, _tanh(parts[half] * (factor / CAP))
            weights = tl.where(is_target, 0.0, tl.exp2(squashed * (CAP * 1.4426950408889634)))
            if VOCAB % COLUMNS.value:
                weights = tl.where(columns < VOCAB - at, weights, 0.0)
            total += tl.sum(weights, 1)
            result = tl.where(is_target, parts[half] * factor, weights * (1 - squashed * squashed))
            out.store([row, at], result.to(out.dtype))
        tl.store(sums + column // COLUMNS * positions + rows, total, rows < positions)
