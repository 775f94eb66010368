"""Batches. Step t is a fixed slice of rows, so there is no cursor to save."""

from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from nanochat.ranks import Ranks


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

    def _read(self, step: int) -> Tensor:
        return host_rows(
            self._rows[step * self._rows_per_step : (step + 1) * self._rows_per_step][self._own], self._device
        )


def host_rows(rows: np.ndarray, device: torch.device) -> Tensor:
    """Pinned for a GPU, so that the copy there does not wait for it."""
    tensor = torch.from_numpy(rows.astype(np.int64))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def inputs_and_targets(rows: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    rows = rows.to(device, non_blocking=device.type == "cuda")
    return rows[:, :-1].contiguous(), rows[:, 1:].contiguous()
