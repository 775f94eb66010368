"""Chooses attention kernels by trying them: each is checked against a reference at the real shape, then timed."""

import importlib
import logging
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nanochat.config import ATTENTION_KERNELS
from nanochat.errors import UserError, first_line
from nanochat.model.attention import Kernel, cudnn, flash_package, sdpa, torch_flash
from nanochat.model.gpt import ModelConfig
from nanochat.runtime import synchronize

TOLERANCE = 0.03  # relative; bf16 rounding gives about 0.005, and a wrong mask far more
REPEATS = 5
FULL_CONTEXT_ONLY = {"cudnn"}
_PACKAGES = {"fa3": "flash_attn_interface", "fa2": "flash_attn"}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class KernelChoice:
    kernel: Kernel
    name: str
    reason: str
    trials: list[dict[str, Any]]  # kernel, layers, and ms or problem


class Unavailable(Exception):
    """Not a fault: the kernel is not installed, or is not for this hardware."""


def load_kernel(name: str, device: torch.device, dtype: torch.dtype) -> Kernel:
    if name == "sdpa":
        return sdpa
    if device.type != "cuda" or dtype == torch.float32 or (major := torch.cuda.get_device_capability(device)[0]) < 8:
        raise Unavailable("it needs 16 bits on an Ampere or newer GPU")
    if name == "fa3" and major != 9:  # it imports elsewhere, and can then take the process down
        raise Unavailable("it needs a Hopper GPU")
    if name not in _PACKAGES:
        return {"torch-flash": torch_flash, "cudnn": cudnn}[name]
    try:
        return partial(flash_package, importlib.import_module(_PACKAGES[name]).flash_attn_func)
    except ModuleNotFoundError as error:
        raise Unavailable("it is not installed") from error


def choose_kernel(
    wanted: str, config: ModelConfig, rows: int, device: torch.device, dtype: torch.dtype
) -> KernelChoice:
    """One kernel for full-context layers at the training length, and one for all else."""
    kernels: dict[str, Kernel] = {}
    trials: list[dict[str, Any]] = []
    for name in ATTENTION_KERNELS if wanted in ("auto", *FULL_CONTEXT_ONLY) else [wanted]:
        try:
            kernels[name] = load_kernel(name, device, dtype)
        except Exception as error:
            trials.append({"kernel": name, "layers": "all", "problem": _report(name, error)})
    if list(kernels) == ["sdpa"] and wanted in ("auto", "sdpa"):  # the reference itself, with no rival
        return KernelChoice(sdpa, "sdpa", "the only one here" if wanted == "auto" else "as asked", trials)

    best = {}
    for layers, window in (("windowed", config.short_window), ("full", config.context)):
        names = [name for name in kernels if layers == "full" or name not in FULL_CONTEXT_ONLY]
        if layers == "full" and wanted != "auto":
            names = [name for name in names if name == wanted]
        trial, times = _Trial(config, rows, window, device, dtype), {}
        for name in names:
            try:
                times[name] = trial.checked_ms(kernels[name])
                trials.append({"kernel": name, "layers": layers, "ms": round(times[name], 3)})
            except Exception as error:
                trials.append({"kernel": name, "layers": layers, "problem": _report(name, error)})
        if not times:
            problem = next(
                each["problem"] for each in reversed(trials) if "problem" in each and wanted in ("auto", each["kernel"])
            )
            raise UserError(f"--attention {wanted} cannot be used: {problem}. `nanochat doctor` shows what works here.")
        best[layers] = min(times, key=times.__getitem__)

    windowed, full = best["windowed"], best["full"]
    reason = "the fastest that passed its check" if wanted == "auto" else "as asked"
    if windowed == full:
        return KernelChoice(kernels[full], full, reason, trials)
    mixed = partial(by_layer, kernels[windowed], kernels[full], config.context)
    return KernelChoice(mixed, f"{windowed}, {full} at full context", reason, trials)


def by_layer(general: Kernel, full: Kernel, context: int, q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
    return (full if window >= context == q.size(1) else general)(q, k, v, window)


def _report(name: str, error: Exception) -> str:
    problem = first_line(error)
    if not isinstance(error, Unavailable):
        log.warning("The attention kernel %s is passed over: %s", name, problem)
    return problem


class _Trial:
    def __init__(self, config: ModelConfig, rows: int, window: int, device: torch.device, dtype: torch.dtype) -> None:
        generator = torch.Generator(device).manual_seed(0)
        shapes = [
            (rows, config.context, heads, config.head_dim)
            for heads in (config.heads, config.kv_heads, config.kv_heads, config.heads)
        ]
        self._tensors = [torch.randn(shape, generator=generator, device=device, dtype=dtype) for shape in shapes]
        self._window, self._device = window, device
        self._expected = self._run(sdpa, [tensor[-1:].float() for tensor in self._tensors])  # rows are independent

    def checked_ms(self, kernel: Kernel) -> float:
        results = self._run(kernel, self._tensors)
        for what, actual, expected in zip(("output", "dq", "dk", "dv"), results, self._expected, strict=True):
            error = ((actual[-1:].float() - expected).norm() / expected.norm()).item()
            if not error <= TOLERANCE:
                raise ValueError(f"its {what} is off by {error:.0%}")
        synchronize(self._device)
        began = time.perf_counter()
        for _ in range(REPEATS):
            self._run(kernel, self._tensors)
        synchronize(self._device)
        return 1000 * (time.perf_counter() - began) / REPEATS

    @torch.enable_grad()
    def _run(self, kernel: Kernel, tensors: list[Tensor]) -> list[Tensor]:
        q, k, v = (tensor.detach().requires_grad_() for tensor in tensors[:3])
        y = kernel(q, k, v, self._window)
        return [y.detach(), *torch.autograd.grad(y, (q, k, v), tensors[3])]
