"""The output head, soft cap and cross-entropy.

`capped_logits` is the definition. `HeadLoss` gives its cross-entropy a chunk of positions at a time, so that the
full (positions, vocabulary) logits never exist. Change one and you must change the other; a test compares them.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

SOFT_CAP = 15.0
IGNORE = -1  # a target that does not count
CHUNK_LOGITS = {"cpu": 2**22, "other": 2**29}  # a CPU wants its cache; a GPU wants large products
MIN_CHUNK_ROWS = 512  # below this, adding up the head's gradient outweighs computing it


def capped_logits(hidden: Tensor, head: Tensor, vocab_size: int) -> Tensor:
    logits = F.linear(hidden, head.to(hidden.dtype))[..., :vocab_size].float()
    return SOFT_CAP * torch.tanh(logits / SOFT_CAP)


def score_chunk(raw: Tensor, targets: Tensor, vocab_size: int, with_grad: bool) -> tuple[Tensor, Tensor | None]:
    """Uncapped logits (N, padded vocabulary) -> losses (N,), and their gradient with respect to those logits."""
    counts, index = (targets != IGNORE)[:, None], targets.clamp_min(0)[:, None]
    squashed, target_squashed = _squash(raw), _squash(raw.gather(1, index))
    weights = (SOFT_CAP * squashed).exp_()  # the cap keeps this in range, so no maximum is subtracted
    if vocab_size < raw.size(1):
        weights = weights * (torch.arange(raw.size(1), device=raw.device) < vocab_size)
    total = weights.sum(dim=1, keepdim=True)
    losses = (total.log() - SOFT_CAP * target_squashed) * counts
    if not with_grad:
        return losses[:, 0], None
    grad = weights.mul_(counts / total).mul_(1 - squashed.square_()).to(raw.dtype)
    target_grad = ((-losses).exp() - 1) * (1 - target_squashed.square()) * counts
    return losses[:, 0], grad.scatter_(1, index, target_grad.to(raw.dtype))


def _squash(raw: Tensor) -> Tensor:
    """tanh(raw / cap), by way of exp, which is several times as fast on a CPU."""
    return (raw.float() * (2 / SOFT_CAP)).sigmoid_().mul_(2).sub_(1)


class HeadLoss:
    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.score_chunk: Callable[..., tuple[Tensor, Any]] = score_chunk

    @torch.no_grad()
    def each(self, hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
        """Nats for each target, zero where it is ignored: (N, C), (N,) -> (N,)."""
        head = head.to(hidden.dtype)
        chunks = _chunks(hidden, head, targets)
        return torch.cat([self.score_chunk(h @ head.T, t, self.vocab_size, False)[0] for h, t in chunks])

    def total(self, hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
        """The sum of `each`, for training."""
        return _SummedLoss.apply(hidden, head, targets, self.score_chunk, self.vocab_size)


class _SummedLoss(torch.autograd.Function):
    """Takes each chunk's gradients during the forward pass, while its logits are at hand."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, score: Any, vocab_size: int) -> Tensor:
        head_grad, head = torch.zeros_like(head), head.to(hidden.dtype)
        losses, hidden_grads = [], []
        for h, t in _chunks(hidden, head, targets):
            chunk_losses, grad = score(h @ head.T, t, vocab_size, True)
            losses.append(chunk_losses)
            hidden_grads.append(grad @ head)
            head_grad += grad.T @ h
        ctx.save_for_backward(torch.cat(hidden_grads), head_grad)
        return torch.cat(losses).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, head_grad = ctx.saved_tensors
        return (hidden_grad.float() * scale).to(hidden_grad.dtype), head_grad * scale, None, None, None


def _chunks(hidden: Tensor, head: Tensor, targets: Tensor) -> list[tuple[Tensor, Tensor]]:
    rows = max(CHUNK_LOGITS.get(hidden.device.type, CHUNK_LOGITS["other"]) // head.size(0), MIN_CHUNK_ROWS)
    return list(zip(hidden.split(rows), targets.split(rows), strict=True))
