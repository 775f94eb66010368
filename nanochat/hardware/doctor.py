"""Checks of the machine, each with its remedy."""

import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from nanochat.config import Experiment, home
from nanochat.data.sources import Source
from nanochat.errors import UserError, first_line
from nanochat.model.kernel_choice import choose_kernel
from nanochat.plan import Plan, model_config
from nanochat.runtime import Runtime, compile_obstacle, fp8_obstacle, hardware_name, peak_flops

DRIVER_FOR_CUDA = {"12": 525, "13": 580}


@dataclass(frozen=True)
class Finding:
    status: Literal["ok", "warn", "fail"]
    detail: str
    remedy: str = ""


def examine(check: Callable[[], Finding], remedy: str) -> Finding:
    try:
        return check()
    except UserError as error:
        return Finding("fail", str(error))  # it names its own remedy
    except Exception as error:
        return Finding("fail", first_line(error), remedy)


def device(runtime: Runtime) -> Finding:
    (torch.ones(8, 8, device=runtime.device) @ torch.ones(8, 8, device=runtime.device)).sum().item()
    name = hardware_name(runtime.device)
    if runtime.device.type != "cuda":
        return Finding(
            "warn", f"{name}, torch {torch.__version__}", "Enough for the `main` preset; d12 needs a CUDA GPU."
        )
    free, total = torch.cuda.mem_get_info(runtime.device)
    detail = f"{torch.cuda.device_count()} x {name}, {free / 1e9:.0f} of {total / 1e9:.0f} GB free"
    detail += f", torch {torch.__version__}"
    if free < 0.9 * total:
        return Finding("warn", detail, "Another process holds GPU memory; find it with nvidia-smi.")
    if peak_flops(name) is None:
        return Finding("warn", detail, "The card is unknown, so there is no MFU. Add it to PEAK_TFLOPS in runtime.py.")
    return Finding("ok", detail)


def driver() -> Finding:
    if not shutil.which("nvidia-smi"):
        return Finding("ok", "no NVIDIA driver")
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    version = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout.split()[0]
    if torch.version.cuda is None:
        return Finding("fail", f"{version}, but torch is built without CUDA", "Install PyPI's torch, which has it.")
    needed = DRIVER_FOR_CUDA.get(torch.version.cuda.split(".")[0], 0)
    if int(version.split(".")[0]) < needed and not torch.cuda.is_available():
        return Finding(
            "fail", f"{version}, too old for CUDA {torch.version.cuda}", f"Install driver {needed} or newer."
        )
    return Finding("ok", f"{version}, CUDA {torch.version.cuda}")


def precision(runtime: Runtime) -> Finding:
    obstacle = fp8_obstacle(runtime.device, runtime.dtype)
    detail = f"{runtime.describe()['dtype']} ({runtime.reasons['dtype']}); " + (
        f"no FP8: {obstacle}" if obstacle else "FP8 works"
    )
    if runtime.dtype == torch.bfloat16:
        return Finding("ok", detail)
    return Finding("warn", detail, "bfloat16 is faster; it needs an Ampere or newer GPU, or a CPU with AVX512-BF16.")


def attention(runtime: Runtime, experiment: Experiment) -> Finding:
    choice = choose_kernel(runtime.attention, model_config(experiment), 8, runtime.device, runtime.dtype)
    problems = {trial["kernel"]: trial["problem"] for trial in choice.trials if "problem" in trial}
    if runtime.device.type != "cuda":
        return Finding("ok", choice.name)
    detail = "; ".join([choice.name, *(f"not {name}: {problem}" for name, problem in problems.items())])
    if choice.name.startswith("sdpa"):
        return Finding("warn", detail, "Windowed layers are slow without a flash kernel; use bf16 on Ampere or newer.")
    return Finding("ok", detail)


def compiler(runtime: Runtime) -> Finding:
    if obstacle := compile_obstacle(runtime.device):
        return Finding(
            "warn", obstacle, "Training runs uncompiled, and slower. On Debian: apt install g++ python3-dev."
        )
    torch.compile(lambda x: (2 * x).sin(), fullgraph=True)(torch.ones(8, device=runtime.device)).sum().item()
    return Finding("ok", "torch.compile built and ran a kernel")


def disk(experiment: Experiment, plan: Plan, source: Source) -> Finding:
    rows, checkpoints = 2 * (plan.tokens + experiment.eval_tokens), 3 * 8 * plan.total_params  # two, and a new one
    needed = rows + checkpoints + source.train.missing_bytes() + source.validation.missing_bytes()
    free = shutil.disk_usage(next(path for path in (home(), *home().parents) if Path(path).exists())).free
    detail = f"{free / 1e9:.0f} GB free in {home()}; this run needs about {needed / 1e9:.1f}"
    return (
        Finding("ok", detail)
        if free > needed
        else Finding("fail", detail, "Free space, or set NANOCHAT_HOME to a larger disk.")
    )
