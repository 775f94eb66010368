"""Trials of kernels: a candidate's outputs and gradients against the plain code in float32, and the time of each."""

import gc
import importlib.metadata
import json
import logging
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from nanochat.config import home
from nanochat.device.compile_cache import cache_folder
from nanochat.device.ranks import Ranks
from nanochat.device.runtime import Runtime, configure_torch, interpreting
from nanochat.errors import is_out_of_memory
from nanochat.model.attention import Kernel, sdpa
from nanochat.model.fusable import plain_method
from nanochat.model.gpt import GPT, Linear, ModelConfig
from nanochat.model.kernels.matching import Match, like
from nanochat.model.kernels.worker import Worker, WorkerFailed
from nanochat.model.loss import IGNORE
from nanochat.store.records import Trial, checked, sealed, unsealed
from nanochat.store.storage import LocalStore, fingerprint, json_bytes

# Relative. Rounding to bf16 gives about 0.005, and so do a GPU's float32 products; a wrong mask gives far more.
TOLERANCE, EXACT_TOLERANCE, FP8_TOLERANCE = 0.02, 1e-4, 0.2
ONE_VECTOR = 5  # times the tolerance, for the worst vector: one wrong tile would vanish in the whole tensor's norm
REPEATS, HEAD_START_CYCLES = 15, 10**8
MUST_GAIN = 1.03  # over the plain code, so that noise decides nothing
TRIAL_S, ALL_TRIALS_S = 180.0, 480.0  # compilation included
INTERPRETER_SLOWDOWN = 20

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Site:
    """Where a kernel would run: in a method of one of the model's modules or, with no method, as attention."""

    config: ModelConfig
    runtime: Runtime
    rows: int
    match: Match
    method: str


class Trials:
    """Runs them in a worker, within time limits, and keeps their results beside the compile cache."""

    def __init__(self, config: ModelConfig, runtime: Runtime, rows: int, worker: Worker, again: bool = False) -> None:
        """With `again`, a kernel that was found wrong gets a new trial."""
        self.config, self.runtime, self.results = config, runtime, list[Trial]()
        self._rows, self._worker, self._again = rows, worker, again
        self._patience = INTERPRETER_SLOWDOWN if interpreting() else 1
        self._deadline = time.monotonic() + ALL_TRIALS_S * self._patience

    def passes(self, kernel: str, match: Match, loaders: list[Any], timed: bool, method: str = "", **how: Any) -> bool:
        """`loaders` give the candidate and its rival, and `how` is where its runtime differs from the run's."""
        runtime = replace(self.runtime, ranks=Ranks(), fp8=how.pop("fp8", False), **how)  # the worker is no rank
        if runtime.device.type == "cuda":
            runtime = replace(runtime, device=torch.device("cuda", torch.cuda.current_device()))
        site = Site(self.config, runtime, self._rows, match, method)
        result = self._result(
            site, loaders[: 1 + timed], kernel, match.digest, self._rows, runtime.compile, runtime.fp8
        )
        if "problem" in result:
            log.warning("The %s kernel is passed over: %s", kernel, result["problem"])
        chosen = "problem" not in result and (not timed or result["ms"] * MUST_GAIN <= result["plain_ms"])
        self.results.append({"kernel": kernel, "layers": match.layers, "chosen": chosen, **result})
        return chosen

    def _result(self, site: Site, loaders: list[Any], *about: Any) -> Trial:
        """Only a trial that ran to its end is kept. A crash or a delay may have been the machine's fault."""
        store, name = LocalStore(home()), fingerprint(about, len(loaders), interpreting(), _versions())
        key = f"{cache_folder(self.runtime, asdict(self.config))}/trials/{name}.json"
        with suppress(OSError, ValueError):
            kept = unsealed(checked(json.loads(store.read(key)), Trial, ["crc"]))
            if not (self._again and "problem" in kept):
                return kept | {"cached": True}
        if (left := self._deadline - time.monotonic()) <= 0:
            return {"problem": f"the trials had used up their {ALL_TRIALS_S:.0f} s, so the next attempt tries it"}
        try:
            result = self._worker.call(run_trial, site, *loaders, seconds=min(TRIAL_S * self._patience, left))
        except WorkerFailed as failure:
            return {"problem": str(failure)}
        store.write(key, json_bytes(sealed(result)))
        return result


def _versions() -> list[Any]:
    """Not gpt.py's: an edit there repeats only the trials of the parts that it changes."""
    here = Path(__file__).parent
    paths = [*sorted(here.glob("*.py")), here.parent / "attention.py", here.parent / "fp8.py"]
    packages = (importlib.metadata.distributions(name=name) for name in ("triton", "flash_attn", "flash_attn_3"))
    return [[path.read_text("utf-8") for path in paths], [each.version for found in packages for each in found]]


