"""What follows from the settings: sizes, batch, horizon and schedules."""

import math
from dataclasses import dataclass, fields, replace

import torch

from nanochat.config import AUTO, Experiment, flag
from nanochat.errors import UserError
from nanochat.model.gpt import GPT, SMEAR_CHANNELS, Linear, ModelConfig, round_up
from nanochat.model.sampled_softmax import MEAN_SHARE, share_at
from nanochat.model_settings import ModelSettings

REFERENCE_DEPTH = 12  # the recipe is tuned here and scaled to other depths
REFERENCE_BATCH = 2**19
BATCH_EXPONENT = 0.383
NGRAM_ROWS_PER_TOKEN = 32
MOST_STEPS = 10**13


@dataclass(frozen=True)
class Plan:
    model_dim: int
    heads: int
    total_params: int
    scaling_params: int
    flops_per_token: int
    total_batch_size: int
    num_iterations: int
    batch_lr_scale: float
    weight_decay: float  # Muon's, at step 0
    ngram_params: int = 0  # in the total, but not among the scaling parameters
    sampled_head_flops: int = 0  # a token, for the whole head, if sampled softmax leaves some of it out

    def flops_per_token_at(self, rates: "Rates") -> float:
        """`flops_per_token` is the mean over the run."""
        return self.flops_per_token + (rates.vocab_share - MEAN_SHARE) * self.sampled_head_flops

    @property
    def tokens(self) -> int:
        return self.num_iterations * self.total_batch_size

    @property
    def param_data_ratio(self) -> float:
        return self.tokens / self.scaling_params

    @property
    def flops(self) -> int:
        return self.tokens * self.flops_per_token


@dataclass(frozen=True)
class Rates:
    lr_multiplier: float
    muon_momentum: float
    muon_weight_decay: float
    vocab_share: float = 1.0  # that the loss sees


def model_config(experiment: Experiment) -> ModelConfig:
    width = round_up(experiment.depth * experiment.aspect_ratio, experiment.head_dim)
    if width < SMEAR_CHANNELS:
        raise UserError(f"The model would be {width} wide and needs {SMEAR_CHANNELS}. Raise --aspect-ratio or --depth.")
    heads = width // experiment.head_dim
    usual_rows = NGRAM_ROWS_PER_TOKEN * experiment.vocab_size * (experiment.recipe == "fast")
    return ModelConfig(
        depth=experiment.depth,
        width=width,
        heads=heads,
        kv_heads=heads,
        context=experiment.max_seq_len,
        vocab_size=experiment.vocab_size,
        window_pattern=experiment.window_pattern,
        ngram_rows=usual_rows if experiment.ngram_rows == AUTO else experiment.ngram_rows,
        key_offset=experiment.uses(experiment.key_offset),
        **{spec.name: getattr(experiment, spec.name) for spec in fields(ModelSettings)},
    )


def make_plan(experiment: Experiment) -> Plan:
    """Sizes are counted on the real model, without its memory, so that they follow any edit to it."""
    config = model_config(experiment)
    with torch.device("meta"):
        model, reference = GPT(config), GPT(model_config(replace(experiment, depth=REFERENCE_DEPTH)))
    ratio = experiment.target_param_data_ratio
    tokens, reference_tokens = (max(int(ratio * _scaling_params(each)), 1) for each in (model, reference))

    batch = experiment.total_batch_size
    if batch == AUTO:
        batch = 2 ** round(math.log2(REFERENCE_BATCH * (tokens / reference_tokens) ** BATCH_EXPONENT))
    if batch % config.context:
        raise UserError(
            f"A step of {batch} tokens is not a whole number of rows of --max-seq-len {config.context}. "
            f"Use --total-batch-size {round_up(batch, config.context)}."
        )

    head_flops = 6 * model.head.weight.numel() * experiment.uses(experiment.sampled_softmax)
    flops = flops_per_token(model) - round((1 - MEAN_SHARE) * head_flops)
    ngram_params = model.ngrams.weight.numel() if model.ngrams else 0
    if experiment.num_iterations != AUTO:
        steps = experiment.num_iterations
    elif experiment.target_flops != AUTO:
        steps = round(experiment.target_flops / (flops * batch))
    else:
        steps = tokens // batch
    if steps > MOST_STEPS:
        raise UserError(
            f"The run would have {steps:.3g} steps, whose rows alone need {2e-9 * batch * steps:.3g} GB of disk. "
            "Lower --target-flops, --target-param-data-ratio or --num-iterations."
        )
    if steps < 1:
        raise UserError(f"The run is shorter than one step of {batch} tokens. Set --num-iterations.")

    batch_lr_scale = math.sqrt(batch / REFERENCE_BATCH)
    return Plan(
        model_dim=config.width,
        heads=config.heads,
        total_params=sum(parameter.numel() for parameter in model.parameters()) + ngram_params,
        scaling_params=_scaling_params(model),
        flops_per_token=flops,
        total_batch_size=batch,
        num_iterations=steps,
        batch_lr_scale=batch_lr_scale,
        weight_decay=experiment.weight_decay * batch_lr_scale * reference_tokens / tokens,
        ngram_params=ngram_params,
        sampled_head_flops=head_flops,
    )


def flops_per_token(model: GPT) -> int:
    """Forward and backward."""
    config = model.config
    weights = sum(module.weight.numel() for module in model.modules() if isinstance(module, Linear))
    keys_seen = sum(min(config.window(layer), config.context) for layer in range(config.depth))
    return 6 * weights + 12 * config.width * keys_seen


def _scaling_params(model: GPT) -> int:
    matrices = (parameter for parameter in model.blocks.parameters() if parameter.ndim == 2)
    return sum(matrix.numel() for matrix in matrices) + model.head.weight.numel()


def rates_at(step: int, experiment: Experiment, plan: Plan) -> Rates:
    steps = plan.num_iterations
    warmdown = round(experiment.warmdown_ratio * steps)
    left = min((steps - step) / warmdown, 1.0) if warmdown else 1.0  # falls from 1 to 0 over the warmdown
    warming_up = step < experiment.warmup_steps
    return Rates(
        lr_multiplier=(step + 1) / experiment.warmup_steps
        if warming_up
        else left + experiment.final_lr_frac * (1 - left),
        muon_momentum=0.85 + 0.12 * step / 400 if step < 400 else 0.97 - 0.07 * (1 - left),
        muon_weight_decay=plan.weight_decay * (1 + math.cos(math.pi * step / steps)) / 2,
        vocab_share=share_at(step / steps) if plan.sampled_head_flops else 1.0,
    )


def follows_ratio(experiment: Experiment) -> bool:
    """Once the steps are given in another way, the ratio cancels out of the batch and the weight decay."""
    return experiment.num_iterations == experiment.target_flops == AUTO


def idle_settings(experiment: Experiment, dry_run: bool = False) -> dict[str, str]:
    """Those that are not at their defaults and yet change nothing, each with a message."""
    has_steps = experiment.num_iterations != AUTO and not dry_run  # whose steps are not those that it projects
    reasons = {
        "ngram_lr": not model_config(experiment).ngram_rows and "without n-gram tables. Add --recipe fast",
        "target_flops": has_steps and "beside --num-iterations. Give --num-iterations auto",
        "final_lr_frac": not experiment.warmdown_ratio and "with no warmdown. Raise --warmdown-ratio",
    }
    given = [name for name in reasons if getattr(experiment, name) != getattr(Experiment(), name)]
    own = type(experiment) is Experiment  # a branch has what its parent had
    return {
        name: f"{flag(name)} does nothing {reasons[name]}, or leave it out." for name in given if own and reasons[name]
    }
