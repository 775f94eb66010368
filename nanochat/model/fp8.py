"""A linear map in FP8 with one scale a tensor: e4m3 for inputs and weights, e5m2 for gradients."""

from typing import Any

import torch
from torch import Tensor

ALIGNMENT = 16  # of every dimension of a product, on CUDA
SMALLEST_SIDE = 128  # below this, scaling costs more than the product saves


def suits(weight: Tensor) -> bool:
    return all(side % ALIGNMENT == 0 and side >= SMALLEST_SIDE for side in weight.shape)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return _Linear.apply(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])


def _quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The FP8 values, and what to multiply them by to get x back."""
    largest = torch.finfo(dtype).max
    scale = x.abs().amax().float().clamp_min(1e-12) / largest
    return (x.float() / scale).clamp(-largest, largest).to(dtype), scale


def product(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype, fast: bool = False) -> Tensor:
    """CUDA takes only a row-major left side and a column-major right side."""
    return torch._scaled_mm(a.contiguous(), b.T.contiguous().T, a_scale, b_scale, out_dtype=dtype, use_fast_accum=fast)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        (x8, x_scale), (w8, w_scale) = _quantize(x, torch.float8_e4m3fn), _quantize(weight, torch.float8_e4m3fn)
        ctx.save_for_backward(x8, x_scale, w8, w_scale)
        return product(x8, x_scale, w8.T, w_scale, x.dtype, fast=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x8, x_scale, w8, w_scale = ctx.saved_tensors
        g8, g_scale = _quantize(grad, torch.float8_e5m2)
        return product(g8, g_scale, w8, w_scale, grad.dtype), product(g8.T, g_scale, x8, x_scale, grad.dtype).float()
