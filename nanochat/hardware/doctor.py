"""Checks of the machine, each with its remedy."""

import shutil
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal

import torch

from nanochat.config import Execution, Experiment, home
from nanochat.data.prepare import check_local_text
from nanochat.data.sources import Source, find_source
from nanochat.device import runtime as devices
from nanochat.device.ranks import Ranks
from nanochat.errors import UserError, first_line, not_installed
from nanochat.footprint import check_memory, checkpoint_bytes, disk_bytes
from nanochat.model.kernels.choice import Kernels
from nanochat.plan import Plan, make_plan
from nanochat.store.journal import redact
from nanochat.store.locations import bucket_opener, writable_store
from nanochat.store.records import Trial
from nanochat.store.storage import free_bytes
from nanochat.text.tokenizer import require_trainer
from nanochat.tracking.mlflow.view import MlflowView
from nanochat.tracking.terminal import Terminal
from nanochat.train.job import runtime_for
from nanochat.train.setup import kernels_for

# Each is a method of `Checks`. Beside it stand the check that it needs, and the remedy for an error that names none.
CHECKS = {
    "device": (None, "Check nvidia-smi, and that torch is built for this card."),
    "driver": (None, "Reinstall the NVIDIA driver, or reboot after an upgrade."),
    "packages": (None, "Reinstall rustbpe."),
    "memory": ("device", "Lower --depth."),
    "precision": ("device", "Try --dtype float32."),
    "attention": ("memory", "Try --attention sdpa."),
    "kernels": ("attention", "Try --kernels 0."),
    "compiler": ("device", "Mend the C++ compiler, or train with --compile 0."),
    "data": (None, "Check --data."),
    "disk": ("data", "Set NANOCHAT_HOME to a folder that you can write."),
    "store": (None, "Give another --store."),
    "tracking": (None, "Check MLFLOW_TRACKING_URI; a 403 means that the server needs MLFLOW_SERVER_ALLOWED_HOSTS."),
}


@dataclass(frozen=True)
class Finding:
    status: Literal["ok", "warn", "fail"]
    detail: str
    remedy: str = ""


def check_machine(experiment: Experiment, execution: Execution, terminal: Terminal) -> dict[str, Any]:
    checks, findings = Checks(experiment, execution, make_plan(experiment)), dict[str, Finding]()
    for name, (needed, remedy) in CHECKS.items():
        if needed and (needed not in findings or findings[needed].status == "fail"):
            continue
        try:
            finding = getattr(checks, name)()
        except UserError as error:
            finding = Finding("fail", str(error))
        except ModuleNotFoundError as error:
            finding = Finding("fail", str(not_installed(str(error.name))))
        except Exception as error:
            finding = Finding("fail", first_line(error), remedy)
        findings[name], colour = finding, {"ok": "", "warn": "yellow", "fail": "red"}[finding.status]
        terminal.say(f"{finding.status:<5} {name:<10} {finding.detail}", colour)
        if finding.remedy:
            terminal.say(f"{'':<16} {finding.remedy}")
    return {
        "ok": all(finding.status != "fail" for finding in findings.values()),
        "checks": {name: {key: redact(text) for key, text in asdict(each).items()} for name, each in findings.items()},
    }


