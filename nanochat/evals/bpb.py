"""Bits per byte: a loss that compares across tokenizers."""

import math

import numpy as np
import torch

from nanochat.data.cache import Progress
from nanochat.data.loader import host_rows, inputs_and_targets
from nanochat.evals.hugging_face import HuggingFaceModel
from nanochat.model.gpt import GPT
from nanochat.model.loss import IGNORE
from nanochat.text.tokenizer import Encoder

INTERIM_TOKENS = 2**22


def interim_rows(rows: np.ndarray) -> np.ndarray:
    """The rows of a pass before the last: evenly spaced, because packing puts unlike rows first."""
    count = max(INTERIM_TOKENS // (rows.shape[1] - 1), 1)
    return rows if len(rows) <= count else rows[np.arange(count) * len(rows) // count]


@torch.no_grad()
def row_scores(
    model: GPT | HuggingFaceModel, tokenizer: Encoder, rows: np.ndarray, batch_rows: int, progress: Progress
) -> list[tuple[float, int]]:
    """Nats and bytes for each row, so that no way of dividing the rows can change their sum."""
    token_bytes = torch.from_numpy(tokenizer.token_bytes()).to(model.device)
    nats, byte_counts = [], []
    for start in range(0, len(rows), batch_rows):
        batch = rows[start : start + batch_rows]
        # Fill the last batch, since a new shape would compile again. BOS has no bytes, so it counts for nothing.
        batch = np.pad(batch, ((0, batch_rows - len(batch)), (0, 0)), constant_values=tokenizer.bos)
        inputs, targets = inputs_and_targets(host_rows(batch, model.device), model.device)
        sizes = token_bytes[targets] * (targets != IGNORE)
        nats.append((model.token_losses(model(inputs), targets) * (sizes > 0)).sum(dim=1))
        byte_counts.append(sizes.sum(dim=1))
        progress("val_bpb", min(start + batch_rows, len(rows)), len(rows))
    return list(zip(torch.cat(nats).tolist(), torch.cat(byte_counts).tolist(), strict=True)) if nats else []


def bits_per_byte(scores: list[tuple[float, int]]) -> float:
    total_bytes = sum(count for _, count in scores)
    return math.fsum(nats for nats, _ in scores) / (math.log(2) * total_bytes) if total_bytes else math.nan
