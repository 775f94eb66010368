"""Which fast paths a run uses. Each must match the user's model, give its numbers, and beat the plain code's time."""

import importlib
import importlib.util
import logging
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from nanochat.config import ATTENTION_KERNELS
from nanochat.device.runtime import Runtime
from nanochat.errors import UserError
from nanochat.model import attention
from nanochat.model.fusable import plain_method, set_stand_in
from nanochat.model.gpt import GPT, ModelConfig
from nanochat.model.kernels import chunked_loss
from nanochat.model.kernels.matching import attention_inputs, matches
from nanochat.model.kernels.trial import Trials
from nanochat.model.kernels.worker import Worker
from nanochat.store.records import Choices, Trial

# By the kernel's module: the class and the method in gpt.py that it stands in for.
FUSIONS = {
    "mlp": ("MLP", "forward"),
    "qkv": ("Attention", "qkv"),
    "cross_entropy": ("GPT", "summed_loss"),
    "embedding": ("Embedding", "forward"),
}
IN_COMPILED_CODE, WITH_FP8 = ("mlp", "qkv"), ("mlp", "cross_entropy")
LOSS, CHUNKED = "cross_entropy", "chunked_loss"  # the second needs no Triton, and serves where the first does not
PACKAGES = {"fa3": "flash_attn_interface", "fa2": "flash_attn"}
FOR_TRAINING = ("flex", "cudnn")  # they prepare for one shape, and leave the others to torch's flash kernel
INFERENCE_ROWS = 4

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Kernels:
    """Only names, so that it can pass from one process to another."""

    attention: str = "sdpa"
    stand_ins: dict[str, str] = field(default_factory=dict)  # by module
    compile: bool = False
    trials: list[Trial] = field(default_factory=list)

    def install(self, model: GPT) -> Choices:
        model.kernel = load_attention(self.attention, model.config, model.device)
        for path, module in model.named_modules():
            if method := dict(FUSIONS.values()).get(type(module).__name__):
                kernel = self.stand_ins.get(path)
                set_stand_in(module, method, load_fused(kernel, self.compile) if kernel else None)
        if self.compile:
            from nanochat.model.kernels.residual import AddInProducts

            torch._inductor.config.post_grad_custom_post_pass = AddInProducts() if self != self.unfused() else None
        return self.describe()

    def describe(self) -> Choices:
        return {
            "attention": self.attention,
            "attention_trials": [each for each in self.trials if each["kernel"] not in FUSIONS],
            "kernels": ", ".join(each for each in FUSIONS if each in self.stand_ins.values()) or "none",
            "kernel_trials": [each for each in self.trials if each["kernel"] in FUSIONS],
        }

    def unfused(self) -> "Kernels":
        return replace(self, stand_ins={at: CHUNKED for at, name in self.stand_ins.items() if name in (LOSS, CHUNKED)})

    def simpler(self) -> "Kernels | None":
        """For a model that does not compile: first with nothing in Triton, and then with plain PyTorch alone."""
        names = "torch-flash" if self.attention in FOR_TRAINING else self.attention, "sdpa"
        return next((each for name in names if (each := replace(self.unfused(), attention=name)) != self), None)


def choose_kernels(trials: Trials) -> Kernels:
    name = _choose_attention(trials, ATTENTION_KERNELS)
    stand_ins = dict(pair for kernel in FUSIONS for pair in _choose_fused(trials, kernel))
    return Kernels(name, stand_ins, trials.runtime.compile, trials.results)


def place_for_inference(model: GPT, runtime: Runtime) -> GPT:
    """Scoring and decoding run the plain model uncompiled, and need only an attention kernel."""
    with closing(Worker()) as worker:
        trials = Trials(model.config, replace(runtime, compile=False), INFERENCE_ROWS, worker)
        name = _choose_attention(trials, tuple(each for each in ATTENTION_KERNELS if each not in FOR_TRAINING))
    return model.place(runtime.device, runtime.dtype, load_attention(name, model.config, runtime.device))


