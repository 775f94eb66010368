"""Muon for the matrices inside the blocks, AdamW for the rest."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import Any

import torch
from torch import Tensor

from nanochat.config import Experiment
from nanochat.device.ranks import Ranks
from nanochat.errors import UserError
from nanochat.model.diagnostics import diagnose
from nanochat.model.gpt import GPT, round_up
from nanochat.plan import Rates

# Polar Express (Amsel et al., 2025): a, b and c for each round of `orthogonalize`.
POLAR_EXPRESS = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)
NORMUON_BETA = 0.9
NGRAM_BETA = 0.995

Lap = Callable[[str], None]  # told the name of each part of a step as it ends


def no_lap(part: str) -> None:
    """Only `bench` times the parts."""


@dataclass(frozen=True)
class AdamW:
    lr: float
    betas: tuple[float, float]
    decay: float


def adamw_rules(experiment: Experiment, width: int, batch_lr_scale: float) -> dict[str, AdamW]:
    """By pattern of parameter name; the first match applies. A matrix in a block that matches none uses Muon."""
    table_scale = batch_lr_scale * math.sqrt(768 / width)
    scalar_lr = batch_lr_scale * experiment.scalar_lr
    mixing = AdamW(0.2, (0.8, 0.95), 0.0)
    return {
        "head.*": AdamW(experiment.unembedding_lr * table_scale, (0.8, 0.96), 0.01),
        "embedding.*": AdamW(experiment.embedding_lr * table_scale, (0.8, 0.995), 0.001),
        "value_embeddings.*": AdamW(0.5 * experiment.embedding_lr * table_scale, (0.8, 0.995), 0.01),
        "widen.*": AdamW(experiment.unembedding_lr * table_scale, (0.8, 0.96), 0.01),
        "*.resid_lambda": AdamW(0.01 * scalar_lr, (0.8, 0.95), 0.05),
        "*.x0_lambda": AdamW(scalar_lr, (0.96, 0.95), 0.0),
        "smear_*": mixing,
        "backout_lambda": mixing,
    }


def adamw_update(
    weight: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    *,
    lr: Tensor,
    beta1: Tensor,
    beta2: Tensor,
    decay: Tensor,
    correction1: Tensor,
    correction2: Tensor,
) -> None:
    """AdamW (Loshchilov and Hutter, 2019), in float32 whatever the tensors are kept in.

    The first four have one shape, (N,). The settings are scalar tensors, so that a new rate compiles nothing.
    """
    grad = grad.float()
    new_mean = mean.float().lerp(grad, 1 - beta1)
    new_square = square.float().lerp(grad.square(), 1 - beta2)
    direction = (new_mean / correction1) / ((new_square / correction2).sqrt() + 1e-10)
    weight.copy_(weight.float() * (1 - lr * decay) - lr * direction)
    mean.copy_(new_mean)
    square.copy_(new_square)


def sum_by_row(index: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """For N positions that each read a row: where each finds the sum over all that read its row, and those sums.

    torch.unique would wait for the device, and index_add, like any compiled form of this, would add in no fixed order.
    """
    slot = torch.searchsorted(index.sort().values, index)
    return slot, torch.ops.aten.embedding_dense_backward(grad.float(), slot, len(index), -1, False)


def ngram_update(
    table: Tensor, square: Tensor, index: Tensor, slot: Tensor, sums: Tensor, *, lr: Tensor, correction: Tensor
) -> None:
    """RMSProp with one moment for each row, and no momentum, so that only the rows that were read move.

    The table is (R, columns) and `square` is (R,). Positions that read the same row all write the same to it.
    """
    grad = sums.index_select(0, slot)
    square.mul_(NGRAM_BETA)
    new_square = square[index] + (1 - NGRAM_BETA) * grad.square().mean(dim=1)
    square.index_copy_(0, index, new_square)
    rows = table.index_select(0, index) - lr * grad / ((new_square[:, None] / correction).sqrt() + 1e-10)
    table.index_copy_(0, index, rows.to(table.dtype))


def muon_update(
    weight: Tensor,
    grad: Tensor,
    momentum: Tensor,
    variance: Tensor,
    *,
    lr: Tensor,
    mu: Tensor,
    decay: Tensor,
    dtype: torch.dtype,
) -> None:
    """Muon (Jordan et al., 2024): Nesterov momentum, orthogonalized so that every direction moves about equally.

    The first three are stacks of matrices, (K, rows, columns). `variance` is the same with its shorter side cut to 1.
    """
    rows, columns = weight.shape[1:]
    momentum.lerp_(grad, 1 - mu)
    x = orthogonalize(grad.lerp(momentum, mu).to(dtype)).float()

    # Muon+: five rounds fall a little short, so give x the norm that an orthogonal matrix has.
    x = x * (math.sqrt(min(rows, columns)) / _norm(x).clamp_min(1e-6))

    # NorMuon (Li et al., 2025): even out the update over the neurons, keeping its size.
    variance.lerp_(x.square().mean(dim=-1 if rows >= columns else -2, keepdim=True), 1 - NORMUON_BETA)
    evened = x * variance.clamp_min(1e-10).rsqrt()
    x = evened * (_norm(x) / _norm(evened).clamp_min(1e-10))

    # Cautious weight decay (Chen et al., 2025): decay only where it pulls the same way as the update.
    weight.sub_(lr * (x + decay * weight * (x * weight >= 0)))


def orthogonalize(x: Tensor) -> Tensor:
    """Move each matrix's singular values towards 1 by products alone, (K, rows, columns)."""
    rows, columns = x.shape[1:]
    # MuonEq: rows of equal norm make x better conditioned. Its singular values must then start below 1.
    x = x * (_norm(x) / math.sqrt(rows) / x.norm(dim=-1, keepdim=True).clamp_min(1e-6))
    x = x / (1.01 * _norm(x) + 1e-6)
    for a, b, c in POLAR_EXPRESS:
        gram = x.mT @ x if rows > columns else x @ x.mT  # the smaller of the two
        polynomial = b * gram + c * (gram @ gram)
        x = a * x + (x @ polynomial if rows > columns else polynomial @ x)
    return x


