"""The attention kernels and the cache. The CUDA call is checked for its arguments; the kernel itself needs a GPU."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch._functorch._aot_autograd.autograd_cache import check_cacheable
from torch.nn.attention import SDPBackend

from models import lively_model
from nanochat.device.runtime import configure_compiler
from nanochat.model import attention
from nanochat.model.attention import by_window, flash_package, sdpa, torch_flash
from nanochat.model.cache import KVCache
from nanochat.model.fusable import set_stand_in
from nanochat.model.generate import greedy
from nanochat.model.gpt import GPT, ModelConfig
from nanochat.model.kernels import chunked_loss

D12 = ModelConfig(12, 768, 6, 6, 2048, 32768, "SSSL")


def by_definition(q, k, v, left, right=0):
    """(B, T, H, D); a limit of -1 is none."""
    k, v = (x.repeat_interleave(q.size(2) // x.size(2), dim=2) for x in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) / q.size(-1) ** 0.5
    distance = torch.arange(q.size(1))[:, None] - torch.arange(q.size(1))
    hidden = ((distance > left) & (left >= 0)) | ((-distance > right) & (right >= 0))
    return torch.einsum("bhij,bjhd->bihd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v)


@pytest.fixture
def flash_on_cpu():
    """CPU stand-ins for the two CUDA operators, which obey the arguments that they are given."""

    def attend(q, k, v, starts, longest, causal, window_size_left, window_size_right, scale=None, **unused):
        assert starts.dtype == torch.int32 and starts[0] == 0 and starts[-1] == len(q) and q.ndim == 3
        assert scale is None and k.shape == q.shape and longest == starts.diff().max()
        pieces = zip(*(x.split(starts.diff().tolist()) for x in (q, k, v)), strict=True)
        right = 0 if causal else window_size_right
        return torch.cat([by_definition(*(x[None] for x in piece), window_size_left, right)[0] for piece in pieces])

    def forward(q, k, v, starts, key_starts, max_q, max_k, dropout, causal, debug, **options):
        assert torch.equal(starts, key_starts) and max_q == max_k and dropout == 0
        y = attend(q, k, v, starts, max_q, causal, **options)
        return y, q.new_zeros(q.size(1), q.size(0)), *(torch.zeros(2) for _ in range(3))

    def backward(grad, q, k, v, y, lse, starts, key_starts, max_q, max_k, dropout, causal, rng, unused, **options):
        def gradients():
            leaves = [x.detach().requires_grad_() for x in (q, k, v)]
            return torch.autograd.grad(attend(*leaves, starts, max_q, causal, **options), leaves, grad)

        with ThreadPoolExecutor(1) as pool:  # autograd is off inside an operator, but only on its thread
            return pool.submit(gradients).result()

    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", forward, "CPU")
    library.impl("_flash_attention_backward", backward, "CPU")
    yield
    library._destroy()


@pytest.mark.parametrize("kernel", [sdpa, torch_flash])
@pytest.mark.parametrize("kv_heads", [4, 2])
@pytest.mark.parametrize(("length", "window"), [(24, 5), (24, 22), (24, 23), (24, 128), (300, 128), (600, 128)])
def test_kernels_match_the_definition(flash_on_cpu, kernel, kv_heads, length, window):
    torch.manual_seed(0)
    inputs = [torch.randn(2, length, heads, 8, requires_grad=True) for heads in (4, kv_heads, kv_heads)]
    actual, expected = kernel(*inputs, window), by_definition(*inputs, window)
    torch.testing.assert_close(actual, expected)
    direction = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, direction) for y in (actual, expected)))


def as_flash_attn(q, k, v, causal=False, window_size=(-1, -1)):
    """What the flash-attn packages document of their function."""
    return by_definition(q, k, v, window_size[0], 0 if causal else window_size[1])


@pytest.mark.parametrize("window", [5, 22, 23, 128])
def test_the_call_to_flash_attn(window):
    q, k, v = torch.randn(2, 24, 4, 8), torch.randn(2, 24, 2, 8), torch.randn(2, 24, 2, 8)
    torch.testing.assert_close(flash_package(as_flash_attn, q, k, v, window), by_definition(q, k, v, window))


@pytest.mark.parametrize(
    ("kernel", "fp8", "backend"),
    [
        pytest.param(torch_flash, False, None, id="uncompiled"),
        pytest.param(torch_flash, False, "aot_eager", id="torch-flash", marks=pytest.mark.slow),
        pytest.param(sdpa, False, "aot_eager", id="sdpa", marks=pytest.mark.slow),
        pytest.param(partial(by_window, {2048: sdpa}, 2048), False, "aot_eager", id="mixed", marks=pytest.mark.slow),
        pytest.param(torch_flash, True, "aot_eager", id="fp8", marks=pytest.mark.slow),
    ],
)
def test_d12_runs_and_traces_whole_on_the_meta_device(kernel, fp8, backend):
    torch.compiler.reset()
    with torch.device("meta"):
        model = GPT(D12)
        tokens = torch.zeros(32, 2048, dtype=torch.long)
    model.place(torch.device("meta"), torch.bfloat16, kernel).use_fp8(fp8)
    set_stand_in(model, "summed_loss", chunked_loss.fused)

    def loss(tokens):
        return model.summed_loss(model(tokens), tokens)

    (torch.compile(loss, fullgraph=True, backend=backend) if backend else loss)(tokens).backward()
    assert all(parameter.grad.shape == parameter.shape for parameter in model.parameters())


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(("length", "window", "kv_heads"), [(300, 128, 2), (256, 5, 4)])
def test_flex_attention_matches_the_definition_and_has_no_graph_break(monkeypatch, length, window, kv_heads):
    """Through torch's unfused form of it, which has a backward pass on any device."""
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *arguments: None)
    inputs = [torch.randn(2, length, heads, 16, requires_grad=True) for heads in (4, kv_heads, kv_heads)]
    flex = torch.compile(attention.flex_kernel(length, window, torch.device("cpu")), fullgraph=True, backend="eager")
    actual, expected = flex(*inputs, window), by_definition(*inputs, window)
    torch.testing.assert_close(actual, expected)
    direction = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, direction) for y in (actual, expected)))


