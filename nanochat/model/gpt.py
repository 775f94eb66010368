"""nanochat's GPT. Shapes: B rows, T positions, C width, H heads, D head width, V vocabulary.

This is the file to edit. Sizes, FLOPs, checkpoints and tracking all follow from the modules here.
In training, a kernel may stand in for a method marked `@fusable`, but only while the two compute the same.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanochat.model import fp8, key_offset, loss, sampled_softmax
from nanochat.model.attention import Kernel, sdpa
from nanochat.model.cache import KVCache
from nanochat.model.fusable import fusable, handed_on
from nanochat.model.key_offset import shifted
from nanochat.model.ngrams import NGrams
from nanochat.model_settings import ModelSettings

SMEAR_CHANNELS = 24
VALUE_GATE_CHANNELS = 12
ROTARY_BASE = 100_000
QK_SCALE = 1.2
ZEROS = (0.0, 0.0)  # for a map that writes to the residual stream, so that its branch starts silent


@dataclass(frozen=True)
class ModelConfig(ModelSettings):
    depth: int
    width: int
    heads: int
    kv_heads: int
    context: int
    vocab_size: int
    window_pattern: str
    ngram_rows: int = 0  # this and the next are the fast recipe's
    key_offset: bool = False

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def table_rows(self) -> int:
        return round_up(self.vocab_size, 64)

    @property
    def short_window(self) -> int:
        return round_up(math.ceil(self.context / 4), 128)

    def window(self, layer: int) -> int:
        """How many earlier positions the layer sees."""
        short = self.window_pattern[layer % len(self.window_pattern)] == "S" and layer != self.depth - 1
        return self.short_window if short else self.context

    def offsets_keys(self, layer: int) -> bool:
        return self.key_offset and self.window(layer) >= self.context

    def has_value_embedding(self, layer: int) -> bool:
        return (self.depth - 1 - layer) % 2 == 0


def round_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple


def rms(x: Tensor) -> Tensor:
    """RMSNorm (Zhang and Sennrich, 2019) over the last axis, with no learned gain."""
    return F.rms_norm(x, (x.size(-1),))


def rotary_angles(positions: Tensor, head_dim: int, dtype: torch.dtype, half: bool = False) -> Tensor:
    """cos and sin, (2, ..., T, 1, D/2). Computed for each pass, so that no prompt outgrows a table."""
    speeds = ROTARY_BASE ** (-torch.arange(0, head_dim, 2, device=positions.device, dtype=torch.float32) / head_dim)
    angles = positions[..., None, None] * (key_offset.stop_the_slow_half(speeds) if half else speeds)
    return torch.stack([angles.cos(), angles.sin()]).to(dtype)


def rotate(x: Tensor, rotary: Tensor) -> Tensor:
    """RoPE (Su et al., 2021), (B, T, H, D). It turns pairs of channels, so that q·k depends on their distance."""
    (a, b), (cos, sin) = x.chunk(2, dim=-1), rotary
    return torch.cat([a * cos + b * sin, b * cos - a * sin], dim=-1)


class Linear(nn.Module):
    """No bias. The weight is drawn from the range `uniform`, stays in float32, and is cast for each product."""

    def __init__(self, inputs: int, outputs: int, uniform: tuple[float, float]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs).uniform_(*uniform))
        self.fp8 = False

    def forward(self, x: Tensor) -> Tensor:
        if self.fp8 and torch.is_grad_enabled():  # FP8 is for training only
            return fp8.linear(x, self.weight)
        return F.linear(x, self.weight.to(x.dtype))


class Embedding(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)

    @fusable
    def forward(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.weight)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        C, D, u = config.width, config.head_dim, math.sqrt(3 / config.width)
        self.head_dim, self.window = D, config.window(layer)
        self.q = Linear(C, config.heads * D, (-u, u))
        self.k = Linear(C, config.kv_heads * D, (-u, u))
        self.v = Linear(C, config.kv_heads * D, (-u, u))
        self.out = Linear(C, C, ZEROS)
        if config.has_value_embedding(layer):
            self.value_gate = Linear(VALUE_GATE_CHANNELS, config.kv_heads, (0, 0.02))

    def forward(self, h: Tensor, value_embedding: Tensor | None, rotary: Tensor, attend: Kernel) -> Tensor:
        """Causal attention within the layer's window, (B, T, C) -> (B, T, C)."""
        q, k, v = self.qkv(h, value_embedding, rotary)
        return self.out(attend(q, k, v, self.window).flatten(2))

    @fusable
    def qkv(self, h: Tensor, value_embedding: Tensor | None, rotary: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (linear(h).unflatten(-1, (-1, self.head_dim)) for linear in (self.q, self.k, self.v))  # (B, T, H, D)
        # Value embeddings (modded-nanogpt, after ResFormer) give v a path from the token itself.
        if value_embedding is not None:
            v = v + self.gate(h)[..., None] * value_embedding.view(v.shape)
        # QK-norm (Henry et al., 2020) bounds the attention scores, which keeps high rates stable.
        q, k = QK_SCALE * rms(rotate(q, rotary)), QK_SCALE * rms(rotate(k, rotary))
        return q, k, v

    def gate(self, h: Tensor) -> Tensor:
        """How much of the value embedding each head takes, (B, T, H)."""
        return 3 * torch.sigmoid(self.value_gate(h[..., :VALUE_GATE_CHANNELS]))


class MLP(nn.Module):
    """(B, T, C) -> (B, T, 4C) -> (B, T, C), with the squared ReLU of Primer (So et al., 2021) as its activation."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        C, u = config.width, math.sqrt(3 / config.width)
        self.up = Linear(C, 4 * C, (-0.4 * u, 0.4 * u))
        self.down = Linear(4 * C, C, ZEROS)

    @fusable
    def forward(self, h: Tensor) -> Tensor:
        return self.down(F.relu(self.up(h)).square())


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        fraction = layer / max(config.depth - 1, 1)
        self.resid_lambda = nn.Parameter(torch.tensor(1.15 - 0.10 * fraction))
        self.x0_lambda = nn.Parameter(torch.tensor(0.20 - 0.15 * fraction))
        self.attention = Attention(config, layer)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, x0: Tensor, value_embedding: Tensor | None, rotary: Tensor, attend: Kernel) -> Tensor:
        """x and x0 are (B, T, C). The two scalars (modded-nanogpt) let each layer mix the embedding x0 back in."""
        x = self.resid_lambda * x + self.x0_lambda * x0
        x = x + self.attention(rms(x), value_embedding, rotary, attend)
        return x + self.mlp(rms(x))


class GPT(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.dtype = torch.float32  # of activations
        self.kernel: Kernel = sdpa
        self.fp8 = False
        C, V, u = config.width, config.table_rows, math.sqrt(3 / config.width)

        self.embedding = Embedding(torch.empty(V, C).normal_(0, 0.8))
        self.smear_gate = Linear(SMEAR_CHANNELS, 1, (0, 0.02))
        self.smear_lambda = nn.Parameter(torch.tensor(0.0))
        self.value_embeddings = nn.ModuleDict(
            {
                str(layer): Embedding(torch.empty(V, config.kv_heads * config.head_dim).uniform_(-u, u))
                for layer in range(config.depth)
                if config.has_value_embedding(layer)
            }
        )
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.depth))
        self.backout_lambda = nn.Parameter(torch.tensor(0.2))
        self.head = Linear(C, V, ZEROS)
        nn.init.normal_(self.head.weight, 0, 0.001)
        self.ngrams = NGrams(len(self.value_embeddings), config.ngram_rows, C) if config.ngram_rows else None
        if self.ngrams:  # their rows are narrow, and these maps add them to the value embeddings
            n, u = self.ngrams.columns, math.sqrt(3 / self.ngrams.columns)
            self.widen = nn.ModuleList(
                Linear(n, config.kv_heads * config.head_dim, (-u, u)) for _ in self.value_embeddings
            )

    def forward(self, tokens: Tensor, cache: KVCache | None = None, lengths: Tensor | None = None) -> Tensor:
        """The head's input, (B, T) -> (B, T, C). A cache is continued, and `lengths` tells it where padding starts."""
        T = tokens.size(1)
        positions = cache.begin(T, lengths) if cache else torch.arange(T, device=tokens.device)
        rotary = rotary_angles(positions, self.config.head_dim, self.dtype, self.config.key_offset)
        ngrams = self.ngrams(tokens, cache) if self.ngrams else ()

        looked_up = self.embedding(tokens).to(self.dtype)
        x = x0 = x_mid = self.smear(looked_up, cache.last_embedding if cache else None)
        for layer, block in enumerate(self.blocks):
            value_embedding = None
            if self.config.has_value_embedding(layer):
                value_embedding = self.value_embeddings[str(layer)](tokens).to(self.dtype)
                if ngrams:  # hashed n-gram tables (nanochat's pull request 854)
                    value_embedding = value_embedding + self.widen[layer // 2](ngrams[layer // 2].to(self.dtype))
            attend = partial(cache.attend, layer, self.kernel) if cache else self.kernel
            if self.config.offsets_keys(layer):  # from modded-nanogpt
                attend = partial(key_offset.with_offset, attend, cache, f"key {layer}" if cache else "")
            x, x0 = self.run_block(block, x, x0, value_embedding, rotary, attend)
            if layer == self.config.depth // 2:
                x_mid = x
        if cache:
            cache.finish(rms(looked_up), lengths)
        return self.back_out(x, x_mid)

    def smear(self, looked_up: Tensor, before: Tensor | None) -> Tensor:
        """Smear (modded-nanogpt) gives each token a share of the one before it, without spending attention on that."""
        x = rms(looked_up)
        previous = shifted(x, 0 if before is None else before)
        return x + self.smear_lambda * torch.sigmoid(self.smear_gate(x[..., :SMEAR_CHANNELS].contiguous())) * previous

    def back_out(self, x: Tensor, x_mid: Tensor) -> Tensor:
        """Backout (modded-nanogpt) takes the middle layer's features, which only later layers needed, out of x."""
        return rms(x - self.backout_lambda * x_mid)

    def logits(self, hidden: Tensor) -> Tensor:
        """(..., C) -> (..., vocab_size), in float32."""
        return loss.soft_cap(self.head(hidden)[..., : self.config.vocab_size].float())

    def cross_entropy(self, hidden: Tensor, targets: Tensor, ids: Tensor | None = None) -> Tensor:
        """Nats for each target, and zero where it is ignored: (N, C), (N,) -> (N,). Sampled softmax gives `ids`."""
        logits = self.logits(hidden)
        if ids is not None:
            logits, targets = logits[:, ids], sampled_softmax.among(ids, targets)
        return F.cross_entropy(logits, targets, ignore_index=loss.IGNORE, reduction="none")

    @fusable
    def summed_loss(self, hidden: Tensor, targets: Tensor, ids: Tensor | None = None) -> Tensor:
        """What training minimises: (B, T, C), (B, T) -> ()."""
        return self.cross_entropy(hidden.flatten(0, 1), targets.flatten(), ids).sum()

    # The mathematics end here. What follows is how they are run.

    def run_block(self, block: nn.Module, x: Tensor, x0: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
        """x0 comes back unchanged. Its gradient then passes through each block, whose kernels add to it in passing."""
        return block(x, x0, *others), handed_on(x0)

    @torch.no_grad()
    def token_losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """(..., C), (...) -> (...), a chunk at a time, so that the logits of all positions never exist together."""
        size = loss.chunk_positions(self.head.weight)
        chunks = zip(hidden.flatten(0, -2).split(size), targets.flatten().split(size), strict=True)
        return torch.cat([self.cross_entropy(*chunk) for chunk in chunks]).view(targets.shape)

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    def place(self, device: torch.device, dtype: torch.dtype, kernel: Kernel) -> "GPT":
        """It is left in evaluation mode. Only a training pass leaves that."""
        self.dtype, self.kernel = dtype, kernel
        for module in self.modules():
            if isinstance(module, Embedding | nn.Embedding | NGrams):
                module.to(torch.bfloat16 if dtype == torch.bfloat16 else torch.float32)
        return self.to(device).eval()

    def for_inference(self) -> "GPT":
        """Cast the weights once, rather than for each product."""
        for module in self.modules():
            if isinstance(module, Linear):
                module.to(self.dtype)
        return self.requires_grad_(False).eval()

    def use_fp8(self, on: bool) -> None:
        """In the MLPs, and in the head's kernel. Attention's maps are too small to repay their casts."""
        self.fp8 = on
        for name, module in self.named_modules():
            if isinstance(module, Linear):
                module.fp8 = on and ".mlp." in name and fp8.suits(module.weight)

    def compile_regions(self, **options: Any) -> None:
        """Compile piece by piece, not as one graph.

        Layers of one kind then share their code, so that depth adds no compile time, and the table lookups
        stay outside: their compiled backward pass adds in no fixed order, which would make resume inexact.
        """
        for name in ("smear", "run_block", "back_out", "cross_entropy"):
            setattr(self, name, torch.compile(getattr(self, name), dynamic=False, **options))
        if self.ngrams:
            self.ngrams.hash = torch.compile(self.ngrams.hash, dynamic=False, **options)  # type: ignore[method-assign]