def _norm(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True)


class Group:
    """Parameters that one call updates, kept with their gradients as slices of one stack.

    The stack's units are matrices for Muon and single values for AdamW. Each rank updates an equal share of them,
    padded with zeros, and holds buffers for that share alone.
    """

    def __init__(self, parameters: dict[str, torch.nn.Parameter], rule: AdamW | None, ranks: Ranks) -> None:
        first = next(iter(parameters.values()))
        self.names, self.rule, self._shape = list(parameters), rule, first.shape
        units, unit_shape = (len(parameters) * first.numel(), ()) if rule else (len(parameters), first.shape)
        self.weights = first.new_zeros(round_up(units, ranks.size), *unit_shape)
        self.grads = torch.zeros_like(self.weights)
        weights, grads = self.by_name(self.weights), self.by_name(self.grads)
        for name, parameter in parameters.items():
            parameter.data, parameter.grad = weights[name].copy_(parameter.data), grads[name]

        self.own = ranks.share_of(len(self.weights))
        shard = self.weights[self.own]
        if rule:
            self.buffers = {"mean": torch.zeros_like(shard), "square": torch.zeros_like(shard)}
        else:
            count, rows, columns = shard.shape
            variance = shard.new_zeros((count, rows, 1) if rows >= columns else (count, 1, columns))
            self.buffers = {"momentum": torch.zeros_like(shard), "variance": variance}

    def by_name(self, stack: Tensor) -> dict[str, Tensor]:
        """Each parameter's view of a whole stack."""
        if self.rule:
            stack = stack[: len(self.names) * self._shape.numel()].view(len(self.names), *self._shape)
        return {name: stack[index] for index, name in enumerate(self.names)}


