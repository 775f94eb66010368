"""One optimizer step."""

import torch
from torch import Tensor

from nanochat.data.loader import Samples
from nanochat.model.loss import IGNORE
from nanochat.optim import Lap, no_lap
from nanochat.plan import Rates
from nanochat.train.state import TrainState

STEPS_TO_DOUBLE_SCALE = 1000


def train_step(
    state: TrainState, inputs: Tensor, targets: Tensor, rates: Rates, samples: Samples = None, lap: Lap = no_lap
) -> Tensor:
    """Takes this rank's rows. Returns the step's mean loss, still on the device: nothing here waits for it.

    `accumulate` calls `forward_and_backward` on each micro-batch. `lap` only lets `nanochat bench` time the parts.
    """
    # Counted over the whole step, so that the split into ranks and micro-batches cannot matter.
    weight = 1 / state.ranks.sum((targets != IGNORE).sum()).float()
    lap("data")
    if state.model.dtype == torch.float16:
        loss = _scaled_passes(state, inputs, targets, weight, lap, samples)
    else:
        loss = state.passes.accumulate(inputs, targets, weight, lap, samples, state.step)
    if state.passes.ngram_grads is not None:
        state.optimizer.step_ngrams(state.step, rates, inputs, state.passes.ngram_grads)
    state.optimizer.step(state.step, rates, lap)
    state.step += 1
    return state.ranks.sum(loss * weight)


def _scaled_passes(
    state: TrainState, inputs: Tensor, targets: Tensor, weight: Tensor, lap: Lap, samples: Samples
) -> Tensor:
    """fp16 gradients need a scaled loss. On overflow the step is redone, not skipped, which takes one host sync."""
    scale = state.loss_scale
    if state.step % STEPS_TO_DOUBLE_SCALE == STEPS_TO_DOUBLE_SCALE - 1:
        scale *= 2
    while True:
        loss = state.passes.accumulate(inputs, targets, weight * scale, lap, samples, state.step)
        grads = [group.grads for group in state.optimizer.groups]
        grads += [] if state.passes.ngram_grads is None else [state.passes.ngram_grads]
        if state.ranks.sum(torch.stack([grad.sum() for grad in grads]).sum()).isfinite():
            break
        if scale < 1 or not state.ranks.sum(loss.clone()).isfinite():  # no scale will help
            return loss * torch.nan
        scale /= 2
    torch._foreach_div_(grads, scale)
    return loss
