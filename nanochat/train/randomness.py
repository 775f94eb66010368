"""Random numbers in a model, as in dropout. They follow from a pass's place in the run, so a resume draws the same."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from nanochat.errors import UserError
from nanochat.model.gpt import GPT


@contextmanager
def training(model: GPT, *place: int) -> Iterator[None]:
    """Training mode, with torch's, NumPy's and Python's generators seeded by that place."""
    seeds, states = np.random.SeedSequence(place).generate_state(3).tolist(), (random.getstate(), np.random.get_state())
    torch.manual_seed(seeds[0])
    random.seed(seeds[1])
    np.random.seed(seeds[2])
    model.train()
    try:
        yield
    finally:
        model.eval()
        random.setstate(states[0])
        np.random.set_state(states[1])


@torch.no_grad()
def require_steady_evaluation(model: GPT) -> None:
    """Otherwise val_bpb would be scored with the noise on."""

    def generators() -> list[bytes]:
        on_device = [] if model.device.type == "cpu" else [torch.get_device_module(model.device).get_rng_state()]
        return [bytes(each.tolist()) for each in (torch.get_rng_state(), *on_device)]

    before, tokens = generators(), torch.zeros(1, 2, dtype=torch.long, device=model.device)
    model.token_losses(model(tokens), tokens)
    if generators() != before:
        raise UserError(
            "The model draws random numbers in evaluation too, which would spoil val_bpb. "
            "Draw them only if self.training, as in F.dropout(x, 0.1, self.training)."
        )
