"""Kernel choice, precision, memory, `doctor` and `bench`, as far as a CPU can show them."""

import itertools
import json
from functools import partial, wraps
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from chats import conversations
from corpora import write
from helpers import QuietHandler, flags, serving, sigterm_after
from nanochat.device import runtime
from nanochat.hardware import bench, doctor
from nanochat.model import attention, fp8
from nanochat.model.attention import sdpa
from nanochat.model.gpt import GPT, Attention, ModelConfig
from nanochat.model.kernels import choice, trial
from nanochat.train import meter, setup, start, trainer
from tasks import jsonl

WIDE = {"aspect_ratio": 64, "dtype": "bfloat16"}  # wide enough for FP8
QUICK = {"total_batch_size": 64, "eval_tokens": 64, "eval_every": 6}  # 16 bits are slow on most CPUs


@pytest.fixture
def kernels(monkeypatch, inline_trials):
    """What is put here stands in for the attention kernels of those names. The later in the order, the faster."""
    load, obstacle, found, times = choice.load_attention, choice.obstacle, {}, itertools.count()
    monkeypatch.setattr(choice, "load_attention", lambda name, *rest: found.get(name) or load(name, *rest))
    for module in ("nanochat.model.kernels.choice", "nanochat.hardware.bench"):
        monkeypatch.setattr(f"{module}.obstacle", lambda name, on: None if name in found else obstacle(name, on))
    monkeypatch.setattr(trial, "device_ms", lambda work: 100 if (call := next(times)) % 2 else 50 - call)
    return found


def runtime_of(summary):
    return summary["attempts"][-1]["runtime"]


def crashes(q, k, v, window):
    raise RuntimeError("no kernel image is available")


def test_kernels_that_crash_or_are_wrong_are_passed_over_and_recorded(cli, kernels):
    kernels |= {
        "fa3": crashes,
        "fa2": lambda q, k, v, window: sdpa(q, k, v, q.size(1)),  # ignores the window
        "torch-flash": lambda q, k, v, window: sdpa(q, k.detach() + 0 * k, v, window),  # right only going forward
    }
    cli.settings |= {"max_seq_len": 256, "total_batch_size": 512, "num_iterations": 2}
    chosen = runtime_of(cli.train().json)
    problems = {each["kernel"]: each["problem"] for each in chosen["attention_trials"]}
    assert chosen["attention"] == "sdpa" and "no kernel image" in problems["fa3"]
    assert "output is off" in problems["fa2"] and "gradient for k is off" in problems["torch-flash"]
    assert cli.train(run_name="forced", attention="fa2").refused("output is off")
    assert cli.train(run_name="absent", attention="cudnn").refused("Ampere")


def test_the_first_kernel_in_order_that_passes_is_taken_and_no_other_is_tried(cli, kernels):
    kernels |= {"fa3": crashes, "fa2": sdpa, "torch-flash": sdpa}
    chosen = runtime_of(cli.train(num_iterations=1).json)
    assert chosen["attention"] == chosen["attention_trials"][-1]["kernel"] == "fa2"


@pytest.mark.parametrize(("name", "expected"), [("flex", ["flex", "cudnn"]), ("cudnn", ["torch_flash", "cudnn"])])
def test_kernels_that_prepare_for_one_shape_serve_only_that(monkeypatch, name, expected):
    for each in ("cudnn", "torch_flash"):
        monkeypatch.setattr(attention, each, lambda *arguments, each=each: each)
    monkeypatch.setattr(attention, "flex_kernel", lambda *arguments: lambda *arguments: "flex")
    kernel, q = choice.load_attention(name, ModelConfig(2, 32, 2, 2, 256, 100, "SL"), "cpu"), torch.empty(1, 256)
    assert [kernel(q, q, q, window) for window in (128, 256)] == expected
    assert kernel(q, q, q, 5) == kernel(q[:, :9], q, q, 256) == torch.no_grad()(kernel)(q, q, q, 256) == "torch_flash"