def run_trial(site: Site, *loaders: Callable[[], Callable[..., Any]]) -> Trial:
    """Of a candidate, and if its rival is given, of both their times. It is for a worker: a kernel may do anything."""
    configure_torch(site.runtime)
    if site.runtime.device.index is not None:
        torch.cuda.set_device(site.runtime.device)
    try:
        return _trial(site, [load() for load in loaders])
    except Exception as error:
        if site.rows == 1 or not is_out_of_memory(error):
            raise
    gc.collect()  # out here, where the error no longer holds on to the activations
    return run_trial(replace(site, rows=site.rows // 2), *loaders)


@torch.enable_grad()
def _trial(site: Site, functions: list[Any]) -> Trial:
    torch.manual_seed(0)
    device, dtype = site.runtime.device, site.runtime.dtype
    model = _model(site.config, device).place(device, dtype, sdpa)  # which rounds the tables
    if site.method:
        module = model.get_submodule(site.match.modules[0])
        plain, *functions = (partial(each, module) for each in (plain_method(module, site.method), *functions))
    else:
        module, (plain, *functions) = nn.Module(), (partial(_attend, site.config, each) for each in (sdpa, *functions))
    functions = [torch.compile(each, dynamic=False) if site.runtime.compile else each for each in functions]
    args, directions = tree_map_only(Tensor, partial(_random, site), site.match.arguments), list[Tensor]()

    def run(function: Callable[..., Any], args: Any) -> dict[str, Tensor]:
        names = [f"argument {index + 1}" for index in range(len(args))] if site.method else "qkv"
        leaves = {name: x for name, x in zip(names, args, strict=True) if isinstance(x, Tensor)}
        for x in leaves.values():
            x.grad = None
        outputs = tree_leaves(function(*args))
        if not directions:  # a loss's is not 1, so that leaving it out shows
            directions.extend(torch.randn_like(y).to(dtype) if y.ndim else y.new_tensor(0.7) for y in outputs)
        torch.autograd.backward(outputs, [each.to(y.dtype) for each, y in zip(directions, outputs, strict=True)])
        grads = {f"gradient for {name}": x.grad for name, x in (leaves | dict(module.named_parameters())).items()}
        results = {f"output {index + 1}".removesuffix(" 1"): y.detach() for index, y in enumerate(outputs)}
        return results | {name: grad for name, grad in grads.items() if grad is not None}

    model.zero_grad()
    model.place(device, torch.float32, sdpa).train().use_fp8(False)
    expected = run(plain, tree_map_only(Tensor, _in_float32, args))
    model.zero_grad()
    model.place(device, dtype, sdpa).train().use_fp8(bool(site.runtime.fp8))
    actual, worst = run(functions[0], args), 0.0
    exact = dtype == torch.float32 and device.type == "cpu"
    for name, values in expected.items():
        if name not in actual or actual[name].shape != values.shape:
            return {"problem": f"its {name} is missing or has the wrong shape"}
        error = relative_error(actual[name], values)
        if not error <= (FP8_TOLERANCE if site.runtime.fp8 else EXACT_TOLERANCE if exact else TOLERANCE):
            return {"problem": f"its {name} is off by {error:.2%}"}
        worst = max(worst, error)
    result = Trial(rows=site.rows, error=float(f"{worst:.2g}"))
    if functions[1:]:
        result["ms"], result["plain_ms"] = (round(device_ms(partial(run, each, args)), 3) for each in functions)
    return result


def device_ms(work: Callable[[], object]) -> float:
    """The median by the GPU's clock. The GPU is held while the host queues the work, so a busy host adds nothing."""
    work()  # which compiles
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(2 * REPEATS)]
    for start, end in zip(marks[::2], marks[1::2], strict=True):
        torch.cuda._sleep(HEAD_START_CYCLES)
        start.record()
        work()
        end.record()
    marks[-1].synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in zip(marks[::2], marks[1::2], strict=True))


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Of the whole tensor, or of its worst vector along the last axis, which is allowed ONE_VECTOR times as much."""
    errors, sizes = (torch.atleast_1d(x).norm(dim=-1) for x in (actual.float() - expected, expected))
    typical = sizes.square().mean().sqrt().clamp_min(1e-30)
    whole = errors.square().mean().sqrt() / typical
    return torch.maximum(whole, (errors / (sizes + typical)).max() / ONE_VECTOR).item()


def randomise(model: GPT) -> None:
    """A new model's output projections are zero, so its blocks would pass any check. Give every map some weight."""
    for module in model.modules():
        if isinstance(module, Linear):
            gain = 4 if module is model.head else 1  # so that the soft cap matters
            nn.init.normal_(module.weight, 0, gain / module.weight.size(1) ** 0.5)
    for parameter in model.parameters():
        if not parameter.any():
            nn.init.constant_(parameter, 0.3)


def random_tokens(shape: torch.Size, vocab_size: int, device: torch.device) -> Tensor:
    """By Zipf's law, as in text, because a frequent token is what strains an embedding's gradient."""
    return (vocab_size ** torch.rand(shape, device=device)).long().clamp(1, vocab_size) - 1


@lru_cache(maxsize=1)
def _model(config: ModelConfig, device: torch.device) -> GPT:
    with device:
        model = GPT(replace(config, ngram_rows=min(config.ngram_rows, 1)))  # no trial reads the tables
    randomise(model)
    return model


def _random(site: Site, argument: Tensor) -> Tensor:
    tensor = like(argument, site.rows, site.runtime.device)
    if tensor.is_floating_point():
        tensor.detach().normal_()
    else:
        tensor.copy_(random_tokens(tensor.shape, site.config.vocab_size, tensor.device))
        if site.method == "summed_loss":
            tensor[:, ::7] = IGNORE
    return tensor


def _in_float32(x: Tensor) -> Tensor:
    return x.detach().float().requires_grad_(x.requires_grad) if x.is_floating_point() else x


def _attend(config: ModelConfig, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """As a windowed layer, as a full one, and in a shape that nothing has prepared for."""
    return [kernel(q, k, v, window) for window in (config.short_window, config.context, config.short_window - 1)]
