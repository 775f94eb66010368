"""The key offset (modded-nanogpt): half of each key describes the token before, so a layer can find what came next."""

import torch
from torch import Tensor

from nanochat.model.attention import Kernel
from nanochat.model.cache import KVCache


def stop_the_slow_half(speeds: Tensor) -> Tensor:
    """Channels that do not turn say nothing of position, so they can move to another."""
    return speeds * (torch.arange(len(speeds), device=speeds.device) < len(speeds) // 2)


def shifted(x: Tensor, first: Tensor | float) -> Tensor:
    """x (B, T, ...) one position later. Unlike a concatenation, it compiles into the kernel that reads it."""
    is_later = torch.arange(x.size(1), device=x.device) > 0
    return torch.where(is_later.view(-1, *[1] * (x.ndim - 2)), x.roll(1, dims=1), first)


def with_offset(
    attend: Kernel, cache: KVCache | None, name: str, q: Tensor, k: Tensor, v: Tensor, window: int
) -> Tensor:
    before = cache.extend(name, k, k[:, :1])[:, :-1] if cache else shifted(k, k)  # the first keeps its own
    pairs = k.size(-1) // 2
    is_still = torch.arange(2 * pairs, device=k.device) % pairs >= pairs // 2
    return attend(q, torch.where(is_still, before, k), v, window)
