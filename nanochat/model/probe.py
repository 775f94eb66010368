"""What a model gives on a fixed input. Weights load into any code of the right shapes, so this shows a change in it."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from nanochat.model.attention import sdpa
from nanochat.model.gpt import GPT, ModelConfig
from nanochat.model.seeding import seeded

POSITIONS, MOST_POSITIONS, STRETCHES = 48, 8192, 16
LOGIT_SCALE = 4.0  # however little the head has been trained, so that the soft cap shows
TOLERANCE = 1e-3  # float32 on different CPUs agrees to about 1e-5
# Of `seeded_probe`, from the model that the tests hold to upstream's.
_REFERENCE = [
    *(63.07785, 67.18038, 60.19854, 59.43139, 61.87086, 60.22207, 64.35776, 62.5382),
    *(60.75276, 59.46961, 63.00474, 61.67811, 62.14145, 62.76313, 58.8168, 63.55424),
    *(128, 128, 512, 512, 90194),
]


@torch.inference_mode()
def probe(model: GPT, positions: int = POSITIONS) -> list[float]:
    """Takes a model in float32 on the CPU, so that the device that trained it does not matter.

    It leaves the model in evaluation mode.
    """
    config, windows, kernel = model.eval().config, [], model.kernel

    def attend(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
        windows.append(min(window, config.context))  # a short input does not feel them
        return sdpa(q, k, v, window)

    tokens = torch.arange(1, min(positions, config.context) + 2)[None] ** 2 * 7919 % config.vocab_size
    model.kernel = attend
    try:
        hidden = model(tokens[:, :-1])[0] * LOGIT_SCALE / model.head.weight.norm(dim=1).mean().clamp_min(1e-12)
    finally:
        model.kernel = kernel
    values = torch.cat([model.logits(hidden).amax(1), model.cross_entropy(hidden, tokens[0, 1:])])
    return [*(round(value, 5) for value in values.nan_to_num().tolist()), *windows]


def agree(first: Sequence[float], second: Sequence[float]) -> bool:
    return len(first) == len(second) and np.allclose(first, second, rtol=0, atol=TOLERANCE)


class Prober:
    """Probes copies of a training model's weights, from any thread."""

    def __init__(self, model: GPT, seed: int) -> None:
        with seeded(seed), torch.device("meta"):
            self._model = GPT(model.config)
        saved = model.state_dict().keys()
        self._buffers = {name: buffer.cpu() for name, buffer in model.named_buffers() if name not in saved}

    def __call__(self, weights: Mapping[str, Tensor]) -> list[float]:
        model = copy.deepcopy(self._model)
        for name, tensor in (self._buffers | dict(weights)).items():
            path, _, leaf = name.rpartition(".")
            module = model.get_submodule(path)
            is_parameter = isinstance(getattr(module, leaf), torch.nn.Parameter)
            setattr(module, leaf, torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)
        return probe(model)


def is_reference(config: ModelConfig) -> bool:
    """Whether this code, with these options, has upstream's parameters and mathematics."""
    return agree(seeded_probe(replace(config, depth=4, context=512, window_pattern="SSL")), _REFERENCE)


def seeded_probe(config: ModelConfig) -> list[float]:
    """A narrow copy with random weights, on a whole row: it feels edits that short or barely trained ones do not.

    Empty if the code has no such size, or does not run on a CPU.
    """
    try:
        return _seeded_probe(config)
    except Exception:
        return []


def _seeded_probe(config: ModelConfig) -> list[float]:
    small = replace(config, width=32, heads=2, kv_heads=2, vocab_size=300, ngram_rows=min(config.ngram_rows, 64))
    with seeded(0):
        model, random = GPT(small), np.random.RandomState(0)  # its stream never changes
    for _, weight in sorted(model.state_dict().items()):
        weight.copy_(torch.tensor(random.normal(0.0 if weight.ndim else 0.7, 0.2, tuple(weight.shape))))
    positions = min(small.context, MOST_POSITIONS)
    values = probe(model, positions)
    stretches = np.array_split(np.array(values[positions : 2 * positions]), min(STRETCHES, positions))
    losses = [round(float(each.sum()) / len(each) ** 0.5, 5) for each in stretches]  # as noisy as one loss is
    return [*losses, *values[2 * positions :], sum(each.numel() for each in model.state_dict().values())]
