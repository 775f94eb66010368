"""Named sets of settings: the one source of values for `--preset` and for MLproject's entry points."""

from typing import Any

DRY_RUN_STEPS = 30

_D12_ON_A_GPU = {
    "depth": 12,
    "max_seq_len": 2048,
    "window_pattern": "SSSL",
    "device": "cuda",
    "device_batch_size": 64,
    "upload_checkpoint": False,
}

PRESETS: dict[str, dict[str, Any]] = {
    "main": {
        "data": "builtin",
        "vocab_size": 4096,
        "depth": 2,
        "head_dim": 64,
        "max_seq_len": 256,
        "device_batch_size": 16,
        "total_batch_size": 4096,
        "num_iterations": 250,
        "eval_every": 50,
        "eval_tokens": 65536,
        "core_metric_every": -1,
    },
    "h100_d12": {
        **_D12_ON_A_GPU,
        "num_iterations": 2205,
        "num_data_shards": 28,
        "eval_every": 250,
        "core_metric_every": 2500,
        "sample_every": 2500,
    },
    "h100_d12_fast": {
        **_D12_ON_A_GPU,
        "recipe": "fast",
        "num_iterations": 1550,  # 2,205 less 25% and then 5.5%; see docs/performance.md
        "num_data_shards": 28,
        "eval_every": 500,
        "core_metric_every": -1,
        "sample_every": -1,
    },
    "a100_dryrun": {
        **_D12_ON_A_GPU,
        "device_batch_size": 32,
        "num_iterations": DRY_RUN_STEPS,
        "num_data_shards": 1,
        "eval_every": 30,
        "eval_tokens": 2**19,
        "core_metric_every": -1,
        "sample_every": -1,
        "dry_run": True,
    },
}

CAVEATS = {
    "h100_d12_fast": "That h100_d12_fast reaches val_bpb 0.854 is a projection, which nobody has yet run on ClimbMix. "
    "Its CORE may be lower than the reference's at the same val_bpb. See docs/performance.md.",
}

_D24 = {"depth": 24, "target_param_data_ratio": 8.0, "device": "cuda", "device_batch_size": 16, "fp8": True}
_CORE_AT_THE_END = {"core_metric_every": 10**6, "core_metric_max_per_task": -1}

# For `nanochat speedrun`: the settings of each stage.
SPEEDRUNS: dict[str, dict[str, dict[str, Any]]] = {
    "d24": {"train": _D24 | _CORE_AT_THE_END, "sft": {}, "eval": {}},
    "d24_one_gpu": {
        "train": _D24 | _CORE_AT_THE_END | {"vocab_size": 65536, "device_batch_size": -1},
        "sft": {},
        "eval": {},
    },
    "tiny": {"train": PRESETS["main"], "sft": {"num_iterations": 150}, "eval": {"max_per_task": 32}},
}
