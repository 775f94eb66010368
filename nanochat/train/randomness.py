"""Random numbers in a model, as in dropout. They follow from a pass's place in the run, so a resume draws the same."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from nanochat.errors import UserError
from nanochat.model.gpt import GPT
from nanochat.model.seeding import seeded

TRIES = 3  # another thread may draw now and then, but a model that does so draws each time


@contextmanager
def training(model: GPT, *place: int) -> Iterator[None]:
    """Training mode, with every generator seeded by that place."""
    with seeded(seed := int(np.random.SeedSequence(place).generate_state(1)[0])):
        torch.manual_seed(seed)  # the device's too
        model.train()
        try:
            yield
        finally:
            model.eval()


@torch.no_grad()
def require_steady_evaluation(model: GPT) -> None:
    """Otherwise val_bpb would be scored with the noise on."""
    tokens = torch.zeros(1, 2, dtype=torch.long, device=model.device)

    def generators() -> list[object]:
        on_device = [] if model.device.type == "cpu" else [torch.get_device_module(model.device).get_rng_state()]
        of_torch = [each.tolist() for each in (torch.get_rng_state(), *on_device)]
        return [*of_torch, random.getstate(), pickle.dumps(np.random.get_state())]

    def draws() -> bool:
        before, first, second = generators(), model(tokens), model(tokens)
        model.token_losses(first, tokens)
        # A generator of the model's own shows only in its results.
        return generators() != before or not torch.allclose(first, second, rtol=0.01, atol=1e-3, equal_nan=True)

    if all(draws() for _ in range(TRIES)):
        raise UserError(
            "The model draws random numbers in evaluation too, which would spoil val_bpb. "
            "Draw them only if self.training, as in F.dropout(x, 0.1, self.training)."
        )
