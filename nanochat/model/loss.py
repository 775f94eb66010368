"""The output head, soft cap and cross-entropy."""

import torch
import torch.nn.functional as F
from torch import Tensor

SOFT_CAP = 15.0
IGNORE = -1  # a target that does not count


def capped_logits(hidden: Tensor, head: Tensor, vocab_size: int) -> Tensor:
    logits = F.linear(hidden, head.to(hidden.dtype))[..., :vocab_size].float()
    return SOFT_CAP * torch.tanh(logits / SOFT_CAP)


def token_losses(hidden: Tensor, head: Tensor, targets: Tensor, vocab_size: int) -> Tensor:
    """Nats for each target, zero where it is ignored: (N, C), (N,) -> (N,)."""
    return F.cross_entropy(capped_logits(hidden, head, vocab_size), targets, ignore_index=IGNORE, reduction="none")
