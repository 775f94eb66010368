"""Everything that a step changes."""

from dataclasses import dataclass

from torch import Tensor

from nanochat import checkpoint
from nanochat.config import Experiment
from nanochat.model.attention import KERNELS
from nanochat.model.gpt import GPT, seeded_model
from nanochat.optim import Optimizer
from nanochat.plan import Plan, model_config
from nanochat.runtime import Runtime, configure_torch


@dataclass
class TrainState:
    model: GPT
    optimizer: Optimizer
    compiled: bool = False
    step: int = 0  # steps done

    def tensors(self) -> dict[str, dict[str, Tensor]]:
        """By checkpoint file, then by name."""
        return {checkpoint.MODEL: self.model.state_dict(), checkpoint.OPTIMIZER: self.optimizer.tensors()}


def new_state(experiment: Experiment, plan: Plan, runtime: Runtime) -> TrainState:
    configure_torch(runtime)
    model = seeded_model(model_config(experiment), experiment.seed)
    model.place(runtime.device, runtime.dtype, KERNELS[runtime.attention])
    optimizer = Optimizer(model, experiment, plan.batch_lr_scale)
    if runtime.compile:
        model.compile_regions()
        optimizer.compile()
    return TrainState(model, optimizer, runtime.compile)
