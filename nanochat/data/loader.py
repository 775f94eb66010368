"""Batches. Step t is a fixed slice of rows, so there is no cursor to save."""

from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from nanochat.data.rows import NOT_A_TARGET
from nanochat.device.ranks import Ranks
from nanochat.model import sampled_softmax
from nanochat.model.loss import IGNORE

Samples = list[Tensor] | None  # for each row, the token ids that sampled softmax scores


class Loader:
    def __init__(self, rows: np.ndarray, rows_per_step: int, device: torch.device, ranks: Ranks = Ranks()) -> None:
        self._own = ranks.share_of(rows_per_step)
        self._rows, self._rows_per_step, self._device = rows, rows_per_step, device
        self._reader = ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[Tensor]] = {}

    def batch(self, step: int) -> tuple[Tensor, Tensor]:
        """This rank's inputs and targets, each (rows, context). The next step's are read meanwhile."""
        rows = self._ahead[step].result() if step in self._ahead else self._read(step)
        self._ahead = {step + 1: self._reader.submit(self._read, step + 1)}
        return inputs_and_targets(rows, self._device)

    def samples(self, step: int, share: float, vocab_size: int) -> Samples:
        """From the whole step's rows, so that neither the ranks nor the device batch can change them."""
        if share == 1:
            return None
        rows = self._rows[step * self._rows_per_step : (step + 1) * self._rows_per_step]
        ids, chunk_rows = sampled_softmax.choose(rows[:, 1:], step, share, vocab_size)
        chunks = host_rows(ids, self._device).to(self._device, non_blocking=self._device.type == "cuda").unbind()
        return [chunks[row // chunk_rows] for row in range(len(rows))[self._own]]

    def _read(self, step: int) -> Tensor:
        indices = np.arange(step * self._rows_per_step, (step + 1) * self._rows_per_step)[self._own]
        return host_rows(self._rows[indices % len(self._rows)], self._device)  # only fine-tuning goes round again


def host_rows(rows: np.ndarray, device: torch.device) -> Tensor:
    """Pinned for a GPU, so that the copy there does not wait for it."""
    tensor = torch.from_numpy(rows.astype(np.int64))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def inputs_and_targets(rows: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    rows = rows.to(device, non_blocking=device.type == "cuda")
    return rows[:, :-1] % NOT_A_TARGET, rows[:, 1:].masked_fill(rows[:, 1:] >= NOT_A_TARGET, IGNORE)
