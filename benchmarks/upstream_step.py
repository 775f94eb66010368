"""Times the step of a checkout of karpathy/nanochat at 92d63d4, on random tokens. It takes `train`'s flags.

    python benchmarks/upstream_step.py FOLDER --preset h100_d12

Where upstream has no FlashAttention 3, its attention on a GPU is the installed one or else torch's flash kernel,
because its own fallback is far slower than its published step.
"""

import importlib
import json
import os
import statistics
import sys
import time
from types import SimpleNamespace
from typing import Any

import torch

from nanochat.cli.flags import parse_settings
from nanochat.device.runtime import choose_runtime, peak_memory_bytes, synchronize
from nanochat.model.kernels.choice import load_attention, obstacle
from nanochat.plan import make_plan, model_config

WARMUP_STEPS, STEPS = 2, 5


def import_upstream(folder: str) -> Any:
    """Its package has our name, so ours must have been imported by now."""
    ours = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "nanochat"}
    sys.modules["nanochat.model.attention"] = ours["nanochat.model.attention"]  # the compiler looks it up by name
    sys.path.insert(0, folder)
    os.environ["HF_HUB_OFFLINE"] = "1"  # or it would download a kernel
    return importlib.import_module("nanochat.gpt")


def main() -> None:
    experiment, execution = parse_settings(sys.argv[2:])
    plan, config, runtime = make_plan(experiment), model_config(experiment), choose_runtime(execution, 0)
    device, described = runtime.device, runtime.describe()
    attention = next((name for name in ("fa3", "torch-flash") if not obstacle(name, runtime)), None)
    kernel = load_attention(attention or "sdpa", config, device)

    os.environ["NANOCHAT_DTYPE"] = described["dtype"]
    gpt = import_upstream(sys.argv[1])
    if attention and not sys.modules["nanochat.flash_attention"].USE_FA3:
        gpt.flash_attn = SimpleNamespace(
            flash_attn_func=lambda q, k, v, causal, window_size: kernel(q, k, v, window_size[0])
        )
    else:
        attention = "its own"
    torch.set_float32_matmul_precision("high")
    sizes = config.context, config.vocab_size, config.depth, config.heads, config.kv_heads, config.width
    model = gpt.GPT(gpt.GPTConfig(*sizes, config.window_pattern)).to(device)
    model.init_weights()
    optimizer = model.setup_optimizer()
    compiled = model if execution.compile is False else torch.compile(model, dynamic=False)

    rows = torch.randint(
        config.vocab_size, (plan.total_batch_size // config.context, config.context + 1), device=device
    )
    batches = [
        (each[:, :-1].contiguous(), each[:, 1:].contiguous()) for each in rows.split(execution.device_batch_size)
    ]
    times = []
    for _ in range(WARMUP_STEPS + STEPS):
        began = time.perf_counter()
        for batch in batches:
            (compiled(*batch) / len(batches)).backward()
        optimizer.step()
        model.zero_grad()
        synchronize(device)
        times.append(time.perf_counter() - began)

    step_s, peak = statistics.median(times[WARMUP_STEPS:]), described["peak_flops"]
    figures = {
        "step_s": step_s,
        "mfu": peak and plan.total_batch_size * plan.flops_per_token / step_s / peak,
        "peak_memory_gb": peak_memory_bytes(device) / 1e9,
        "runtime": {"attention": attention, "kernels": "none"},
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
