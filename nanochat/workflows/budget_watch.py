"""Holds a run to its budget, by the clock as well as by its journal, so that it holds while the run is stuck."""

import logging
import statistics

from costs.budget import Budget
from costs.ledger import statement, total
from nanochat.errors import BudgetReached, UserError
from nanochat.results.billing import entry, ledger
from nanochat.store import clock
from nanochat.store.history import History
from nanochat.store.records import Billing, Event
from nanochat.store.stop import Stop

STEPS_TO_PROJECT_FROM = 3  # after the first, which compiles

log = logging.getLogger(__name__)


def require_prices(history: History) -> None:
    if any(each.cost_usd is None for each in ledger(history, still_running=False)):
        raise UserError(
            "--max-dollars needs the cost so far, and an earlier attempt has no price. "
            f"Give it one with `nanochat reprice {history.record['name']} --price-per-hour X`."
        )


def check_budget(budget: Budget, before: History) -> None:
    """Refuses one that cannot be kept, or that is spent already."""
    if budget.max_dollars is not None:
        require_prices(before)
    spent = statement(ledger(before, still_running=False))
    if passed := budget.passed(spent["cost_usd"], spent["wall_s"]):
        raise BudgetReached(passed)


class BudgetWatch:
    def __init__(self, budget: Budget, before: History, billing: Billing, stop: Stop) -> None:
        self._budget, self._billing, self._stop = budget, billing, stop
        self.last_step = before.record["plan"]["num_iterations"]
        spent = statement(ledger(before, still_running=False))
        self._earlier_usd, self._earlier_s = spent["cost_usd"] if before.attempts else 0.0, spent["wall_s"]
        self._step_seconds: list[float] = []
        self._transfer, self._warned = Event(bytes=0), False

    def check(self) -> None:
        if passed := self._passed_at(clock.now()):
            self._stop.request(passed, BudgetReached)

    def on_event(self, event: Event) -> None:
        if event["type"] == "transfer":
            self._transfer = event
        if event["type"] != "end":
            self.check()
        if event["type"] == "step" and not (self._warned or self._stop.over_budget):
            self._step_seconds = [*self._step_seconds[-50:], event["seconds"]]
            if len(self._step_seconds) > STEPS_TO_PROJECT_FROM:
                left_s = (self.last_step - event["step"]) * statistics.median(self._step_seconds)
                if passed := self._passed_at(event["time"] + left_s):
                    self._warned = True
                    log.warning("At this speed the run will stop unfinished: its steps alone project to %s.", passed)

    def _passed_at(self, time: float) -> str | None:
        own = entry(self._billing, {"training": time - self._billing["since"]}, self._transfer)
        return self._budget.passed(total([self._earlier_usd, own.cost_usd]), self._earlier_s + own.wall_s)
