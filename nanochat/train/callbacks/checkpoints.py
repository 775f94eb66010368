"""When to save: by steps, by the clock, or whenever that is expected to cost less than going without."""

import statistics
import time
from collections import deque
from typing import TYPE_CHECKING

from nanochat.config import NEVER
from nanochat.train.callbacks import Callback
from nanochat.train.resolve import Terms

if TYPE_CHECKING:
    from nanochat.train.trainer import Trainer


class Checkpoints(Callback):
    def __init__(self, terms: Terms) -> None:
        self._saving = terms.saving if terms.saves_by_cost else None
        self._recent, self._unsaved_s = deque[float](maxlen=9), 0.0
        self._saved_at = time.monotonic()

    def on_start(self, trainer: "Trainer") -> None:
        self._saved_at = time.monotonic()
        self.after_step(trainer)  # a resume may have come from a spare copy, which the store lacks

    def after_step(self, trainer: "Trainer") -> None:
        step, every, minutes = trainer.state.step, trainer.job.execution.save_every, trainer.job.execution.save_minutes
        if minutes and minutes != NEVER and time.monotonic() - self._saved_at >= 60 * minutes:
            trainer.save_soon()
        if step == trainer.last_step:
            trainer.save()  # before the last evaluation, so that even a hard crash there loses nothing
        elif trainer.checkpointer.due(must=every != NEVER and step % every == 0):
            trainer.save(wait=False)
            self._unsaved_s, self._saved_at = 0.0, time.monotonic()

    def on_loss(self, trainer: "Trainer", step: int, loss: float, seconds: float) -> None:
        self._recent.append(seconds)
        step_s = statistics.median_low(self._recent)
        self._unsaved_s += step_s
        if self._saving and self._saving.is_due(self._unsaved_s, (trainer.last_step - step) * step_s):
            trainer.save_soon()
