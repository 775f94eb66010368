"""Each fused kernel against the plain module, in Triton's interpreter, and compiled for GPUs that are not here."""

import gc
import json
import subprocess
import sys
import weakref
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves

from helpers import ROOT
from nanochat.model import gpt, loss
from nanochat.model.attention import sdpa
from nanochat.model.gpt import GPT, ModelConfig, rotary_angles
from nanochat.model.kernels import chunked_loss, cross_entropy, embedding, mlp, product, qkv, quantize
from nanochat.model.kernels.trial import random_tokens, randomise

CPU = torch.device("cpu")
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}  # for one program; the first is that of the smallest Ampere cards

pytestmark = pytest.mark.usefixtures("interpreter")


def model_of(dtype, width=32, heads=2, kv_heads=2, vocab_size=64):
    torch.manual_seed(0)
    model = GPT(ModelConfig(2, width, heads, kv_heads, 64, vocab_size, "SL"))
    randomise(model)
    return model.place(CPU, dtype, sdpa)


def results(function, module, args, dtype):
    args = [x.to(dtype).detach().requires_grad_(x.requires_grad) if is_float(x) else x for x in args]
    module.zero_grad()
    outputs = tree_leaves(function(*args))
    generator = torch.Generator().manual_seed(1)
    directions = [torch.randn(y.shape, generator=generator).bfloat16().to(y.dtype) for y in outputs]
    torch.autograd.backward(outputs, directions)
    grads = [x.grad for x in (*args, *module.parameters()) if is_float(x) and x.grad is not None]
    return [each.detach().float() for each in outputs + grads]


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def assert_matches(fused, module, plain, args, dtype):
    """Every element of every output and gradient, against the plain code in float32."""
    args = [x.to(dtype) if is_float(x) else x for x in args]
    actual = results(partial(fused, module), module, args, dtype)
    expected = results(plain, module.float(), args, torch.float32)
    tolerance = 2e-5 if dtype == torch.float32 else 0.04
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=2 * tolerance * theirs.square().mean().sqrt())
        assert (ours - theirs).norm() <= tolerance / 3 * theirs.norm()


@pytest.fixture(params=[(132, True), (5, False)], ids=["hopper", "few processors"])
def card(request, monkeypatch):
    """The second has smaller tiles, several for each program, and programs that run out of them."""
    monkeypatch.setattr(product, "card", lambda x: request.param)


@DTYPES
@pytest.mark.parametrize(("positions", "width"), [(1, 24), (128, 64), (110, 88)])
def test_mlp(dtype, card, positions, width):
    module = model_of(dtype, width, 1, 1).blocks[0].mlp
    h = torch.randn(2, positions, width, requires_grad=True)
    assert_matches(mlp.fused, module, module, [h], dtype)


def errors_in_fp8(fused, model, module, plain, args):
    expected = results(plain, module, args, torch.float32)
    model.use_fp8(True)
    actual = results(partial(fused, module), module, args, torch.bfloat16)
    return [((ours - theirs).norm() / theirs.norm()).item() for ours, theirs in zip(actual, expected, strict=True)]


@pytest.mark.parametrize("size", [1e-4, 1, 1e3])
def test_mlp_in_fp8_whatever_the_sizes_of_its_input_and_its_neurons(fp8_on_cpu, card, size):
    model = model_of(torch.float32, 144, 1, 1)
    module, h = model.blocks[0].mlp, (size * torch.randn(2, 72, 144)).requires_grad_()
    module.up.weight.data[0] *= 30  # one neuron that would leave the others no room
    module.down.weight.data[:, 0] /= 900
    errors = errors_in_fp8(mlp.fused, model, module, module, [h])
    assert min(errors) > 0.02 and max(errors) < 0.13, errors


