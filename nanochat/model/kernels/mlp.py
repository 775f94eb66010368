"""The MLP with ReLU² inside its products, so that the wide activations are written once and never rewritten.

The idea is modded-nanogpt's. Only relu(z)² is kept for the backward pass, whose slope 2 relu(z) is twice its root.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from nanochat.model.kernels.product import COLUMNS, HALF, corner, halves, launch, multiply, prefetch, tiled
from nanochat.model.kernels.quantize import E4M3, E5M2, Matrix, lengths, quantized, rounded, times, unit_rows

LARGEST_E4M3 = torch.finfo(E4M3).max


def definition(mlp: Any, h: Tensor) -> Tensor:
    squared = F.relu(F.linear(h, mlp.up.weight.to(h.dtype))).square()
    return F.linear(squared, mlp.down.weight.to(h.dtype))


def fused(mlp: Any, h: Tensor) -> Tensor:
    up, down, function = mlp.up.weight, mlp.down.weight, _MLPInFP8 if mlp.up.fp8 else _MLP
    if mlp.up.fp8:  # ReLU² lets a row's length move past it, so that no neuron's size crowds out the others'
        length = lengths(up.detach())
        up, down = up / length[:, None], down * length.square()
    return function.apply(h.flatten(0, -2), up.to(h.dtype), down.to(h.dtype)).unflatten(0, h.shape[:-1])


class _MLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor, up: Tensor, down: Tensor) -> Tensor:
        (squared,) = relu2_product(h, up, None, 1.0)
        ctx.save_for_backward(h, up, down, squared)
        return squared @ down.T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        h, up, down, squared = ctx.saved_tensors
        (z_grad,) = relu2_product(grad, down.T.contiguous(), squared, 2.0)
        return z_grad @ up, z_grad.T @ h, grad.T @ squared


class _MLPInFP8(torch.autograd.Function):
    """The same steps, with the positions' lengths moved too.

    Each factor takes the largest possible result to its format's largest number.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, up_weight: Tensor, down_weight: Tensor) -> Tensor:
        (h, length), up, down = unit_rows(x), quantized(up_weight), quantized(down_weight.T).T
        values, transposed = relu2_product(h.values, up.values, None, LARGEST_E4M3**-3)
        squared = Matrix(values, transposed, up.bound.square())
        ctx.save_for_backward(*h, *up, *down, *squared, length)
        return (times(squared, down.T, x.dtype, fast=True) * length.square()).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, y_grad: Tensor) -> tuple[Tensor, ...]:
        h, up, down, squared = (Matrix(*ctx.saved_tensors[at : at + 3]) for at in (0, 3, 6, 9))
        length, dtype = ctx.saved_tensors[-1], y_grad.dtype
        grad = quantized(y_grad, E5M2, length[:, 0].square())
        values, transposed = relu2_product(grad.values, down.transposed, squared.values, LARGEST_E4M3**-1.5)
        z_grad = Matrix(values, transposed, 2 * grad.bound * down.bound * up.bound)
        return (times(z_grad, up, dtype) / length).to(dtype), times(z_grad.T, h, dtype), times(grad.T, squared, dtype)


@torch.library.custom_op("nanochat::relu2_product", mutates_args=())
def relu2_product(x: Tensor, weight: Tensor, squared: Tensor | None, factor: float) -> list[Tensor]:
    """With p = x @ weight.T: factor * relu(p)² going forward, and factor * p * sqrt(squared) going backward."""
    outputs = _outputs(x, weight)
    launch(_relu2, x, weight, *[*outputs, None][:2], squared, factor)
    return outputs


@relu2_product.register_fake
def _outputs(x: Tensor, weight: Tensor, *_: Any) -> list[Tensor]:
    """In x's type; in FP8, with their transpose."""
    shapes = [(x.size(0), weight.size(0)), (weight.size(0), x.size(0))]
    return [x.new_empty(shape) for shape in (shapes if x.element_size() == 1 else shapes[:1])]


@triton.jit
def _relu2(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    transposed: tl.tensor,
    squared: tl.tensor,
    FACTOR: tl.constexpr,
    positions: int,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROUNDS: tl.constexpr,
    GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    x, weight = tiled(x, positions, INPUTS, ROWS, DEPTH), tiled(weight, OUTPUTS, INPUTS, COLUMNS, DEPTH)
    out = tiled(out, positions, OUTPUTS, ROWS, HALF)
    if squared is not None:
        kept = tiled(squared, positions, OUTPUTS, ROWS, HALF)
    if transposed is not None:
        transposed = tiled(transposed, OUTPUTS, positions, HALF, ROWS)
    for turn in tl.range(ROUNDS, flatten=True):
        row, column = corner(x, turn, GROUP, OUTPUTS)
        if squared is not None:
            prefetch(squared, x, row, column, OUTPUTS)
        parts = halves(multiply(x, weight, row, column, INPUTS))
        for half in tl.static_range(2):
            at = column + half * HALF
            if squared is None:
                positive = tl.maximum(parts[half], 0.0, propagate_nan=tl.PropagateNan.ALL)
                result = positive * positive
            else:
                result = parts[half] * tl.sqrt(kept.load([row, at]).to(tl.float32))
            result = rounded(FACTOR * result, out.dtype)
            out.store([row, at], result)
            if transposed is not None:
                transposed.store([at, row], result.T)
