"""Times steps and journals their losses without making the GPU wait for the host."""

import logging
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from nanochat.device.context import RankContext
from nanochat.device.runtime import peak_memory_bytes
from nanochat.plan import Plan, Rates
from nanochat.store.records import Choices

LOW_MFU = 0.30
STEPS_TO_JUDGE_MFU = 20

log = logging.getLogger(__name__)


def likely_cause_of_low_mfu(choices: Choices, plan: Plan) -> str:
    if choices["dtype"] == "float32":
        return "float32; use --dtype auto"
    if not choices["compile"]:
        return f"no torch.compile ({choices['reasons']['compile']}); use --compile"
    if choices["attention"].startswith("sdpa"):
        return "no flash kernel for windowed attention; see `nanochat doctor`"
    if plan.model_dim < 640 or plan.total_batch_size / choices["processes"] / choices["accumulation"] < 2**14:
        return "passes too small to fill the GPU; raise --device-batch-size, or try --cuda-graphs"
    if choices["processes"] > 1:
        return "a slow link between the GPUs; `nanochat bench` shows the time spent communicating"
    return "a GPU that is shared or throttled; see nvidia-smi, and the ceiling in `nanochat bench`"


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
    def __init__(
        self,
        context: RankContext,
        plan: Plan,
        device: torch.device,
        choices: Choices,
        on_loss: Callable[[int, float, float], None],
    ) -> None:
        self._on_loss = on_loss
        self._context, self._plan, self._device, self._choices = context, plan, device, choices
        self._first_mfus: list[float] = []
        self._pending: tuple[int, Rates, Tensor, dict[str, Tensor], Mark] | None = None
        self._last_end = Mark(device)
        self._phase = "setup"

    def enter(self, phase: str) -> None:
        if phase != self._phase:
            self._phase = phase
            self._context.record("phase", name=phase)

    def record(self, step: int, rates: Rates, loss: Tensor, diagnostics: dict[str, Tensor]) -> None:
        """On CUDA a loss is read one step late, while the GPU has the next step to work on."""
        pending = step, rates, loss.to("cpu", non_blocking=loss.is_cuda), diagnostics, Mark(self._device)
        self.drain()
        self._pending = pending
        if not loss.is_cuda:
            self.drain()

    def drain(self) -> None:
        if self._pending is None:
            return
        (step, rates, loss, diagnostics, end), self._pending = self._pending, None
        seconds, self._last_end = end.seconds_since(self._last_end), end
        self._on_loss(step, value := loss.item(), seconds)
        tok_per_sec = self._plan.total_batch_size / seconds
        peak = self._choices["peak_flops"]
        mfu = peak and round(tok_per_sec * self._plan.flops_per_token_at(rates) / peak, 4)
        if mfu is not None:
            self._judge(mfu)
        self._context.record(
            "step",
            step=step,
            loss=value,
            lr_multiplier=round(rates.lr_multiplier, 6),
            seconds=round(seconds, 6),
            tok_per_sec=round(tok_per_sec, 1),
            mfu=mfu,
            diagnostics={name: float(f"{total / n:.6g}") for name, (total, n) in diagnostics.items() if n},
            peak_memory_gb=round(peak_memory_bytes(self._device) / 1e9, 3),
        )

    def _judge(self, mfu: float) -> None:
        if len(self._first_mfus) < STEPS_TO_JUDGE_MFU:
            self._first_mfus.append(mfu)
            if len(self._first_mfus) == STEPS_TO_JUDGE_MFU and (usual := statistics.median(self._first_mfus)) < LOW_MFU:
                cause = likely_cause_of_low_mfu(self._choices, self._plan)
                log.warning("MFU is only %.0f%%. The likely cause: %s.", 100 * usual, cause)

    @contextmanager
    def paused(self, phase: str) -> Iterator[None]:
        """For work between steps, which no step's time should include."""
        self.drain()
        self.enter(phase)
        yield
        self._last_end = Mark(self._device)
