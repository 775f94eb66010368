"""What would otherwise first go wrong on a GPU, and proof that the GPU's own checks can fail."""

from collections import Counter

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from gpu.gradients import assert_right_gradients
from helpers import after_each_step, flags, sigterm_after
from nanochat.config import Execution, Experiment
from nanochat.device import runtime
from nanochat.device.runtime import choose_runtime
from nanochat.model import gpt
from nanochat.model.attention import sdpa
from nanochat.model.kernels import choice, embedding, mlp, qkv
from nanochat.plan import make_plan
from nanochat.train.setup import new_state
from second_device import DEVICE, SecondDevice
from tasks import write_bundle

SMALL = Experiment(depth=3, aspect_ratio=16, head_dim=16, max_seq_len=40, vocab_size=300, total_batch_size=80)
ONE_ROW = {"num_iterations": 1, "total_batch_size": 32, "eval_tokens": 32}


def small_state(dtype):
    execution = Execution(device="cpu", dtype=dtype, device_batch_size=1)
    state, choices = new_state(SMALL, make_plan(SMALL), choose_runtime(execution, 0))
    assert choices["kernels"] == ", ".join(choice.FUSIONS)
    return state


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.slow
def test_the_gradient_check_passes_the_fused_model(untried_kernels, dtype):
    assert_right_gradients(small_state(dtype), 2)


def scaled_backward(function, index):
    def backward(*arguments, real=function.backward):
        return tuple(
            grad * 1.2 if at == index and grad is not None else grad for at, grad in enumerate(real(*arguments))
        )

    return function, "backward", staticmethod(backward)


PLANTED = {
    "blocks.0.mlp.up.weight": scaled_backward(mlp._MLP, 1),
    "blocks.2.attention.value_gate.weight": scaled_backward(qkv._QKV, 3),
    "embedding.weight": (embedding, "add_rows", lambda table, tokens, rows: table.index_copy_(0, tokens, rows)),
}


@pytest.mark.parametrize("parameter", PLANTED)
def test_a_planted_wrong_gradient_fails_the_check_even_in_16_bits(untried_kernels, monkeypatch, parameter):
    monkeypatch.setattr(*PLANTED[parameter])
    with pytest.raises(AssertionError, match=f"'{parameter}'"):
        assert_right_gradients(small_state("bfloat16"), 2)


@pytest.mark.parametrize("fault", ["no blocks", "no gradient for k"])
def test_a_model_that_skips_work_fails_the_check(untried_kernels, fault):
    state = small_state("bfloat16")
    if fault == "no blocks":
        for block in state.model.blocks:
            block.forward = lambda x, x0, *rest, block=block: block.resid_lambda * x + block.x0_lambda * x0
    else:
        state.model.kernel = lambda q, k, v, window: sdpa(q, k.detach(), v, window)
    with pytest.raises(AssertionError, match=r"attention\.k\.weight"):
        assert_right_gradients(state, 2)


@pytest.fixture
def second_device(monkeypatch):
    monkeypatch.setattr(runtime, "_choose_device", lambda wanted: (DEVICE, "a stand-in"))
    return SecondDevice()


def test_no_tensor_is_on_the_wrong_device_in_training_resuming_scoring_or_chat(cli, second_device, tmp_path):
    cli.settings |= {"sample_every": 6, "core_metric_every": 6, "eval_bundle": write_bundle(tmp_path / "bundle")}
    with second_device:
        with sigterm_after(2):
            assert cli.train().code == 75
        assert cli.train().json["core"] is not None
        assert cli("eval", "--model", "tiny", "--what", "bpb,sample", "--tracking", 0).code == 0
        assert cli("chat", *flags({"model": "tiny", "prompt": "a", "max_tokens": 3})).code == 0
    assert second_device.operations > 1000 and not second_device.mixed_at


def test_nor_on_the_way_into_the_fused_kernels(cli, second_device, untried_kernels):
    with second_device:
        assert "qkv" in cli.train(**ONE_ROW).json["attempts"][0]["runtime"]["kernels"]
    assert second_device.operations > 100 and not second_device.mixed_at


def test_a_tensor_on_the_wrong_device_would_be_found(cli, second_device, monkeypatch):
    real = gpt.rotary_angles
    monkeypatch.setattr(gpt, "rotary_angles", lambda positions, *rest: real(torch.arange(len(positions)), *rest))
    with second_device:
        cli.train(**ONE_ROW)
    assert any("gpt.py" in place for place in second_device.mixed_at)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", [0, 1])
def test_a_run_compiles_each_kind_of_block_once_whole_and_never_again(cli, untried_kernels, monkeypatch, kernels):
    """Eight layers have three kinds between them. Neither new rates nor a short last batch may compile anything."""
    graphs, compiled_by_step = Counter(), []

    def backend(graph, inputs):
        graphs["block" if "resid_lambda" in graph.code else "other", torch.is_grad_enabled()] += 1
        return aot_autograd(fw_compiler=lambda graph, inputs: make_boxed_func(graph))(graph, inputs)

    def compile_whole(function, real=torch.compile, **options):
        return real(function, **options | {"backend": backend, "fullgraph": True})

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", compile_whole)
    monkeypatch.setattr("nanochat.train.warmup.Worker.call", lambda *arguments: None)
    cli.settings |= {"depth": 8, "aspect_ratio": 4, "total_batch_size": 64, "num_iterations": 3, "eval_tokens": 96}
    with after_each_step(lambda state: compiled_by_step.append(graphs.total())):
        result = cli.train(compile=1, kernels=kernels, eval_every=2, sample_every=2)
    assert (result.json["attempts"][0]["runtime"]["kernels"] != "none") == kernels
    assert graphs["block", True] == graphs["block", False] == 4  # and the first layer, where x is x0
    assert set(compiled_by_step) == {graphs.total()}


@pytest.mark.slow
def test_the_fused_kernels_pass_their_trials_and_the_gradient_check_under_inductor(interpreter):
    torch.compiler.reset()
    execution = Execution(device="cpu", dtype="bfloat16", device_batch_size=1, compile=True)
    state, choices = new_state(SMALL, make_plan(SMALL), choose_runtime(execution, 0))
    assert choices["kernels"] == ", ".join(choice.FUSIONS)
    assert_right_gradients(state, 2)