def test_mlp_in_fp8_at_its_bound_and_with_the_silent_branch_of_a_new_model(fp8_on_cpu):
    model = GPT(ModelConfig(2, 128, 1, 1, 64, 64, "SL"))
    module = model.blocks[0].mlp
    h = (9 * module.up.weight[None, :16]).detach().requires_grad_()  # each in line with a neuron: the largest product
    expected = results(module, module, [h], torch.float32)
    model.use_fp8(True)
    actual = results(partial(mlp.fused, module), module, [h], torch.bfloat16)
    assert not any(each.any() for each in actual[:3]) and (actual[3] - expected[3]).norm() < 0.1 * expected[3].norm()


@pytest.mark.parametrize("dtype", [quantize.E4M3, quantize.E5M2])
def test_quantising_rounds_as_torch_does_in_both_layouts(dtype):
    torch.manual_seed(0)
    x, factors = (torch.randn(70, 80) * torch.rand(70, 80) ** 8).clamp(-1, 1), torch.rand(70)
    values, transposed = quantize.quantize(x, factors, dtype)
    expected = (x * (factors[:, None] * torch.finfo(dtype).max)).to(dtype).float()
    assert torch.equal(values.float(), expected) and torch.equal(transposed.float(), expected.T)


@DTYPES
@pytest.mark.parametrize("layer", [0, 1], ids=["no value embedding", "value embedding"])
@pytest.mark.parametrize(
    ("length", "head_dim", "heads", "kv_heads"), [(30, 128, 3, 1), (37, 24, 4, 2), (5, 8, 3, 3), (3, 256, 1, 1)]
)
def test_qkv(dtype, card, layer, length, head_dim, heads, kv_heads):
    module = model_of(dtype, heads * head_dim, heads, kv_heads).blocks[layer].attention
    h = torch.randn(3, length, heads * head_dim, requires_grad=True)
    values = torch.randn(3, length, kv_heads * head_dim, requires_grad=True) if layer else None
    rotary = rotary_angles(torch.arange(length), head_dim, dtype)
    assert_matches(qkv.fused, module, module.qkv, [h, values, rotary], dtype)


def test_qkv_of_a_zero_or_tiny_input_and_another_scale(monkeypatch):
    monkeypatch.setattr(gpt, "QK_SCALE", 0.9)
    module, h = model_of(torch.float32).blocks[0].attention, torch.randn(1, 3, 32)
    h = (h * torch.tensor([0, 1e-4, 1e-3])[:, None]).requires_grad_()  # where the norm's epsilon shows
    rotary = rotary_angles(torch.arange(3), 16, torch.float32)
    assert_matches(qkv.fused, module, module.qkv, [h, None, rotary], torch.float32)


@DTYPES
@pytest.mark.parametrize("fused", [chunked_loss.fused, cross_entropy.fused], ids=["chunked", "triton"])
@pytest.mark.parametrize(("vocab_size", "gain", "cap"), [(64, 0.01, 15), (50, 1, 15), (4100, 1, 7.5)])
def test_loss(monkeypatch, dtype, fused, vocab_size, gain, cap):
    monkeypatch.setattr(loss, "SOFT_CAP", cap)
    monkeypatch.setattr(loss, "MIN_CHUNK_POSITIONS", 16)
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", 1)
    model = model_of(dtype, vocab_size=vocab_size)
    model.head.weight.data = (gain * model.head.weight.data).bfloat16().float()
    hidden, targets = torch.randn(2, 19, 32, requires_grad=True), torch.randint(vocab_size, (2, 19))
    targets[0, ::3], targets[1, :2] = loss.IGNORE, torch.tensor([0, vocab_size - 1])
    assert_matches(fused, model, model.summed_loss, [hidden, targets], dtype)
    each = model.cross_entropy(hidden.flatten(0, 1), targets.flatten())
    torch.testing.assert_close(model.token_losses(hidden, targets).flatten(), each)


