"""Checks of the machine, each with its remedy."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from nanochat.config import Experiment, home
from nanochat.data.sources import Source
from nanochat.device.runtime import (
    Runtime,
    compile_obstacle,
    driver_fault,
    driver_version,
    fp8_obstacle,
    hardware_name,
    peak_flops,
)
from nanochat.errors import UserError, first_line, not_installed
from nanochat.footprint import check_memory, checkpoint_bytes, disk_bytes
from nanochat.model.kernels.choice import Kernels
from nanochat.plan import Plan
from nanochat.store.records import Trial
from nanochat.store.storage import free_bytes
from nanochat.text.tokenizer import require_trainer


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
    except ModuleNotFoundError as error:
        return Finding("fail", str(not_installed(str(error.name))))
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
    if fault := driver_fault():
        return Finding("fail", fault)
    return Finding("ok", f"{driver_version()}, CUDA {torch.version.cuda}")


def packages() -> Finding:
    """The others have been imported by now, or are tried by the check of their own use."""
    require_trainer()
    return Finding("ok", "rustbpe is there to train a tokenizer")


def precision(runtime: Runtime) -> Finding:
    obstacle = fp8_obstacle(runtime.device, runtime.dtype)
    detail = f"{runtime.describe()['dtype']} ({runtime.reasons['dtype']}); " + (
        f"no FP8: {obstacle}" if obstacle else "FP8 works"
    )
    if runtime.dtype == torch.bfloat16:
        return Finding("ok", detail)
    return Finding("warn", detail, "bfloat16 is faster; it needs an Ampere or newer GPU, or a CPU with AVX512-BF16.")


def attention(runtime: Runtime, kernels: Kernels) -> Finding:
    if runtime.device.type != "cuda":
        return Finding("ok", kernels.attention)
    detail = "; ".join([kernels.attention, *_problems(kernels.describe()["attention_trials"])])
    if kernels.attention == "sdpa":
        return Finding("warn", detail, "Windowed layers are slow without a flash kernel; use bf16 on Ampere or newer.")
    return Finding("ok", detail)


def fused_kernels(runtime: Runtime, kernels: Kernels) -> Finding:
    used, problems = kernels.describe()["kernels"], _problems(kernels.describe()["kernel_trials"])
    detail = "; ".join([f"none ({runtime.reasons['kernels']})" if used == "none" else used, *problems])
    if problems:
        return Finding("warn", detail, "Training is right without them, but slower. See docs/performance.md.")
    return Finding("ok", detail)


def _problems(trials: list[Trial]) -> list[str]:
    return list(dict.fromkeys(f"not {each['kernel']}: {each['problem']}" for each in trials if "problem" in each))


def compiler(runtime: Runtime) -> Finding:
    if obstacle := compile_obstacle(runtime.device):
        return Finding(
            "warn", obstacle, "Training runs uncompiled, and slower. On Debian: apt install g++ python3-dev."
        )
    torch.compile(lambda x: (2 * x).sin(), fullgraph=True)(torch.ones(8, device=runtime.device)).sum().item()
    return Finding("ok", "torch.compile built and ran a kernel")


def disk(experiment: Experiment, plan: Plan, source: Source) -> Finding:
    needed, free = disk_bytes(experiment, plan, source) + 3 * checkpoint_bytes(plan), free_bytes(home())
    detail = f"{free / 1e9:.0f} GB free in {home()}; this run needs about {needed / 1e9:.3g}"
    if free < needed:
        return Finding("fail", detail, "Free space, or set NANOCHAT_HOME to a larger disk.")
    return Finding("ok", detail)


def memory(experiment: Experiment, plan: Plan, runtime: Runtime) -> Finding:
    check_memory(experiment, plan, runtime)
    return Finding("ok", "the model, its optimizer and one row are estimated to fit")