@pytest.mark.slow
def test_a_model_that_does_not_compile_with_its_attention_kernel_ends_on_plain_pytorch(cli, kernels, monkeypatch):
    def backend(graph, inputs):
        if "resid_lambda" in graph.code and "clone" in graph.code:  # in a whole block, and not in its trial
            raise RuntimeError("a bug in the compiler")
        return graph

    kernels["fa3"] = lambda q, k, v, window: sdpa(q, k, v, window).clone()
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    monkeypatch.setattr("nanochat.train.warmup.rehearse", lambda *arguments: None)
    result = cli.train(compile=1, num_iterations=1)
    assert "goes on with sdpa attention" in result.err and runtime_of(result.json)["attention"] == "sdpa"


def test_attention_is_tried_on_the_layout_that_the_model_gives_it(cli, kernels, monkeypatch):
    real, strides = Attention.qkv, set()

    def with_strided_v(self, *arguments):
        q, k, v = real(self, *arguments)
        return q, k, torch.cat([v, v], dim=2)[:, :, : v.size(2)]

    monkeypatch.setattr(Attention, "qkv", with_strided_v)
    kernels["fa2"] = lambda q, k, v, window: strides.add(v.stride()) or sdpa(q, k, v, window)
    assert cli.train(attention="fa2", num_iterations=1).code == 0
    assert strides == {(2048, 64, 16, 1)}


def test_running_out_of_memory_halves_the_batch_and_loses_nothing(cli, monkeypatch):
    cli.settings |= {"total_batch_size": 256, "dry_run": 1}
    monkeypatch.setattr("gc.collect", lambda *generation: 0)  # slow in a process that has imported everything
    expected, real, passes = cli.train(run_name="small", device_batch_size=2).json, GPT.summed_loss, []

    @wraps(real.__wrapped__)
    def limited(self, hidden, targets):
        if hidden.is_meta:
            return real(self, hidden, targets)
        passes.append(len(hidden))
        if len(hidden) > 2 and passes != [8, 4]:  # the first four rows get through, and leave gradients behind
            raise torch.OutOfMemoryError
        return real(self, hidden, targets)

    monkeypatch.setattr(GPT, "summed_loss", limited)
    result = cli.train(device_batch_size=8)
    assert passes[:4] == [8, 4, 4, 2] and result.json["weights_sha256"] == expected["weights_sha256"]
    assert "DOES NOT FIT" in result.err and result.json["projection"]["device_batch_size"] == 2
    monkeypatch.setattr(GPT, "summed_loss", lambda *arguments: limited(None, torch.empty(9), None))
    assert "Not even one row" in cli.train(run_name="huge").err


def test_the_device_batch_can_be_left_to_the_machine(cli):
    result = cli.train(device_batch_size="auto", total_batch_size=8192, num_iterations=1)
    assert runtime_of(result.json)["micro_batch_rows"] == 128


def test_fp16_backs_its_scale_off_without_losing_a_step_and_saves_it(cli, home, monkeypatch):
    monkeypatch.setattr("nanochat.train.step.FIRST_LOSS_SCALE", 2.0**30)
    cli.settings |= QUICK
    with sigterm_after(3):
        cli.train(dtype="float16")
    scale = load_file(home / cli.show()["checkpoint"] / "optimizer.safetensors")["loss_scale"]
    assert 2**10 < scale < 2**30
    result = cli.train(dtype="float16").json
    assert result["weights_sha256"] == cli.train(run_name="whole", dtype="float16").json["weights_sha256"]
    assert result["val_bpb"] == pytest.approx(cli.train(run_name="float32").json["val_bpb"], abs=0.005)


def test_a_run_changes_precision_at_each_resume(cli):
    cli.settings |= QUICK
    for step, dtype in enumerate(("float16", "bfloat16", "float32"), 1):
        with sigterm_after(step):
            assert cli.train(dtype=dtype).code == 75
    assert cli.train(dtype="float16").json["val_bpb"] == pytest.approx(
        cli.train(run_name="whole").json["val_bpb"], abs=0.01
    )


