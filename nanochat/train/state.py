"""Everything that a step changes."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from nanochat import checkpoint
from nanochat.device.ranks import Ranks
from nanochat.model.gpt import GPT
from nanochat.model.kernels.choice import Kernels
from nanochat.optim import Optimizer
from nanochat.store.records import Choices
from nanochat.train.passes import Passes

FIRST_LOSS_SCALE = 2.0**16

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