@pytest.mark.parametrize("ids", [None, torch.arange(0, 300, 2)], ids=["whole", "sampled"])
def test_loss_in_fp8(fp8_on_cpu, card, ids):
    model = model_of(torch.float32, 128, vocab_size=300)
    hidden, targets = torch.randn(2, 72, 128, requires_grad=True), 2 * torch.randint(150, (2, 72))
    targets[0, ::3] = loss.IGNORE
    loss_error, *errors = errors_in_fp8(cross_entropy.fused, model, model, model.summed_loss, [hidden, targets, ids])
    assert loss_error < 0.005 and min(errors) > 0.02 and max(errors) < 0.13, errors


def test_a_pass_that_is_given_up_leaves_nothing_alive():
    """Or a pass that ran out of memory would still hold its activations when it is tried with half the rows."""
    kept = torch.randn(1, 8, 32, requires_grad=True)
    reference = weakref.ref(kept)
    cross_entropy.fused(model_of(torch.float32), kept.sin(), torch.ones(1, 8, dtype=torch.long))
    del kept
    gc.collect()
    assert reference() is None


def fused_score(raw, targets, vocab_size):
    losses, grad, factors = cross_entropy.score(raw, torch.eye(raw.size(1)), None, targets, vocab_size, raw.dtype)
    return losses, grad, factors[:, None]


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
@pytest.mark.parametrize("score", [chunked_loss.score_chunk, fused_score], ids=["chunked", "triton"])
def test_loss_at_the_extremes(monkeypatch, score):
    monkeypatch.setattr(loss, "SOFT_CAP", chunked_loss.LARGEST_CAP)
    raw = torch.tensor([[1e4] * 64, [-1e4] * 64, [1.0] * 64, [torch.nan] * 64])
    losses, grad, factors = score(raw, torch.tensor([3, 3, loss.IGNORE, 3]), 50)
    assert losses[:3].tolist() == pytest.approx([3.912, 3.912, 0], abs=1e-3) and losses[3].isnan()
    assert not (grad * factors)[:3].any()


@DTYPES
@pytest.mark.parametrize(("positions", "width"), [(1, 24), (32, 128), (333, 136)])
def test_embedding(dtype, positions, width):
    module = model_of(dtype, width, 1, 1, vocab_size=300).embedding
    tokens = random_tokens((2, positions), 300, CPU)
    tokens[1, positions // 2 :] = 299  # like padding: one long run, at the very end of the order
    assert_matches(embedding.fused, module, module, [tokens], dtype)


def test_embedding_gradients_add_up_in_place_and_lose_no_small_terms():
    module = model_of(torch.bfloat16).embedding
    grad = module.weight.grad = torch.zeros_like(module.weight)
    for _ in range(2):
        embedding.fused(module, torch.full((1, 1024), 5)).sum().backward()
    assert module.weight.grad is grad and (grad[5] == 2048).all()  # adding one by one in bf16 stops at 256
    assert grad.count_nonzero() == grad.size(1)


@pytest.mark.slow
def test_each_kernel_compiles_for_ampere_and_hopper_without_spills(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    output = subprocess.check_output([sys.executable, ROOT / "benchmarks/kernel_resources.py"], text=True)
    kernels = [json.loads(line) for line in output.splitlines()]
    built = {(each["sm"], each["depth"], each["kernel"].split()[0], "FP8" in each["kernel"]) for each in kernels}
    names = [(sm, name, False) for sm in (80, 90) for name in ("mlp", "qkv", "cross_entropy", "embedding")]
    names += [(90, name, True) for name in ("mlp", "cross_entropy", "quantize")]
    assert built == {(sm, depth, name, fp8) for sm, name, fp8 in names for depth in (12, 24)}
    for each in kernels:
        assert each["spilled_bytes"] == 0 and each["shared_bytes"] <= SHARED_BYTES[each["sm"]], each
        is_product = each["kernel"].startswith(("mlp", "cross_entropy", "qkv forward"))
        assert each["wgmma"] == (each["sm"] == 90 and is_product) and each["loads_ahead"] >= is_product, each