@pytest.mark.slow
def test_fp8_trains_to_within_two_percent_of_bf16_and_shares_its_checkpoint(cli, fp8_on_cpu, monkeypatch):
    cli.settings |= WIDE | {
        "num_iterations": 40,
        "eval_every": 40,
        "device_batch_size": 4,
        "matrix_lr": 0.5,
        "unembedding_lr": 0.5,
    }
    plain, real, products = cli.train(run_name="bf16").json, fp8.product, []
    monkeypatch.setattr(
        fp8,
        "product",
        lambda a, s, b, *rest, **options: products.append((a.dtype, b.dtype)) or real(a, s, b, *rest, **options),
    )
    with sigterm_after(39):
        cli.train(fp8=1)
    e4m3, e5m2 = torch.float8_e4m3fn, torch.float8_e5m2
    maps = 39 * 2 * 2  # steps, layers, maps of an MLP; evaluation adds none
    assert (products.count((e4m3, e4m3)), products.count((e5m2, e4m3)), len(products)) == (maps, 2 * maps, 3 * maps)
    result = cli.train(fp8=0).json
    assert plain["loss"] < 4 and result["loss"] == pytest.approx(plain["loss"], rel=0.02)
    assert result["val_bpb"] == pytest.approx(plain["val_bpb"], rel=0.02)


def test_fp8_gradients_are_close_to_exact_ones():
    torch.manual_seed(0)
    x, weight = torch.randn(2, 16, 128, requires_grad=True), torch.randn(256, 128, requires_grad=True)
    direction = torch.randn(2, 16, 256)
    ours, exact = ([y, *torch.autograd.grad(y, (x, weight), direction)] for y in (fp8.linear(x, weight), x @ weight.T))
    assert all((a - b).norm() / b.norm() < 0.08 for a, b in zip(ours, exact, strict=True))


@pytest.mark.parametrize(("outputs", "inputs"), [(2304, 768), (768, 3072)])
def test_fp8_layouts_pass_cudas_checks(outputs, inputs):
    x = torch.empty(4096, inputs, device="meta", dtype=torch.bfloat16, requires_grad=True)
    weight = torch.empty(outputs, inputs, device="meta", requires_grad=True)
    fp8.linear(x, weight).sum().backward()
    assert (x.grad.dtype, weight.grad.dtype) == (torch.bfloat16, torch.float32)
    x, weight = (each.detach().to(torch.float8_e4m3fn) for each in (x, weight))
    with pytest.raises(RuntimeError, match="col_major"):  # so the checks are really made
        torch._scaled_mm(x, weight.T.contiguous(), *torch.ones(2, device="meta"), out_dtype=torch.bfloat16)


def test_fp8_says_so_where_the_context_is_not_aligned_in_training_and_in_fine_tuning(cli, fp8_on_cpu):
    write(Path("chats.jsonl"), jsonl({"messages": each} for each in conversations(30)))
    trained = cli.train(fp8=1, max_seq_len=40, total_batch_size=40, num_iterations=1)
    tuning = {"model": "tiny", "data": "chats.jsonl", "num_iterations": 1, "tracking": 0, "report": 0}
    for result in (trained, cli("sft", "--json", *flags(tuning | {"fp8": 1, "dtype": "float32"}))):
        assert "multiple of 16" in result.err and runtime_of(result.json)["fp8"] is False


def test_fp8_says_so_where_it_is_unsupported(cli):
    result = cli.train(fp8=1, num_iterations=1, **WIDE | QUICK)
    assert "FP8 is off" in result.err and runtime_of(result.json)["fp8"] is False


@pytest.mark.parametrize(("seconds_with", "kept"), [(0.9, True), (0.99, False)])
def test_fp8_auto_keeps_it_only_if_steps_are_faster_and_its_trial_leaves_no_trace(
    cli, fp8_on_cpu, monkeypatch, seconds_with, kept
):
    real = setup._seconds_per_step
    monkeypatch.setattr(
        setup, "_seconds_per_step", lambda state, *rest: real(state, *rest) and (seconds_with if state.model.fp8 else 1)
    )
    cli.settings |= WIDE | QUICK | {"num_iterations": 2}
    result = cli.train(fp8="auto").json
    assert runtime_of(result)["fp8"] is kept
    assert result["weights_sha256"] == cli.train(run_name="told", fp8=kept).json["weights_sha256"]