@dataclass
class Checks:
    experiment: Experiment
    execution: Execution
    plan: Plan

    @cached_property
    def runtime(self) -> devices.Runtime:
        return runtime_for(self.experiment, self.plan, self.execution, Ranks())

    @cached_property
    def tried(self) -> Kernels:
        """The very trials of `train`, which then need not repeat them."""
        return kernels_for(self.experiment, self.plan, self.runtime, again=True)

    @cached_property
    def source(self) -> Source:
        return find_source(self.experiment, self.plan.tokens, bucket_opener(self.execution))

    def device(self) -> Finding:
        device = self.runtime.device
        torch.ones(8, 8, device=device).matrix_power(2).sum().item()
        name, version = devices.hardware_name(device), f"torch {torch.__version__}"
        if device.type != "cuda":
            return Finding("warn", f"{name}, {version}", "Enough for the `main` preset; d12 needs a CUDA GPU.")
        free, total = torch.cuda.mem_get_info(device)
        detail = f"{torch.cuda.device_count()} x {name}, {free / 1e9:.0f} of {total / 1e9:.0f} GB free, {version}"
        if free < 0.9 * total:
            return Finding("warn", detail, "Another process holds GPU memory; find it with nvidia-smi.")
        if devices.peak_flops(name) is None:
            return Finding("warn", detail, "There is no MFU until you add the card to PEAK_TFLOPS in runtime.py.")
        return Finding("ok", detail)

    def driver(self) -> Finding:
        if not shutil.which("nvidia-smi"):
            return Finding("ok", "no NVIDIA driver")
        if fault := devices.driver_fault():
            return Finding("fail", fault)
        return Finding("ok", f"{devices.driver_version()}, CUDA {torch.version.cuda}")

    def packages(self) -> Finding:
        """The others have been imported by now, or are tried by the check of their own use."""
        require_trainer()
        return Finding("ok", "rustbpe is there to train a tokenizer")

    def memory(self) -> Finding:
        check_memory(self.experiment, self.plan, self.runtime)
        return Finding("ok", "the model, its optimizer and one row are estimated to fit")

    def precision(self) -> Finding:
        runtime = self.runtime
        fp8 = f"no FP8: {why}" if (why := devices.fp8_obstacle(runtime.device, runtime.dtype)) else "FP8 works"
        detail = f"{runtime.describe()['dtype']} ({runtime.reasons['dtype']}); {fp8}"
        if runtime.dtype == torch.bfloat16:
            return Finding("ok", detail)
        return Finding("warn", detail, "bfloat16 is faster, and needs an Ampere or newer GPU, or AVX512-BF16.")

    def attention(self) -> Finding:
        if self.runtime.device.type != "cuda":
            return Finding("ok", self.tried.attention)
        detail = "; ".join([self.tried.attention, *_problems(self.tried.describe()["attention_trials"])])
        if self.tried.attention == "sdpa":
            return Finding("warn", detail, "Windows are slow without a flash kernel; use bf16 on Ampere or newer.")
        return Finding("ok", detail)

    def kernels(self) -> Finding:
        used, problems = self.tried.describe()["kernels"], _problems(self.tried.describe()["kernel_trials"])
        detail = "; ".join([f"none ({self.runtime.reasons['kernels']})" if used == "none" else used, *problems])
        if problems:
            return Finding("warn", detail, "Training is right without them, but slower. See docs/performance.md.")
        return Finding("ok", detail)

    def compiler(self) -> Finding:
        if why := devices.compile_obstacle(self.runtime.device):
            return Finding("warn", why, "Training runs uncompiled, and slower. On Debian: apt install g++ python3-dev.")
        torch.compile(lambda x: (2 * x).sin(), fullgraph=True)(torch.ones(8, device=self.runtime.device)).sum().item()
        return Finding("ok", "torch.compile built and ran a kernel")

    def data(self) -> Finding:
        check_local_text(self.source)
        return Finding("ok", self.source.description)

    def disk(self) -> Finding:
        needed = disk_bytes(self.experiment, self.plan, self.source) + 3 * checkpoint_bytes(self.plan)
        free = free_bytes(home())
        detail = f"{free / 1e9:.0f} GB free in {home()}; this run needs about {needed / 1e9:.3g}"
        if free < needed:
            return Finding("fail", detail, "Free space, or set NANOCHAT_HOME to a larger disk.")
        return Finding("ok", detail)

    def store(self) -> Finding:
        return Finding("ok", f"{writable_store(self.execution).uri} takes a write and gives it back")

    def tracking(self) -> Finding:
        if not self.execution.tracking:
            return Finding("ok", "off")
        (view := MlflowView()).check_uri()
        view.client.search_experiments(max_results=1)  # /health answers even where the API refuses
        return Finding("ok", f"{view.uri} answers")


def _problems(trials: list[Trial]) -> list[str]:
    return list(dict.fromkeys(f"not {each['kernel']}: {each['problem']}" for each in trials if "problem" in each))
