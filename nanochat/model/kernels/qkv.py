"""q, k and v with all that follows their products inside them: rotary and QK-norm, or the value embedding.

The backward kernel writes the three gradients side by side, for one product. It works from the normalised q and k,
which attention keeps anyway, so the products' own results are never written.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from nanochat.model import gpt
from nanochat.model.kernels.product import COLUMNS, corner, launch, multiply, prefetch, tiled

EPSILON = tl.constexpr(torch.finfo(torch.float32).eps)  # rms_norm's default, also for 16-bit inputs
TILE_VALUES = 1024  # going backward: in half of a head, over a program's positions

QKV = tuple[Tensor, Tensor, Tensor]


def definition(attention: Any, h: Tensor, value_embedding: Tensor | None, rotary: Tensor) -> QKV:
    def rotate_and_normalise(x: Tensor) -> Tensor:
        (a, b), (cos, sin) = x.chunk(2, dim=-1), rotary
        rotated = torch.cat([a * cos + b * sin, b * cos - a * sin], dim=-1)
        return gpt.QK_SCALE * F.rms_norm(rotated, (x.size(-1),))

    maps = attention.q, attention.k, attention.v
    q, k, v = (F.linear(h, each.weight.to(h.dtype)).unflatten(-1, (-1, attention.head_dim)) for each in maps)
    if value_embedding is not None:
        v = v + attention.gate(h)[..., None] * value_embedding.view(v.shape)
    return rotate_and_normalise(q), rotate_and_normalise(k), v


def fused(attention: Any, h: Tensor, value_embedding: Tensor | None, rotary: Tensor) -> QKV:
    weights = [each.weight.to(h.dtype) for each in (attention.q, attention.k, attention.v)]
    gate = None if value_embedding is None else attention.gate(h)
    return _QKV.apply(h, torch.cat(weights), rotary, gate, value_embedding, len(weights[0]) // attention.head_dim)


class _QKV(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, h: Tensor, weight: Tensor, rotary: Tensor, gate: Tensor, value_embedding: Tensor, heads: int
    ) -> QKV:
        q, k, v, *inverse_rms = project_qkv(h, weight, rotary, gate, value_embedding, heads, gpt.QK_SCALE)
        ctx.save_for_backward(h, weight, q, k, *inverse_rms, rotary, gate, value_embedding)
        return q, k, v

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        h, weight, *kept = ctx.saved_tensors
        packed, *value_grads = pack_qkv_grad(*grads, *kept, gpt.QK_SCALE)
        return (packed @ weight).view(h.shape), packed.T @ h.flatten(0, 1), None, *(value_grads or (None, None)), None


@torch.library.custom_op("nanochat::project_qkv", mutates_args=())
def project_qkv(
    h: Tensor,
    weight: Tensor,
    rotary: Tensor,
    gate: Tensor | None,
    value_embedding: Tensor | None,
    heads: int,
    scale: float,
) -> list[Tensor]:
    """q, k and v, each (B, T, heads, D), and then 1 / rms of each head of q and of k."""
    q, k, v, q_inverse, k_inverse = outputs = _projected(h, weight, rotary, gate, value_embedding, heads)
    x, (_, T, kv_heads, D) = h.flatten(0, 1), k.shape
    weights, lanes = weight.split([heads * D, kv_heads * D, kv_heads * D]), triton.next_power_of_2(D // 2)

    def project(weight: Tensor, out: Tensor, *tensors: Tensor | None) -> None:
        if lanes > D // 2:  # a tile holds whole heads
            weight = F.pad(weight.unflatten(0, (-1, D // 2)), (0, 0, 0, lanes - D // 2)).flatten(0, 1)
        launch(_forward, x, weight, out, *_contiguous(*tensors), T, scale, D, lanes)

    project(weights[0], q, rotary, q_inverse, None, None)
    project(weights[1], k, rotary, k_inverse, None, None)
    if gate is None:
        torch.mm(x, weights[2].T, out=v.view(len(x), -1))
    else:
        project(weights[2], v, None, None, gate, value_embedding)
    return outputs


@project_qkv.register_fake
def _projected(
    h: Tensor, weight: Tensor, rotary: Tensor, gate: Any, values: Any, heads: int, *_: float
) -> list[Tensor]:
    (B, T, _width), D = h.shape, 2 * rotary.size(-1)
    kv_heads = (weight.size(0) // D - heads) // 2
    qkv = [h.new_empty(B, T, count, D) for count in (heads, kv_heads, kv_heads)]
    return qkv + [h.new_empty(B, T, count, dtype=torch.float32) for count in (heads, kv_heads)]


@torch.library.custom_op("nanochat::pack_qkv_grad", mutates_args=())
def pack_qkv_grad(
    q_grad: Tensor,
    k_grad: Tensor,
    v_grad: Tensor,
    q: Tensor,
    k: Tensor,
    q_inverse: Tensor,
    k_inverse: Tensor,
    rotary: Tensor,
    gate: Tensor | None,
    value_embedding: Tensor | None,
    scale: float,
) -> list[Tensor]:
    """The gradient of the three products; then those of the gate and the value embedding, in a layer that has them."""
    inputs = _contiguous(q_grad, k_grad, v_grad, q, k, q_inverse, k_inverse, rotary, gate, value_embedding)
    outputs, (B, T, heads, D), kv_heads = _packed_grads(*inputs, scale), q.shape, k.size(2)
    lanes = triton.next_power_of_2(D // 2)
    rows = max(TILE_VALUES // lanes, 1)
    sizes = B * T, T, scale, heads, kv_heads, D, rows, lanes
    _backward[(triton.cdiv(B * T, rows) * kv_heads,)](*inputs, *[*outputs, None, None][:3], *sizes)
    return outputs


@pack_qkv_grad.register_fake
def _packed_grads(q_grad: Any, k_grad: Any, *others: Any) -> list[Tensor]:
    (B, T, heads, D), (gate, value_embedding) = q_grad.shape, others[-3:-1]
    value_grads = [] if gate is None else [each.new_empty(each.shape) for each in (gate, value_embedding)]
    return [q_grad.new_empty(B * T, (heads + 2 * k_grad.size(2)) * D), *value_grads]


def _contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if each is None else each.contiguous() for each in tensors]


@triton.jit
def _angles(rotary: tl.tensor, rows: tl.tensor, lanes: tl.tensor, T: tl.constexpr, D: tl.constexpr) -> tl.tensor:
    at = rotary + rows % T * (D // 2) + lanes
    return tl.load(at, lanes < D // 2, 0.0).to(tl.float32), tl.load(at + T * (D // 2), lanes < D // 2, 0.0).to(
        tl.float32
    )


@triton.jit
def _load_halves(head: tl.tensor, mask: tl.tensor, D: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(head, mask, 0.0).to(tl.float32), tl.load(head + D // 2, mask, 0.0).to(tl.float32)


@triton.jit
def _store_halves(head: tl.tensor, a: tl.tensor, b: tl.tensor, mask: tl.tensor, D: tl.constexpr) -> None:
    tl.store(head, a, mask)
    tl.store(head + D // 2, b, mask)


@triton.jit
def _forward(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rotary: tl.tensor,
    inverse_rms: tl.tensor,
    gate: tl.tensor,
    value_embedding: tl.tensor,
    T: tl.constexpr,
    SCALE: tl.constexpr,
    D: tl.constexpr,
    LANES: tl.constexpr,
    positions: int,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROUNDS: tl.constexpr,
    GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    """q or k, given the rotary angles, and otherwise v. A tile's two halves are each (positions, heads, lanes)."""
    TILE_HEADS: tl.constexpr = COLUMNS // (2 * LANES)
    HEADS: tl.constexpr = OUTPUTS // (2 * LANES)
    x, weight = tiled(x, positions, INPUTS, ROWS, DEPTH), tiled(weight, OUTPUTS, INPUTS, COLUMNS, DEPTH)
    for turn in tl.range(ROUNDS, flatten=True):
        row, column = corner(x, turn, GROUP, OUTPUTS)
        if rotary is None:
            prefetch(value_embedding, x, row, column, HEADS * D)
        a, b = multiply(x, weight, row, column, INPUTS).reshape(ROWS, TILE_HEADS, 2, LANES).permute(0, 1, 3, 2).split()
        rows, lanes = tl.arange(0, ROWS)[:, None, None], tl.arange(0, LANES)[None, None, :]
        heads = column // (2 * LANES) + tl.arange(0, TILE_HEADS)[None, :, None]
        first, at = row.to(tl.int64) * HEADS, rows * HEADS + heads  # so that only scalars need 64 bits
        is_head = (row + rows < positions) & (heads < HEADS)
        mask = is_head & (lanes < D // 2)
        if rotary is None:
            share = tl.load(gate + first + at, is_head, 0.0).to(tl.float32)
            extra_a, extra_b = _load_halves(value_embedding + first * D + (at * D + lanes), mask, D)
            a, b = a + share * extra_a, b + share * extra_b
        else:
            cos, sin = _angles(rotary, row + rows, lanes, T, D)
            a, b = a * cos + b * sin, b * cos - a * sin
            inverse = tl.rsqrt(tl.sum(a * a + b * b, 2, keep_dims=True) * (1 / D) + EPSILON)
            tl.store(inverse_rms + first + at, inverse, is_head)
            a, b = SCALE * inverse * a, SCALE * inverse * b
        _store_halves(out + first * D + (at * D + lanes), a, b, mask, D)


@triton.jit
def _backward(
    q_grad: tl.tensor,
    k_grad: tl.tensor,
    v_grad: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    q_inverse: tl.tensor,
    k_inverse: tl.tensor,
    rotary: tl.tensor,
    gate: tl.tensor,
    value_embedding: tl.tensor,
    packed_grad: tl.tensor,
    gate_grad: tl.tensor,
    value_embedding_grad: tl.tensor,
    positions: int,
    T: tl.constexpr,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """A program takes some positions of one KV head, with the query heads that share it."""
    rows, lanes = (tl.program_id(0) // KV_HEADS * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, LANES)[None, :]
    cos, sin = _angles(rotary, rows, lanes, T, D)
    rows, kv_head, mask = rows.to(tl.int64), tl.program_id(0) % KV_HEADS, (rows < positions) & (lanes < D // 2)
    packed_grad += rows * ((HEADS + 2 * KV_HEADS) * D) + lanes
    kv_at = rows * KV_HEADS + kv_head
    GROUP: tl.constexpr = HEADS // KV_HEADS
    for member in tl.static_range(GROUP + 1):  # the query heads, then the key head
        if member < GROUP:
            head = kv_head * GROUP + member
            at, output, output_grad, inverse_rms = rows * HEADS + head, q, q_grad, q_inverse
        else:
            head = HEADS + kv_head
            at, output, output_grad, inverse_rms = kv_at, k, k_grad, k_inverse
        a, b = _load_halves(output + at * D + lanes, mask, D)
        da, db = _load_halves(output_grad + at * D + lanes, mask, D)
        inverse = tl.load(inverse_rms + at, rows < positions)
        # The norm removes the part of the gradient that lies along its output.
        along = tl.sum(da * a + db * b, 1, keep_dims=True) * (1 / (D * SCALE * SCALE))
        da, db = SCALE * inverse * (da - along * a), SCALE * inverse * (db - along * b)
        _store_halves(packed_grad + head * D, da * cos - db * sin, da * sin + db * cos, mask, D)

    da, db = _load_halves(v_grad + kv_at * D + lanes, mask, D)
    _store_halves(packed_grad + (HEADS + KV_HEADS + kv_head) * D, da, db, mask, D)
    if gate is not None:
        share = tl.load(gate + kv_at, rows < positions).to(tl.float32)
        a, b = _load_halves(value_embedding + kv_at * D + lanes, mask, D)
        tl.store(gate_grad + kv_at, tl.sum(da * a + db * b, 1, keep_dims=True), rows < positions)
        _store_halves(value_embedding_grad + kv_at * D + lanes, share * da, share * db, mask, D)
