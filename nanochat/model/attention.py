"""Causal attention kernels. Each maps q, k, v of shape (B, T, heads, head_dim) to the shape of q.

Position i sees j where 0 <= i - j <= window. k and v may have fewer heads than q.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

Kernel = Callable[[Tensor, Tensor, Tensor, int], Tensor]


def sdpa(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
    """Runs anywhere. SDPA has no window, so each window of queries meets its own keys and those before, masked."""
    if window >= q.size(1) - 1:
        return masked_attention(q, k, v, None)
    positions = torch.arange(2 * window, device=q.device)
    band = visible(positions[window:], positions, window)
    qs, ks, vs = (x.split(window, dim=1) for x in (q, k, v))
    blocks = [masked_attention(qs[0], ks[0], vs[0], None)]
    for i in range(1, len(qs)):
        keys, values = (torch.cat(x[i - 1 : i + 1], dim=1) for x in (ks, vs))
        blocks.append(masked_attention(qs[i], keys, values, band[: qs[i].size(1), : keys.size(1)]))
    return torch.cat(blocks, dim=1)


def torch_flash(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
    """The windowed flash kernel built into torch: CUDA, Ampere and newer, 16-bit."""
    B, T, heads, _ = q.shape
    if k.size(2) < heads:  # torch 2.11 has no enable_gqa here
        k, v = (x.repeat_interleave(heads // x.size(2), dim=2) for x in (k, v))
    starts = torch.arange(0, (B + 1) * T, T, dtype=torch.int32, device=q.device)
    left = window if window < T - 1 else -1
    y = varlen_attn(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), starts, starts, T, T, window_size=(left, 0))
    assert isinstance(y, Tensor)
    return y.view(q.shape)


def cudnn(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
    """For full-context layers only."""
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION]):
        return masked_attention(q, k, v, None)


def flex_kernel(length: int, window: int, device: torch.device) -> Kernel:
    """FlexAttention for one length and window. It is fast only when compiled, and has no backward pass on a CPU."""
    blocks = create_block_mask(lambda b, h, i, j: (i >= j) & (i - j <= window), None, None, length, length, device)

    def flex(q: Tensor, k: Tensor, v: Tensor, _: int) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        y = flex_attention(q, k, v, block_mask=blocks, enable_gqa=k.size(1) < q.size(1))
        assert isinstance(y, Tensor)
        return y.transpose(1, 2)

    return flex


def by_window(prepared: dict[int, Kernel], length: int, q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
    """Kernels that are prepared for training at one length and window, and torch's flash kernel for all else."""
    is_prepared = torch.is_grad_enabled() and q.size(1) == length and min(window, length) in prepared
    return (prepared[min(window, length)] if is_prepared else torch_flash)(q, k, v, window)


def flash_package(flash_attn_func: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
    """flash-attn 2 or 3."""
    y = flash_attn_func(q, k, v, causal=True, window_size=(window, 0) if window < q.size(1) - 1 else (-1, -1))
    return y[0] if isinstance(y, tuple) else y  # early builds of 3 also return the log-sum-exp


def visible(queries: Tensor, keys: Tensor, window: int) -> Tensor:
    """The mask (..., queries, keys) for these positions."""
    distance = queries[..., :, None] - keys[..., None, :]
    return (distance >= 0) & (distance <= window)


def masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """SDPA in this module's layout; without a mask it is causal, and a lone query is the last."""
    causal = mask is None and q.size(1) > 1
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=k.size(1) < q.size(1))
    return y.transpose(1, 2)