def _choose_attention(trials: Trials, in_order: tuple[str, ...]) -> str:
    """The first that passes. One that the user names is only checked."""
    config, runtime = trials.config, trials.runtime
    for name in [runtime.attention] if runtime.attention in in_order else in_order:
        if name == "sdpa":
            break
        loaders = [partial(load_attention, each, config, runtime.device) for each in (name, "sdpa")]
        if problem := obstacle(name, runtime):
            trials.results.append({"kernel": name, "layers": "all", "problem": problem})
        elif trials.passes(name, attention_inputs(config, runtime.dtype), loaders, timed=name != runtime.attention):
            return name
        if name == runtime.attention:
            problem = trials.results[-1]["problem"]
            raise UserError(f"--attention {name} cannot be used: {problem}. `nanochat doctor` shows what works here.")
    return "sdpa"


def _choose_fused(trials: Trials, kernel: str) -> Iterator[tuple[str, str]]:
    """Modules, each with what stands in for its method."""
    runtime, is_wanted = trials.runtime, trials.runtime.kernels is not False
    if not is_wanted and kernel != LOSS:
        return
    loaders = [partial(load, kernel, runtime.compile) for load in (load_fused, load_rival)]
    precisions = [False] if kernel not in WITH_FP8 else [False, True] if runtime.fp8 is None else [runtime.fp8]
    method, compile = FUSIONS[kernel][1], runtime.compile and kernel in IN_COMPILED_CODE
    for match in matches(trials.config, runtime.dtype, *FUSIONS[kernel], partial(definition, kernel)):
        if match.problem:
            trials.results.append({"kernel": kernel, "layers": match.layers, "problem": match.problem})
            log.warning("The %s kernel steps aside for the plain code: %s.", kernel, match.problem)
        elif is_wanted and all(
            trials.passes(kernel, match, loaders, not runtime.kernels, method, fp8=fp8, compile=compile)
            for fp8 in precisions
        ):
            yield from ((path, kernel) for path in match.modules)
        elif kernel == LOSS:
            yield match.modules[0], CHUNKED


def obstacle(name: str, runtime: Runtime) -> str | None:
    """Why an attention kernel is not for this machine. It imports nothing, since that can take the process down."""
    major = torch.cuda.get_device_capability(runtime.device)[0] if runtime.device.type == "cuda" else 0
    reasons = {
        "it needs 16 bits on an Ampere or newer GPU": major < 8 or runtime.dtype == torch.float32,
        "it needs a Hopper GPU": name == "fa3" and major != 9,
        "it needs --compile": name == "flex" and not runtime.compile,
        "it is preferred only from Hopper on": name in FOR_TRAINING and major < 9 and runtime.attention != name,
        "--kernels is off": name == "flex" and runtime.kernels is False and runtime.attention != name,
        "it is not installed": name in PACKAGES and not importlib.util.find_spec(PACKAGES[name]),
    }
    return next((reason for reason, holds in reasons.items() if holds and name != "sdpa"), None)


def load_attention(name: str, config: ModelConfig, device: torch.device) -> attention.Kernel:
    if name in PACKAGES:
        return partial(attention.flash_package, importlib.import_module(PACKAGES[name]).flash_attn_func)
    if name in FOR_TRAINING:
        prepared: dict[int, attention.Kernel] = {}
        if name == "flex":
            prepared[config.short_window] = attention.flex_kernel(config.context, config.short_window, device)
        return partial(attention.by_window, prepared | {config.context: attention.cudnn}, config.context)
    return attention.sdpa if name == "sdpa" else attention.torch_flash


def load_fused(kernel: str, compile: bool) -> Callable[..., Any]:
    if kernel == CHUNKED and compile:
        return partial(chunked_loss.fused, score=torch.compile(chunked_loss.score_chunk, dynamic=False))
    return importlib.import_module(f"{__package__}.{kernel}").fused  # only when wanted, since most need Triton


def load_rival(kernel: str, compile: bool) -> Callable[..., Any]:
    """What training would run without the kernel."""
    if kernel == LOSS:
        return load_fused(CHUNKED, compile)
    return lambda module, *args: plain_method(module, FUSIONS[kernel][1])(module, *args)


def definition(kernel: str, *args: Any) -> Any:
    return importlib.import_module(f"{__package__}.{CHUNKED if kernel == LOSS else kernel}").definition(*args)