@pytest.mark.parametrize(("peak", "warned"), [(1e15, True), (1.0, False), (None, False)])
def test_low_mfu_is_warned_of_with_its_likely_cause(cli, monkeypatch, peak, warned):
    real = runtime.Runtime.describe
    monkeypatch.setattr(runtime.Runtime, "describe", lambda self: real(self) | {"peak_flops": peak})
    monkeypatch.setattr(meter, "STEPS_TO_JUDGE_MFU", 3)
    result = cli.train(num_iterations=4, dtype="bfloat16", **QUICK)
    assert ("likely cause: no torch.compile" in result.err) == warned
    assert (result.json["mfu"] is None) == (peak is None)


def test_cuda_graphs_are_refused_off_cuda(cli):
    assert cli.train(cuda_graphs=1).refused("--cuda-graphs")


@pytest.fixture
def short_ceiling(monkeypatch):
    monkeypatch.setitem(bench.MATMUL_SIDES, "cpu", (256,))
    monkeypatch.setattr(bench, "CEILING_S", 0.01)


def test_bench_times_the_step_of_train_without_any_data(cli, home, short_ceiling):
    assert bench.train_step is trainer.train_step and bench.new_state is start.new_state
    result = cli("bench", "--json", "--profile", *flags(cli.settings | {"data": "climbmix", "compile": 0})).json
    flops = cli("plan", "--json", *flags(cli.settings)).json["flops_per_token"]
    assert result["ceiling_share"] == pytest.approx(result["tok_per_sec"] * flops / result["matmul_ceiling_flops"])
    assert list(result["split_s"]) == ["data", "forward", "backward", "communication", "optimizer"]
    assert json.loads(Path("trace.json").read_text())["traceEvents"] and not list(home.glob("downloads"))


def test_bench_compares_kernels_and_fp8(cli, kernels, fp8_on_cpu, short_ceiling, monkeypatch):
    kernels["fa2"] = lambda *arguments: sdpa(*arguments)
    monkeypatch.setattr(bench, "fp8_obstacle", runtime.fp8_obstacle)
    variants = cli("bench", "--json", "--steps", 1, "--compile", 0, *flags(cli.settings | WIDE | QUICK)).json[
        "variants"
    ]
    assert {"fa2", "sdpa"} == {each["attention"] for each in variants} and sum(each["fp8"] for each in variants) == 1


@pytest.mark.slow
def test_doctor_on_a_healthy_machine(cli, tracking):
    checks = cli("doctor", "--json", *flags(cli.settings | {"tracking": 1})).json["checks"]
    assert {checks[name]["status"] for name in ("attention", "compiler", "data", "disk", "store", "tracking")} == {"ok"}


def test_doctor_gives_each_fault_its_remedy(cli, monkeypatch):
    class Forbidding(QuietHandler):
        def do_POST(self):
            self.reply(403)

    monkeypatch.setenv("CXX", "no-such-compiler")
    faults = {"tracking": 1, "store": "/dev/null/runs", "num_iterations": 10**13}
    with serving(Forbidding) as url:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url.replace("//", "//me:secret-word@"))
        result = cli("doctor", "--json", *flags(cli.settings | faults))
    checks = json.loads(result.out)["checks"]
    assert result.code == 1 and "secret-word" not in result.out + result.err
    assert list(checks) == list(doctor.CHECKS)
    for name, remedy in {
        "compiler": "g++",
        "disk": "NANOCHAT_HOME",
        "store": "--store",
        "tracking": "ALLOWED_HOSTS",
    }.items():
        assert checks[name]["status"] != "ok" and remedy in checks[name]["detail"] + checks[name]["remedy"]
