"""x @ weight.T a tile at a time, for kernels that finish each tile while it is still in registers.

One program on each processor walks over the tiles, and loads its next while it finishes one. Tensor descriptors clip at
a tensor's edges, so they need no masks. Hopper serves them with its copy engine (TMA), and Ampere with plain loads.
"""

import math
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
COLUMNS, HALF = tl.constexpr(256), tl.constexpr(128)  # of a tile
WARPS, STAGES = 8, 3
ROWS_IN_CACHE = 16  # tiles of x that go past the weight together, so that a large weight is seldom read again


def card(x: Tensor) -> tuple[int, bool]:
    """Its processors, and whether each has Hopper's shared memory. The interpreter takes an H100's part."""
    if not x.is_cuda:
        return 132, True
    properties = torch.cuda.get_device_properties(x.device)
    return properties.multi_processor_count, properties.shared_memory_per_multiprocessor > 200_000


def launch(kernel: Any, x: Tensor, weight: Tensor, *arguments: Any) -> None:
    """The kernel takes x, the weight, these arguments, and then positions, ROWS, DEPTH, ROUNDS, GROUP and the sides."""
    processors, is_large = card(x)
    rows, depth = (128, 128 // x.element_size()) if is_large else (64, 64 // x.element_size())
    down = triton.cdiv(len(x), rows)
    tiles = down * triton.cdiv(len(weight), COLUMNS.value)
    sizes = len(x), rows, depth, triton.cdiv(tiles, processors), math.gcd(down, ROWS_IN_CACHE), *weight.shape
    # For the descriptors. Triton keeps an allocator for each thread, and autograd has its own.
    triton.set_allocator(partial(_scratch, x.device))
    grid = (min(tiles, processors),)
    kernel[grid](x.contiguous(), weight.contiguous(), *arguments, *sizes, num_warps=WARPS, num_stages=STAGES)


def _scratch(device: torch.device, size: int, alignment: int, stream: int | None) -> Tensor:
    return torch.empty(size, dtype=torch.int8, device=device)


@triton.jit
def tiled(matrix: tl.tensor, rows: int, columns: int, HIGH: tl.constexpr, WIDE: tl.constexpr) -> tl.tensor_descriptor:
    return tl.make_tensor_descriptor(matrix, [rows, columns], [columns, 1], [HIGH, WIDE])


@triton.jit
def corner(x: tl.tensor_descriptor, turn: int, GROUP: tl.constexpr, OUTPUTS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The first row and column of this program's tile. In the last round it may lie below the result."""
    ACROSS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    tile = turn * tl.num_programs(0) + tl.program_id(0)
    down, across = tile // (GROUP * ACROSS) * GROUP + tile % GROUP, tile // GROUP % ACROSS
    return down * x.block_shape[0], across * COLUMNS


@triton.jit
def multiply(
    x: tl.tensor_descriptor, weight: tl.tensor_descriptor, row: int, column: int, INPUTS: tl.constexpr
) -> tl.tensor:
    ROWS: tl.constexpr = x.block_shape[0]
    DEPTH: tl.constexpr = x.block_shape[1]
    tile = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range((INPUTS + DEPTH - 1) // DEPTH):
        tile = dot(x.load([row, step * DEPTH]), weight.load([column, step * DEPTH]).T, tile)
    return tile


@triton.jit
def halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Left and right, since storing a whole tile at once needs too much room."""
    return tile.reshape(tile.shape[0], 2, HALF).permute(0, 2, 1).split()


@triton.jit
def prefetch(ahead: tl.tensor, x: tl.tensor_descriptor, row: int, column: int, WIDTH: tl.constexpr) -> None:
    """Start a tile of `ahead` towards the L2 cache, so that it arrives while the tensor cores work."""
    if not INTERPRETED:
        LINE: tl.constexpr = 1024 // ahead.dtype.element_ty.primitive_bitwidth
        lines = tl.arange(0, x.block_shape[0] * COLUMNS // LINE) * LINE
        rows = tl.minimum(row + lines // COLUMNS, x.shape[0] - 1)
        at = ahead + rows.to(tl.int64) * WIDTH + tl.minimum(column + lines % COLUMNS, WIDTH - 1)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [at], tl.int32, False, 1)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b"""
    if INTERPRETED:  # whose own `tl.dot` takes bf16 for integers
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total)