def test_the_cudnn_wrapper_has_no_graph_break_and_a_warm_start_can_find_it():
    """Only as far as capture: the backend itself is chosen on a GPU."""
    configure_compiler()
    q = torch.empty(2, 256, 6, 128, dtype=torch.bfloat16)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "SDPBackend", SimpleNamespace(CUDNN_ATTENTION=SDPBackend.MATH))
        compiled = torch.compile(
            attention.cudnn, fullgraph=True, backend=lambda graph, _: check_cacheable(graph) or graph
        )
        assert compiled(q, q, q, 256).shape == q.shape


@torch.no_grad()
def test_cached_rows_of_unlike_lengths_match_plain_passes_beyond_window_and_context():
    model, tokens = lively_model(), torch.randint(300, (2, 400))
    lengths, cache = torch.tensor([300, 7]), KVCache(2, 340, torch.device("cpu"))
    model(tokens[:, :300], cache, lengths)
    rows = torch.tensor([0, 1, 1])
    cache.select(rows)
    endings = torch.randint(300, (3, 40))
    for row, ending, actual in zip(rows, endings, model(endings, cache), strict=True):
        expected = model(torch.cat([tokens[row, : lengths[row]], ending])[None])[0, -40:]
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
@pytest.mark.parametrize("lengths", [(125, 3), (125,), (250, 250)])  # across the window, and the context
def test_greedy_matches_uncached_decoding(lengths):
    model = lively_model()
    prompts = [torch.randint(300, (length,)).tolist() for length in lengths]
    for prompt, actual in zip(prompts, greedy(model, prompts, 12), strict=True):
        tokens = list(prompt)
        for _ in range(12):
            tokens.append(model.logits(model(torch.tensor([tokens])))[0, -1].argmax().item())
        assert actual == tokens[len(prompt) :]
