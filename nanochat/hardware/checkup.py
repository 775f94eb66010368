"""Runs the checks of `doctor` in order, leaving out those whose needs have failed."""

from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from typing import Any

from nanochat.config import Execution, Experiment
from nanochat.data.prepare import check_local_text
from nanochat.data.sources import Source, find_source
from nanochat.device.ranks import Ranks
from nanochat.device.runtime import Runtime
from nanochat.hardware import doctor
from nanochat.hardware.doctor import Finding
from nanochat.model.kernels.choice import Kernels
from nanochat.plan import make_plan
from nanochat.store.locations import bucket_opener, writable_store
from nanochat.store.redaction import redact
from nanochat.tracking.mlflow.view import MlflowView
from nanochat.tracking.terminal import Terminal
from nanochat.train.job import runtime_for
from nanochat.train.setup import kernels_for

_NEEDS = {
    "precision": "device",
    "memory": "device",
    "attention": "memory",
    "kernels": "attention",
    "compiler": "device",
    "disk": "data",
}


def check_machine(experiment: Experiment, execution: Execution, terminal: Terminal) -> dict[str, Any]:
    @cache
    def runtime() -> Runtime:
        return runtime_for(experiment, make_plan(experiment), execution, Ranks())

    @cache
    def kernels() -> Kernels:
        """The very trials of `train`, which then need not repeat them."""
        return kernels_for(experiment, make_plan(experiment), runtime(), again=True)

    @cache
    def source() -> Source:
        return find_source(experiment, make_plan(experiment).tokens, bucket_opener(execution))

    def data() -> Finding:
        check_local_text(source())
        return Finding("ok", source().description)

    def store() -> Finding:
        opened = writable_store(execution)
        return Finding("ok", f"{opened.uri} takes a write and gives it back")

    def tracking() -> Finding:
        if not execution.tracking:
            return Finding("ok", "off")
        view = MlflowView()
        view.check_uri()
        view.client.search_experiments(max_results=1)  # /health answers even where the API refuses
        return Finding("ok", f"{view.uri} answers")

    checks: dict[str, tuple[Callable[[], Finding], str]] = {
        "device": (lambda: doctor.device(runtime()), "Check nvidia-smi, and that torch is built for this card."),
        "driver": (doctor.driver, "Reinstall the NVIDIA driver, or reboot after an upgrade."),
        "packages": (doctor.packages, "Reinstall rustbpe."),
        "memory": (lambda: doctor.memory(experiment, make_plan(experiment), runtime()), "Lower --depth."),
        "precision": (lambda: doctor.precision(runtime()), "Try --dtype float32."),
        "attention": (lambda: doctor.attention(runtime(), kernels()), "Try --attention sdpa."),
        "kernels": (lambda: doctor.fused_kernels(runtime(), kernels()), "Try --kernels 0."),
        "compiler": (lambda: doctor.compiler(runtime()), "Mend the C++ compiler, or train with --compile 0."),
        "data": (data, "Check --data."),
        "disk": (
            lambda: doctor.disk(experiment, make_plan(experiment), source()),
            "Set NANOCHAT_HOME to a folder that you can write.",
        ),
        "store": (store, "Give another --store."),
        "tracking": (
            tracking,
            "Check MLFLOW_TRACKING_URI; a 403 means that the server needs MLFLOW_SERVER_ALLOWED_HOSTS. "
            "Training works meanwhile, and `nanochat sync` catches up.",
        ),
    }
    findings: dict[str, Finding] = {}
    for name, (check, remedy) in checks.items():
        if name in _NEEDS and (_NEEDS[name] not in findings or findings[_NEEDS[name]].status == "fail"):
            continue
        finding = findings[name] = doctor.examine(check, remedy)
        terminal.say(
            f"{finding.status:<5} {name:<10} {finding.detail}",
            {"warn": "yellow", "fail": "red"}.get(finding.status, ""),
        )
        if finding.remedy:
            terminal.say(f"{'':<16} {finding.remedy}")
    return {
        "ok": all(finding.status != "fail" for finding in findings.values()),
        "checks": {name: {key: redact(text) for key, text in asdict(each).items()} for name, each in findings.items()},
    }
