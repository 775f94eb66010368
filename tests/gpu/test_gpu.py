"""What only a CUDA GPU can show. Run by `make test-gpu`; needs neither MLflow nor boto3."""

import json
import math
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from gradients import assert_right_gradients
from settings import FLAGS

from nanochat.cli.flags import parse_settings
from nanochat.config import Execution, Experiment
from nanochat.data.loader import Loader
from nanochat.device.ranks import Ranks
from nanochat.device.runtime import choose_runtime, fp8_obstacle
from nanochat.model.generate import greedy
from nanochat.plan import make_plan, rates_at
from nanochat.train.job import runtime_for
from nanochat.train.setup import new_state
from nanochat.train.step import train_step

D12, EXECUTION = parse_settings(FLAGS)
DEVICE = torch.device(EXECUTION.device)
needs_cuda = pytest.mark.skipif(DEVICE.type != "cuda", reason="the settings name another device")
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


def small_state(experiment=SMALL, **settings):
    execution = Execution(
        **{"device": DEVICE.type, "device_batch_size": 8, "compile": False, "attention": "sdpa"} | settings
    )
    return new_state(experiment, make_plan(experiment), choose_runtime(execution, 0))[0]


def batch(step, device):
    """Counting from random starts: easy enough that 20 steps learn some of it."""
    starts = torch.randint(1024, (16, 1), generator=torch.Generator().manual_seed(step))
    rows = ((starts + torch.arange(513)) % 1024).to(device)
    return rows[:, :-1].contiguous(), rows[:, 1:].contiguous()


def train_through_a_signal(flags, home, signal_at, then=()):
    """The summary of a run that gets SIGTERM once it has printed `signal_at`, and is then resumed."""
    command = [sys.executable, "-m", "nanochat", "train", *flags, "--json", "--store", str(home)]
    first = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    for line in first.stderr:
        print(line, end="")
        if line.startswith(signal_at):
            first.send_signal(signal.SIGTERM)
    assert first.wait() == 75
    result = json.loads(subprocess.run([*command, *then], stdout=subprocess.PIPE, check=True).stdout)
    assert result["attempts"][1]["from_step"] == result["attempts"][0]["to_step"] > 0
    return result


def test_d12_gradients_on_the_path_that_training_takes():
    plan = make_plan(D12)
    state, choices = new_state(D12, plan, runtime_for(D12, plan, EXECUTION, Ranks()))
    errors = assert_right_gradients(state, state.passes.rows)
    print({key: choices[key] for key in ("compile", "attention", "kernels")})
    print("The largest errors:", sorted(errors.items(), key=lambda item: -item[1])[:5])


def test_d12_trains_on_real_text_through_a_signal_and_a_resume(tmp_path):
    flags = [*FLAGS, "--num-iterations", "60", "--eval-every", "20", "--core-metric-every", "-1"]
    result = train_through_a_signal([*flags, "--eval-tokens", str(min(D12.eval_tokens, 2**20))], tmp_path, "step 20 ")
    print("\nThe ledger:", {part: round(each["seconds"]) for part, each in result["ledger"]["parts"].items()})
    figures = {key: result[key] for key in ("step_s", "mfu", "peak_memory_gb", "loss", "val_bpb")}
    print(json.dumps(figures | {"runtime": result["attempts"][-1]["runtime"]}))
    assert result["loss"] < 0.85 * math.log(D12.vocab_size)


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "float32"},
        {},
        pytest.param({"dtype": "float16"}, marks=needs_cuda),
        pytest.param({"attention": "torch-flash"}, marks=needs_cuda),
        pytest.param({"cuda_graphs": True}, marks=needs_cuda),
        pytest.param({"fp8": True}, marks=needs_cuda),
        pytest.param({"fp8": True, "kernels": True}, marks=needs_cuda),
        pytest.param({"kernels": True, "cuda_graphs": True}, marks=needs_cuda),
        pytest.param({"compile": True, "kernels": False, "cuda_graphs": True}, marks=needs_cuda),
    ],
    ids=str,
)
def test_each_path_has_the_right_gradients_and_learns(settings):
    if settings.get("fp8") and (obstacle := fp8_obstacle(DEVICE, torch.bfloat16)):
        pytest.skip(obstacle)
    assert_right_gradients(small_state(**settings), 16)
    state = small_state(**settings)
    for step in range(20):
        train_step(state, *batch(step, DEVICE), rates_at(step, SMALL, PLAN))
    assert greedy(state.model, [[5, 6, 7], [100]], 2) == [[8, 9], [101, 102]]


@needs_cuda
@pytest.mark.parametrize(("kernels", "recipe"), [(False, "reference"), (True, "reference"), (True, "fast")])
def test_a_step_never_waits_for_the_gpu(kernels, recipe):
    experiment = replace(SMALL, recipe=recipe)
    state, rows = small_state(experiment, dtype="bfloat16", kernels=kernels), batch(0, DEVICE)
    rates, loader = rates_at(0, experiment, make_plan(experiment)), Loader(np.ones((16, 513), np.uint16), 16, DEVICE)
    rows[1].fill_(1)  # the loader's targets
    train_step(state, *rows, rates, loader.samples(0, rates.vocab_share, 1024))
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = train_step(state, *rows, rates, loader.samples(0, rates.vocab_share, 1024))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@needs_cuda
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


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs several GPUs")
def test_a_run_on_all_gpus_stops_and_resumes_on_one(tmp_path):
    flags = ["--preset", "main", "--tracking", "0", "--device", "cuda", "--compile", "0", "--eval-every", "10"]
    assert train_through_a_signal(flags, tmp_path, "step 10 ", then=["--nproc", "1"])["val_bpb"] < 2.1
