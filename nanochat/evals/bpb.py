"""Bits per byte: a loss that compares across tokenizers."""

import math
from collections.abc import Callable

import numpy as np
import torch

from nanochat.data.loader import host_rows, inputs_and_targets
from nanochat.evals.hugging_face import HuggingFaceModel
from nanochat.model.gpt import GPT
from nanochat.tokenizer import Encoder

INTERIM_TOKENS = 2**22


def interim_rows(rows: np.ndarray) -> np.ndarray:
    """The rows of a pass before the last: evenly spaced, because packing puts unlike rows first."""
    count = max(INTERIM_TOKENS // (rows.shape[1] - 1), 1)
    return rows if len(rows) <= count else rows[np.arange(count) * len(rows) // count]


@torch.no_grad()
def bits_per_byte(
    model: GPT | HuggingFaceModel,
    tokenizer: Encoder,
    rows: np.ndarray,
    batch_rows: int,
    on_batch: Callable[[int, int], None],
) -> float:
    token_bytes = torch.from_numpy(tokenizer.token_bytes()).to(model.device)
    nats, byte_counts = [], []
    for start in range(0, len(rows), batch_rows):
        batch = rows[start : start + batch_rows]
        # Fill the last batch, since a new shape would compile again. BOS has no bytes, so it counts for nothing.
        batch = np.pad(batch, ((0, batch_rows - len(batch)), (0, 0)), constant_values=tokenizer.bos)
        inputs, targets = inputs_and_targets(host_rows(batch, model.device), model.device)
        sizes = token_bytes[targets]
        nats.append(
            (model.token_losses(model(inputs), targets) * (sizes > 0)).sum(dim=1)
        )  # by row, so that batching cannot matter
        byte_counts.append(sizes.sum())
        on_batch(min(start + batch_rows, len(rows)), len(rows))
    total_bytes = int(torch.stack(byte_counts).sum())
    return math.fsum(torch.cat(nats).tolist()) / (math.log(2) * total_bytes) if total_bytes else math.nan
