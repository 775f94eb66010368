"""FP8 for the kernels: e4m3 for inputs and weights, and e5m2 for gradients.

A matrix is scaled by its longest row, not by its largest value. That also bounds its products with other rows, so a
kernel can write one in FP8 without a pass to find its size, and without a history of sizes that a resume would need.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanochat.model import fp8
from nanochat.model.kernels.product import INTERPRETED

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
TILE = 64


class Matrix(NamedTuple):
    """In both layouts, since an FP8 product wants each operand contiguous along the side that it sums over."""

    values: Tensor
    transposed: Tensor
    bound: Tensor  # what the format's largest number stands for

    @property
    def T(self) -> "Matrix":
        return Matrix(self.transposed, self.values, self.bound)

    @property
    def scale(self) -> Tensor:
        return self.bound / torch.finfo(self.values.dtype).max


def lengths(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=1, dtype=torch.float32).clamp_min(1e-12)


def quantized(x: Tensor, dtype: torch.dtype = E4M3, factors: Tensor | float = 1.0) -> Matrix:
    """x, with each row times its factor."""
    bound = (lengths(x) * factors).amax()
    values, transposed = quantize(x, factors / bound, dtype)
    return Matrix(values, transposed, bound)


def unit_rows(x: Tensor) -> tuple[Matrix, Tensor]:
    """x with each row divided by its length, and those (N, 1). This compiles into the kernel that makes x."""
    length, largest = lengths(x)[:, None], torch.finfo(E4M3).max
    values = (x * (largest / length)).to(E4M3)
    return Matrix(values, quantize(values, length.new_tensor(1 / largest), E4M3)[0], length.new_ones(())), length


def times(a: Matrix, b: Matrix, dtype: torch.dtype, fast: bool = False) -> Tensor:
    return fp8.product(a.values, a.scale, b.transposed.T, b.scale, dtype, fast)


@torch.library.custom_op("nanochat::quantize", mutates_args=())
def quantize(x: Tensor, factors: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """Both layouts of x * factors, in which the format's largest number stands for 1. One factor, or one a row.

    If x is in FP8 already, only the transposed layout is made.
    """
    outputs, tiles = _layouts(x, factors, dtype), triton.cdiv(len(x), TILE) * triton.cdiv(x.size(1), TILE)
    sizes = *x.shape, factors.ndim, torch.finfo(dtype).max, TILE
    _quantize[(tiles,)](x.contiguous(), factors, *[None, *outputs][-2:], *sizes)
    return outputs


@quantize.register_fake
def _layouts(x: Tensor, factors: Tensor, dtype: torch.dtype) -> list[Tensor]:
    return [x.new_empty(shape, dtype=dtype) for shape in (x.shape, x.shape[::-1])[x.dtype == dtype :]]


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A GPU rounds to the nearest, and saturates. The interpreter does neither for FP8, so it is done beforehand."""
    if INTERPRETED and dtype.primitive_bitwidth == 8:
        LARGEST: tl.constexpr = 448.0 if dtype == tl.float8e4nv else 57344.0
        x = tl.clamp(x, -LARGEST, LARGEST)
        exponent = tl.floor(tl.log2(tl.maximum(tl.abs(x), 2.0 ** (1 - dtype.exponent_bias))))
        step = tl.exp2(exponent - dtype.fp_mantissa_width)
        x = tl.floor(x / step + 0.5) * step
    return x.to(dtype)


@triton.jit
def _quantize(
    x: tl.tensor,
    factors: tl.tensor,
    values: tl.tensor,
    transposed: tl.tensor,
    count: int,
    WIDTH: tl.constexpr,
    BY_ROW: tl.constexpr,
    LARGEST: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (WIDTH + TILE - 1) // TILE
    rows = (tl.program_id(0) // ACROSS * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    columns = (tl.program_id(0) % ACROSS * TILE + tl.arange(0, TILE)).to(tl.int64)[None, :]
    mask = (rows < count) & (columns < WIDTH)
    factor = tl.load(factors + rows * BY_ROW, rows < count, 0.0) * LARGEST
    tile = rounded(tl.load(x + rows * WIDTH + columns, mask, 0.0).to(tl.float32) * factor, transposed.dtype.element_ty)
    if values is not None:
        tl.store(values + rows * WIDTH + columns, tile, mask)
    tl.store(transposed + columns * count + rows, tile, mask)
