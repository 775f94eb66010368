"""What only a CUDA GPU can show. Run by `make test-gpu`; needs neither MLflow nor boto3."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch

from nanochat.config import ATTENTION_KERNELS, Execution, Experiment
from nanochat.generate import greedy
from nanochat.model.kernel_choice import Unavailable, choose_kernel, load_kernel
from nanochat.plan import make_plan, model_config, rates_at
from nanochat.runtime import choose_runtime, fp8_obstacle
from nanochat.train.setup import new_state
from nanochat.train.step import train_step

DEVICE = torch.device("cuda")
SMALL = Experiment(
    depth=2,
    aspect_ratio=128,
    max_seq_len=512,
    vocab_size=1024,
    total_batch_size=8192,
    num_iterations=20,
    warmup_steps=2,
)
PLAN = make_plan(SMALL)


def small_state(**settings):
    execution = Execution(**{"device": DEVICE.type, "device_batch_size": 8, "compile": False} | settings)
    return new_state(SMALL, PLAN, choose_runtime(execution, 0))[0]


def batch(step, device):
    """Counting from random starts: easy enough that 20 steps learn some of it."""
    starts = torch.randint(1024, (16, 1), generator=torch.Generator().manual_seed(step))
    rows = ((starts + torch.arange(513)) % 1024).to(device)
    return rows[:, :-1].contiguous(), rows[:, 1:].contiguous()


def losses(state):
    return [train_step(state, *batch(t, state.model.device), rates_at(t, SMALL, PLAN)).item() for t in range(20)]


@pytest.fixture(scope="module")
def on_cpu():
    return losses(small_state(device="cpu", dtype="float32"))


@pytest.mark.parametrize("name", ATTENTION_KERNELS)
def test_each_kernel_is_right_at_d12s_shape(name):
    try:
        load_kernel(name, DEVICE, torch.bfloat16)
    except Unavailable as why:
        pytest.skip(str(why))
    assert name in choose_kernel(name, model_config(Experiment()), 4, DEVICE, torch.bfloat16).name


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "float32"},
        {"dtype": "float16"},
        {},
        {"cuda_graphs": True},
        {"fp8": True},
        {"compile": True},
        {"compile": True, "cuda_graphs": True},
    ],
    ids=str,
)
def test_each_path_trains_as_the_cpu_does_and_generates(on_cpu, settings):
    if settings.get("fp8") and (obstacle := fp8_obstacle(DEVICE, torch.bfloat16)):
        pytest.skip(obstacle)
    state = small_state(**settings)
    assert losses(state) == pytest.approx(on_cpu, rel=0.03)
    assert greedy(state.model, [[5, 6, 7], [100]], 2) == [[8, 9], [101, 102]]


def test_a_step_never_waits_for_the_gpu():
    state, rows = small_state(dtype="bfloat16"), batch(0, DEVICE)
    train_step(state, *rows, rates_at(0, SMALL, PLAN))
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = train_step(state, *rows, rates_at(1, SMALL, PLAN))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


def test_running_out_of_memory_halves_the_batch():
    state, rows = small_state(device_batch_size=16), [part.repeat(32, 1) for part in batch(0, DEVICE)]
    state.passes.rows = 512
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2e9) / torch.cuda.mem_get_info()[1])
    try:
        loss = train_step(state, *rows, rates_at(0, SMALL, PLAN)).item()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert state.passes.rows < 512 and loss == pytest.approx(6.93, abs=0.05)


def test_a_run_on_all_gpus_stops_and_resumes_on_one(tmp_path):
    pytest.importorskip("rustbpe")
    command = [sys.executable, "-m", "nanochat", "train", "--preset", "main", "--tracking", "0", "--json"]
    command += ["--device", DEVICE.type, "--compile", "0", "--eval-every", "10"]
    options = {"env": os.environ | {"NANOCHAT_HOME": str(tmp_path)}, "text": True}
    first = subprocess.Popen(command, stderr=subprocess.PIPE, **options)
    assert any(line.startswith("step 10 ") for line in first.stderr)
    first.send_signal(signal.SIGTERM)
    assert first.wait(60) == 75
    result = json.loads(
        subprocess.run([*command, "--nproc", "1"], stdout=subprocess.PIPE, check=True, **options).stdout
    )
    assert result["attempts"][1]["from_step"] == result["attempts"][0]["to_step"] and result["val_bpb"] < 2.1
