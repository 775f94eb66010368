"""Stops a run at its limit in dollars or hours."""

import logging
import statistics
from collections import deque
from typing import TYPE_CHECKING

from costs.ledger import total
from nanochat.device.context import RankContext
from nanochat.errors import BudgetReached
from nanochat.results.billing import entry
from nanochat.stop import clock
from nanochat.store.records import Event
from nanochat.train.callbacks import Callback
from nanochat.train.resolve import Terms

if TYPE_CHECKING:
    from nanochat.train.trainer import Trainer

STEPS_TO_PROJECT_FROM = 3  # after the first, which compiles

log = logging.getLogger(__name__)


class BudgetLimit(Callback):
    def __init__(self, terms: Terms, context: RankContext) -> None:
        self._terms, self._context = terms, context
        self._step_seconds, self._warned = deque[float](maxlen=50), False

    def check(self) -> None:
        """For the watchdog, so that the limit holds while the run is stuck, or has yet to take a step."""
        if self._context.ranks.leader and (passed := self._passed_at(clock.now())):
            self._context.stop.request(passed, BudgetReached)

    def on_start(self, trainer: "Trainer") -> None:
        self.check()

    def on_loss(self, trainer: "Trainer", step: int, loss: float, seconds: float) -> None:
        if self._context.ranks.leader and (passed := self._passed_at(clock.now())):
            trainer.stop(passed, BudgetReached)
        self._step_seconds.append(seconds)
        if len(self._step_seconds) > STEPS_TO_PROJECT_FROM and not (self._warned or self._context.stop.over_budget):
            left_s = (trainer.last_step - step) * statistics.median(self._step_seconds)
            if passed := self._passed_at(clock.now() + left_s):
                self._warned = True
                log.warning("At this speed the run will stop unfinished: its steps alone project to %s.", passed)

    def _passed_at(self, time: float) -> str | None:
        terms, store = self._terms, self._context.store
        moved = Event(bytes=store.transferred, fetched=store.fetched)
        own = entry(terms.billing, {"training": time - terms.billing["since"]}, moved)
        return terms.budget.passed(total([terms.spent_usd, own.cost_usd]), terms.spent_s + own.wall_s)
