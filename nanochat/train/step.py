"""One optimizer step."""

import math

import torch
from torch import Tensor

from nanochat.model.loss import IGNORE
from nanochat.plan import Rates
from nanochat.train.state import TrainState


def micro_batch_rows(rows_per_step: int, device_batch_size: int) -> int:
    """The most even split that stays within the device batch."""
    return math.ceil(rows_per_step / math.ceil(rows_per_step / device_batch_size))


def train_step(state: TrainState, inputs: Tensor, targets: Tensor, rates: Rates, micro_rows: int) -> Tensor:
    """Returns the mean loss, still on the device: nothing here waits for it."""
    model = state.model
    counted = (targets != IGNORE).sum()  # over the whole step, so that the split into micro-batches cannot matter
    loss = torch.zeros((), device=model.device)
    for micro_inputs, micro_targets in zip(inputs.split(micro_rows), targets.split(micro_rows), strict=True):
        share = model.summed_loss(model(micro_inputs), micro_targets) / counted
        share.backward()
        loss += share.detach()
    state.optimizer.step(state.step, rates)
    state.step += 1
    return loss
