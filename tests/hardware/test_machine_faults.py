"""What goes wrong on a real machine: memory, drivers and missing packages."""

import json
import os
import sys

import pytest
import torch

from helpers import flags
from models import lively_model
from nanochat.config import Execution
from nanochat.device import runtime
from nanochat.evals.core.prompts import Candidate
from nanochat.evals.core.scorer import score
from nanochat.train.passes import Passes


def cpu_allocator_error():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**60, dtype=torch.uint8)
    return raised.value


def wrapped(error):
    outer = RuntimeError("the compiler failed")
    outer.inner_exception = error
    return outer


OUT_OF_MEMORY = [
    torch.OutOfMemoryError(),
    MemoryError(),
    cpu_allocator_error(),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    RuntimeError("MPS backend out of memory (MPS allocated: 17.9 GB)"),
    wrapped(RuntimeError("Triton Error [CUDA]: out of memory")),
]


@pytest.mark.parametrize("error", OUT_OF_MEMORY, ids=lambda error: repr(error)[:50])
def test_every_allocators_error_halves_a_batch(error, monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # it takes a second in a process that has imported everything

    def at_most_two(rows):
        if rows > 2:
            raise error
        return rows

    model = lively_model()
    assert Passes(model, 8).fitted(at_most_two) == 2
    model.register_forward_pre_hook(lambda module, inputs: at_most_two(len(inputs[0])) and None)
    assert len(score(model, [[Candidate([first] * 20, 18)] for first in range(9)])) == 9


def test_another_error_halves_nothing():
    def fails(rows):
        raise RuntimeError("out of resource: shared memory, Required: 262144, Hardware limit: 232448")

    passes = Passes(lively_model(), 8)
    with pytest.raises(RuntimeError, match="shared memory"):
        passes.fitted(fails)
    assert passes.rows == 8


def test_sdpa_is_kept_from_choosing_cudnn_itself():
    torch.backends.cuda.enable_cudnn_sdp(True)
    runtime.configure_torch(runtime.choose_runtime(Execution(device="cpu"), 0))
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_missing_tokenizer_trainer_is_named_before_any_download(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "rustbpe", None)
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:1")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert cli.train(data="climbmix").refused("rustbpe is not installed", "pip install")
    result = cli("doctor", "--json", *flags(cli.settings))
    assert result.code == 1 and "rustbpe is not installed" in json.loads(result.out)["checks"]["packages"]["detail"]


def test_any_other_missing_package_is_named(cli):
    script = "import sys; sys.modules['tiktoken'] = None; from nanochat.cli.main import run; run()"
    process = cli.spawn(sys.executable, "-c", script, "prepare", *flags(cli.settings))
    assert process.exits_with(2) and "tiktoken is not installed" in process.output


@pytest.mark.parametrize(
    ("says", "built_for", "words"),
    [
        ("echo 535.104.05", "13.0", ["535.104.05", "driver 580"]),
        ("echo 580.65.06", None, ["built without CUDA"]),
        ("echo Failed to initialize NVML: Driver/library version mismatch; exit 18", "13.0", ["mismatch", "reboot"]),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_not_called_absent(cli, tmp_path, monkeypatch, says, built_for, words):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{says}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(torch.version, "cuda", built_for)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for result in (cli.train(device="cuda"), cli("doctor", *flags(cli.settings | {"device": "cuda"}))):
        said = result.out + result.err
        assert result.code and all(word in said for word in words) and "Run on a machine with one" not in said
    assert words[0] in cli.train(device="auto", num_iterations=1).err