class Optimizer:
    def __init__(self, model: GPT, experiment: Experiment, batch_lr_scale: float, ranks: Ranks = Ranks()) -> None:
        self.ranks = ranks
        self.earlier_steps = 0  # behind moments taken over from another run
        self.matrix_lr = experiment.matrix_lr * batch_lr_scale
        self.ngrams, self.ngram_lr = model.ngrams, experiment.ngram_lr * batch_lr_scale
        if self.ngrams:
            self.ngram_square = torch.zeros(self.ngrams.weight.shape[:2], device=model.device)
        self.muon_dtype = torch.bfloat16 if model.dtype == torch.bfloat16 else torch.float32
        self.adamw_update, self.muon_update, self.ngram_update = adamw_update, muon_update, ngram_update
        rules = adamw_rules(experiment, model.config.width, batch_lr_scale)
        grouped: dict[tuple[Any, ...], dict[str, torch.nn.Parameter]] = defaultdict(dict)
        for name, parameter in model.named_parameters():
            rule = next((rule for pattern, rule in rules.items() if fnmatch(name, pattern)), None)
            if rule is None and not (name.startswith("blocks.") and parameter.ndim == 2):
                raise UserError(f"No optimizer rule covers the parameter {name}. Add one to adamw_rules in optim.py.")
            too_large_to_stack = rule is not None and parameter.ndim > 1
            grouped[rule, parameter.shape, name if too_large_to_stack else None][name] = parameter
        self.groups = [Group(parameters, key[0], self.ranks) for key, parameters in grouped.items()]

    def compile(self) -> None:
        self.adamw_update = torch.compile(adamw_update, dynamic=False, fullgraph=True)
        self.muon_update = torch.compile(muon_update, dynamic=False, fullgraph=True)
        self.ngram_update = torch.compile(ngram_update, dynamic=False, fullgraph=True)

    @torch.no_grad()
    def step(self, step: int, rates: Rates, lap: Lap = no_lap) -> None:
        """Sum the gradients over the ranks, update this rank's share, and pass it on. `step` counts from 0."""
        sums = [self.ranks.start_sum_into_shard(group.grads) for group in self.groups]
        joins, norms = [], []
        for group, (grad, summed) in zip(self.groups, sums, strict=True):
            summed()
            lap("communication")
            settings, weights = _on_device(self._settings(group, step, rates), grad.device), group.weights[group.own]
            norms.append(torch.linalg.vector_norm(grad, dtype=torch.float32))
            if group.rule:
                self.adamw_update(weights, grad, **group.buffers, **settings)
            else:
                self.muon_update(weights, grad, **group.buffers, **settings, dtype=self.muon_dtype)
            lap("optimizer")
            joins.append(self.ranks.start_joining_shards(group.weights, weights))
        diagnose("grad_norm", self.ranks.sum(torch.stack(norms).square().sum()).sqrt())
        for joined in joins:
            joined()
        lap("communication")

    @torch.no_grad()
    def step_ngrams(self, step: int, rates: Rates, tokens: Tensor, grads: Tensor) -> None:
        """Takes this rank's rows and the gradients of what they read. Every rank makes the whole update."""
        assert self.ngrams
        index, grads = self.ngrams.index(self.ranks.join_rows(tokens)), self.ranks.join_rows(grads)
        correction = 1 - NGRAM_BETA ** (self.earlier_steps + step + 1)
        settings = _on_device({"lr": self.ngram_lr * rates.lr_multiplier, "correction": correction}, grads.device)
        for number, (table, square) in enumerate(zip(self.ngrams.weight, self.ngram_square, strict=True)):
            rows = index[..., number].flatten().contiguous()
            self.ngram_update(table, square, rows, *sum_by_row(rows, grads[:, :, number].flatten(0, 1)), **settings)

    def _settings(self, group: Group, step: int, rates: Rates) -> dict[str, float]:
        """The keyword arguments of the group's update."""
        if rule := group.rule:
            (beta1, beta2), steps = rule.betas, self.earlier_steps + step + 1
            return {
                "lr": rule.lr * rates.lr_multiplier,
                "beta1": beta1,
                "beta2": beta2,
                "decay": rule.decay,
                "correction1": 1 - beta1**steps,
                "correction2": 1 - beta2**steps,
            }
        rows, columns = group.weights.shape[1:]
        lr = self.matrix_lr * math.sqrt(max(1, rows / columns))
        return {"lr": lr * rates.lr_multiplier, "mu": rates.muon_momentum, "decay": rates.muon_weight_decay}

    def tensors(self) -> dict[str, Tensor]:
        """Every buffer, whole, as `PARAMETER.BUFFER`. All ranks must call this together."""
        tensors: dict[str, Tensor] = {}
        for group in self.groups:
            for buffer, shard in group.buffers.items():
                whole = shard if self.ranks.size == 1 else shard.new_empty(len(group.weights), *shard.shape[1:])
                self.ranks.start_joining_shards(whole, shard)()
                tensors |= {f"{name}.{buffer}": view for name, view in group.by_name(whole).items()}
        return tensors | ({"ngrams.weight.square": self.ngram_square} if self.ngrams else {})

    def load(self, tensors: dict[str, Tensor]) -> None:
        """Keep this rank's share of whole buffers."""
        if self.ngrams:
            self.ngram_square.copy_(tensors["ngrams.weight.square"])
        for group in self.groups:
            for buffer, shard in group.buffers.items():
                whole = shard.new_zeros(len(group.weights), *shard.shape[1:])
                for name, view in group.by_name(whole).items():
                    view.copy_(tensors[f"{name}.{buffer}"])
                shard.copy_(whole[group.own])


def _on_device(settings: dict[str, float], device: torch.device) -> dict[str, Tensor]:
    """In one copy, which the host does not wait for."""
    is_cuda = device.type == "cuda"
    values = torch.tensor(list(settings.values()), pin_memory=is_cuda).to(device, non_blocking=is_cuda)
    return dict(zip(settings, values, strict=True))
