"""The head, soft cap and cross-entropy a chunk of positions at a time, so that all the logits never exist together.

It needs no Triton, and serves wherever the kernel in `cross_entropy.py` does not.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanochat.model import loss, sampled_softmax

LARGEST_CAP = 60  # the cap keeps exp() within float32, so that no maximum has to be subtracted

# Uncapped logits (N, padded vocabulary), targets (N,) and the vocabulary's size -> the losses (N,), and their gradient
# with respect to those logits as two factors: (N, padded vocabulary) and, in float32, (N, 1).
Score = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor, Tensor]]


def definition(model: Any, hidden: Tensor, targets: Tensor) -> Tensor:
    if loss.SOFT_CAP > LARGEST_CAP:
        raise ValueError(f"it needs a SOFT_CAP of at most {LARGEST_CAP}")
    raw = F.linear(hidden.flatten(0, 1), model.head.weight.to(hidden.dtype))[..., : model.config.vocab_size].float()
    logits = loss.SOFT_CAP * torch.tanh(raw / loss.SOFT_CAP)
    return F.cross_entropy(logits, targets.flatten(), ignore_index=loss.IGNORE, reduction="none").sum()


def score_chunk(raw: Tensor, targets: Tensor, vocab_size: int) -> tuple[Tensor, Tensor, Tensor]:
    counts, index = (targets != loss.IGNORE)[:, None], targets.clamp_min(0)[:, None]
    squashed, target_squashed = _squash(raw), _squash(raw.gather(1, index))
    weights = (loss.SOFT_CAP * squashed).exp_()
    if vocab_size < raw.size(1):
        weights = weights * (torch.arange(raw.size(1), device=raw.device) < vocab_size)
    total = weights.sum(dim=1, keepdim=True)
    losses = (total.log() - loss.SOFT_CAP * target_squashed) * counts
    grad = weights.mul_(1 / total).mul_(1 - squashed.square_()).to(raw.dtype)
    target_grad = ((-losses).exp() - 1) * (1 - target_squashed.square())
    return losses[:, 0], grad.scatter_(1, index, target_grad.to(raw.dtype)), counts.float()


def _squash(raw: Tensor) -> Tensor:
    """tanh(raw / cap), by way of exp, which is several times as fast on a CPU."""
    return (raw.float() * (2 / loss.SOFT_CAP)).sigmoid_().mul_(2).sub_(1)


def fused(model: Any, hidden: Tensor, targets: Tensor, ids: Tensor | None = None, score: Score = score_chunk) -> Tensor:
    head, vocab_size = model.head.weight, model.config.vocab_size
    if ids is not None:
        head, targets, vocab_size = head.index_select(0, ids), sampled_softmax.among(ids, targets), len(ids)
    return _SummedLoss.apply(hidden.flatten(0, 1), head, targets.flatten(), score, vocab_size)


class _SummedLoss(torch.autograd.Function):
    """Takes each chunk's gradients during the forward pass, while its logits are at hand."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, score: Score, vocab_size: int) -> Tensor:
        hidden_grad, head_grad, head = hidden.new_empty(hidden.shape), torch.zeros_like(head), head.to(hidden.dtype)
        size, losses, factors = loss.chunk_positions(head), [], []
        for h, t, h_grad in zip(hidden.split(size), targets.split(size), hidden_grad.split(size), strict=True):
            chunk_losses, grad, factor = score(h @ head.T, t, vocab_size)
            torch.mm(grad, head, out=h_grad)
            head_grad += grad.T @ scaled(h, factor)
            losses.append(chunk_losses)
            factors.append(factor)
        ctx.save_for_backward(hidden_grad, torch.cat(factors), head_grad)
        return torch.cat(losses).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, factors, head_grad = ctx.saved_tensors
        return scaled(hidden_grad, factors * scale), head_grad * scale, None, None, None


def scaled(x: Tensor, factors: Tensor) -> Tensor:
    """Multiplied in float32 and rounded once, with no float32 copy on a GPU."""
    return torch.mul(x, factors, out=torch.empty_like(x))
