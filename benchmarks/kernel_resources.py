"""Compiles each Triton kernel for GPUs that need not be here, and prints its registers, shared memory and spills.

    python benchmarks/kernel_resources.py

The kernels are launched by their own wrappers, so they are specialised as in training. Each line is JSON.
"""

import itertools
import json
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import lowering
import torch

from nanochat.config import Experiment
from nanochat.model.kernels import cross_entropy, embedding, mlp, product, qkv
from nanochat.model.kernels.quantize import E4M3, E5M2, quantize
from nanochat.plan import model_config

ROWS = 64
CARDS = {80: (108, False), 90: (132, True)}  # an A100 and an H100, as `product.card` describes them


def empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype)  # never touched, so it takes no memory


def launches(depth: int, with_fp8: bool) -> Iterator[str]:
    """Launches each kernel at the model's shape, and then names it."""
    config = model_config(Experiment(depth=depth))
    T, C, H, V, N = config.context, config.width, config.heads, config.table_rows, ROWS * config.context
    tokens, one = torch.zeros(N, dtype=torch.long), torch.ones(())
    for suffix, (values, grads) in {
        "": [torch.bfloat16] * 2,
        **({" in FP8": [E4M3, E5M2]} if with_fp8 else {}),
    }.items():
        x, up, head = (empty(rows, C, dtype=values) for rows in (N, 4 * C, V))
        squared = mlp.relu2_product(x, up, None, 1.0)[0]
        yield f"mlp forward{suffix}"
        mlp.relu2_product(empty(N, C, dtype=grads), up, squared, 2.0)
        yield f"mlp backward{suffix}"
        with patch.object(torch.Tensor, "scatter_"):
            _, grad, factors = cross_entropy.score(x, head, one if suffix else None, tokens, V, torch.bfloat16)
        yield f"cross_entropy{suffix}"
    for x, factor, dtype in [
        (empty(N, C), one, E4M3),
        (empty(N, C, dtype=E4M3), one, E4M3),
        (grad, factors, E5M2),
    ] * with_fp8:
        quantize(x, factor, dtype)
        yield f"quantize to FP8 {str(dtype).partition('_')[2]}"
    rotary, gate, h = empty(2, T, 1, config.head_dim // 2), empty(ROWS, T, H), empty(ROWS, T, C)
    q, k, v, *inverses = qkv.project_qkv(h, empty(3 * C, C), rotary, gate, h, H, 1.2)
    yield "qkv forward"
    for suffix, extra in (("", [None, None]), (" with a value embedding", [gate, h])):
        qkv.pack_qkv_grad(q, k, v, q, k, *inverses, rotary, *extra, 1.2)
        yield f"qkv backward{suffix}"
    embedding.add_rows(empty(V, C), tokens, empty(N, C))
    yield "embedding"


def main() -> None:
    built: dict[str, Any] = {}
    for capability, depth in itertools.product(CARDS, (12, 24)):
        lowering.compile_launches_for(capability, lambda binary, _: built.update({binary.hash: binary}))
        with patch.object(product, "card", return_value=CARDS[capability]):
            for name in launches(depth, with_fp8=capability == 90):
                for binary in built.values():
                    ptx = binary.asm["ptx"]
                    about = {"sm": capability, "depth": depth, "kernel": name}
                    features = {"wgmma": "wgmma" in ptx, "loads_ahead": "cp.async" in ptx}
                    print(json.dumps(about | features | lowering.resources(binary)))
                built.clear()


if __name__ == "__main__":
    main()
