"""Times steps and journals their losses without making the GPU wait for the host."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from nanochat.errors import RunFailed
from nanochat.journal import Journal
from nanochat.plan import Plan, Rates
from nanochat.runtime import peak_memory_bytes


class Diverged(RunFailed):
    def __init__(self, what: str, step: int) -> None:
        super().__init__(
            f"{what} is not finite at step {step}, so the run has failed. Its last good checkpoint, if it made one, "
            "is kept. Lower the learning rates or review your change to the model, and start under a new name."
        )


class Mark:
    """A point in the device's work. On CUDA the host runs ahead, so only the GPU knows when it got there."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()
        self._time = time.perf_counter()

    def seconds_since(self, earlier: "Mark") -> float:
        """Waits for the device to get here."""
        if self._event and earlier._event:
            self._event.synchronize()
            return earlier._event.elapsed_time(self._event) / 1000
        return self._time - earlier._time


class Meter:
    def __init__(self, journal: Journal, plan: Plan, device: torch.device, peak_flops: float | None) -> None:
        self._journal, self._plan, self._device, self._peak_flops = journal, plan, device, peak_flops
        self._pending: tuple[int, Rates, Tensor, Mark] | None = None
        self._last_end = Mark(device)
        self._phase = "setup"

    def enter(self, phase: str) -> None:
        if phase != self._phase:
            self._phase = phase
            self._journal.append("phase", name=phase)

    def record(self, step: int, rates: Rates, loss: Tensor) -> None:
        """On CUDA a loss is read one step late, while the GPU has the next step to work on."""
        pending = step, rates, loss.to("cpu", non_blocking=loss.is_cuda), Mark(self._device)
        self.drain()
        self._pending = pending
        if not loss.is_cuda:
            self.drain()

    def drain(self) -> None:
        if self._pending is None:
            return
        (step, rates, loss, end), self._pending = self._pending, None
        seconds, self._last_end = end.seconds_since(self._last_end), end
        if not math.isfinite(value := loss.item()):
            raise Diverged("The loss", step)
        tok_per_sec = self._plan.total_batch_size / seconds
        self._journal.append(
            "step",
            step=step,
            loss=value,
            lr_multiplier=round(rates.lr_multiplier, 6),
            seconds=round(seconds, 6),
            tok_per_sec=round(tok_per_sec, 1),
            mfu=round(tok_per_sec * self._plan.flops_per_token / self._peak_flops, 4) if self._peak_flops else None,
            peak_memory_gb=round(peak_memory_bytes(self._device) / 1e9, 3),
        )

    @contextmanager
    def paused(self, phase: str) -> Iterator[None]:
        """For work between steps, which no step's time should include."""
        self.drain()
        self.enter(phase)
        yield
        self._last_end = Mark(self._device)
