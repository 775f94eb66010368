"""One optimizer step, and everything that it changes."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from nanochat import checkpoint
from nanochat.data.loader import Samples
from nanochat.device.ranks import Ranks
from nanochat.model.gpt import GPT
from nanochat.model.kernels.choice import Kernels
from nanochat.model.loss import IGNORE
from nanochat.optim import Lap, Optimizer, no_lap
from nanochat.plan import Rates
from nanochat.store.records import Choices
from nanochat.train.passes import Passes

FIRST_LOSS_SCALE, STEPS_TO_DOUBLE_SCALE = 2.0**16, 1000

Tensors = dict[str, dict[str, Tensor]]  # by checkpoint file, then by name


@dataclass
class TrainState:
    model: GPT
    optimizer: Optimizer
    passes: Passes
    compiled: bool = False
    kernels: Kernels = field(default_factory=Kernels)
    step: int = 0  # steps done

    def __post_init__(self) -> None:
        # Only fp16 uses it, but every checkpoint has it, so that a run can change precision.
        self.loss_scale = torch.tensor(FIRST_LOSS_SCALE, device=self.model.device)

    @property
    def ranks(self) -> Ranks:
        return self.optimizer.ranks

    def use(self, kernels: Kernels, fp8: bool) -> Choices:
        """Switch to these, and describe them."""
        self.kernels = kernels
        self.model.use_fp8(fp8)
        self.passes.forget_graphs()
        return kernels.install(self.model) | {"fp8": fp8}

    def tensors(self) -> Tensors:
        """Whole, whatever the number of ranks, all of which must call this together."""
        optimizer = self.optimizer.tensors() | {"loss_scale": self.loss_scale}
        return {checkpoint.MODEL: self.model.state_dict(), checkpoint.OPTIMIZER: optimizer}

    @torch.no_grad()
    def adopt(self, tensors: Tensors, step: int) -> None:
        """Become what the leader has copied into its result of `tensors()`."""
        for tensor in (tensor for file in tensors.values() for tensor in file.values()):
            self.ranks.copy_from_leader(tensor)
        self.optimizer.load(tensors[checkpoint.OPTIMIZER])
        self.step = self.ranks.from_leader(step)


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
