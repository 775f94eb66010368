"""One seed for every generator that a model may draw from: torch's on the CPU, NumPy's and Python's."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """A model that is built in here has the same first weights, and the same fixed random parts, on every machine."""
    states, others = (random.getstate(), np.random.get_state()), np.random.SeedSequence(seed).generate_state(2).tolist()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            random.seed(others[0])
            np.random.seed(others[1])
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
