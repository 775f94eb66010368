"""Warns of a run that is getting worse, and ends one that is plainly lost."""

import logging
import math
import statistics
from collections import deque
from typing import TYPE_CHECKING

from nanochat.errors import Diverged
from nanochat.store.attempt import Attempt
from nanochat.train.callbacks import Callback

if TYPE_CHECKING:
    from nanochat.train.trainer import Trainer

STEPS, RISE, RISE_NATS = 5, 1.25, 1.5  # a loss has risen if the median of so many steps passes its best by both
# A run is lost after this many steps in a row that are worse than no training, by this much;
STEPS_WORSE_THAN_UNTRAINED, WORSE_NATS = 40, 0.5
STEPS_HALF_UNDONE = 200  # or after this many in which a rise has undone half of all that it had learnt.
_REMEDY = "The learning rates may be too high, or a change to the model unstable."

log = logging.getLogger(__name__)


class LossWatch(Callback):
    def __init__(self, vocab_size: int) -> None:
        self._recent = deque[float](maxlen=STEPS)
        self._untrained, self._best = math.log(vocab_size), math.inf
        self._worse_steps = self._undone_steps = 0
        self._warned = False

    def on_start(self, trainer: "Trainer") -> None:
        def earlier_losses(attempt: Attempt) -> dict[int, float]:
            return {event["step"]: event["loss"] for event in attempt.history().events("step")}

        for step, loss in sorted(trainer.context.ask_leader(earlier_losses).items()):
            if step <= trainer.first_step:
                self.see(step, loss)

    def on_loss(self, trainer: "Trainer", step: int, loss: float, seconds: float) -> None:
        self.see(step, loss)

    def see(self, step: int, loss: float) -> None:
        if not math.isfinite(loss):
            raise Diverged.at("The loss is not finite", step)
        if not self._recent:  # an edited model may start above chance
            self._untrained = max(self._untrained, loss)
        self._recent.append(loss)
        usual = statistics.median_low(self._recent)
        self._best = min(self._best, usual)
        has_risen = len(self._recent) == STEPS and usual > max(RISE * self._best, self._best + RISE_NATS)
        if has_risen and not self._warned:
            self._warned = True
            log.warning("The loss has risen from %.2f to %.2f at step %d. %s", self._best, usual, step, _REMEDY)
        self._worse_steps = self._worse_steps + 1 if usual > self._untrained + WORSE_NATS else 0
        self._undone_steps = self._undone_steps + 1 if has_risen and usual > (self._best + self._untrained) / 2 else 0
        if self._worse_steps >= STEPS_WORSE_THAN_UNTRAINED or self._undone_steps >= STEPS_HALF_UNDONE:
            raise Diverged.at(f"The loss has blown up from {self._best:.2f} and is still {usual:.2f}", step)
