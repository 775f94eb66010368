"""Where a plan's runs stand, and so which one a worker takes next, and with how much money."""

import math
import statistics
from dataclasses import dataclass
from functools import cached_property

from nanochat.billing.spending import known_cost
from nanochat.results.index import all_summaries
from nanochat.results.summary import Summary
from nanochat.stop import clock
from nanochat.store.provenance import is_known_dead
from nanochat.store.storage import Store
from nanochat.study.plan import Claim, Claims, Item, Plan

START_S = 900  # for a worker to get from its claim to its attempt, as the watchdog allows
LET_GO_S = 60
MARGIN = 2.0  # a run is given at least this many times what it is expected to need, if the budget has that


@dataclass(frozen=True)
class Progress:
    plan: Plan
    claims: list[Claim]
    runs: dict[str, Summary]

    @classmethod
    def read(cls, store: Store, plan: Plan, claims: Claims | None = None) -> "Progress":
        taken = (claims or Claims(store, plan.name)).read()  # first, so that a run that was let go has its whole cost
        names = {item.name for item in plan.items} | {claim.item.name for claim in taken if plan.search}
        return cls(plan, taken, {run["name"]: run for run in all_summaries(store, names.__contains__)})

    @cached_property
    def latest(self) -> dict[str, Claim]:
        return {claim.item.name: claim for claim in self.claims}

    @property
    def spent(self) -> float:
        return known_cost(list(self.runs.values()))

    def status(self, name: str) -> str:
        run, claim = self.runs.get(name), self.latest.get(name)
        if claim and claim.outcome in ("pruned", "failed") and not (run and run["status"] in ("finished", "running")):
            return claim.outcome
        return run["status"] if run else "not started"

    def saved_step(self, name: str) -> int:
        return (self.runs[name]["checkpoint_step"] or 0) if name in self.runs else 0

    def cost(self, name: str) -> float:
        return known_cost([self.runs[name]]) if name in self.runs else 0.0

    def attempts(self, name: str) -> int:
        return len(self.runs[name]["attempts"]) if name in self.runs else 0

    def billed_until(self, name: str) -> float:
        last = self.runs[name]["attempts"][-1]
        return last["billing"]["since"] + last["wall_s"]

    def is_over(self, name: str) -> bool:
        """Whether this command has no more to do with it. The next command tries a sweep's failed runs again."""
        claim, limit = self.latest.get(name), self.plan.max_dollars_per_run or math.inf
        if self.status(name) == "finished" or self.cost(name) >= limit:
            return True
        if self.plan.search and self.status(name) in ("pruned", "failed") and "-trial=" in name:
            return name in self.runs or bool(claim and claim.plan == self.plan.id)  # a refusal may have been passing
        return bool(claim and claim.plan == self.plan.id and claim.outcome in ("failed", "stopped"))

    def is_taken(self, name: str, worker: int | None = None) -> bool:
        """By another than this worker. A run whose machine has gone is free for any."""
        if (claim := self.latest.get(name)) and not claim.outcome:
            if (claim.plan, claim.worker) == (self.plan.id, worker):
                return False
            if self.attempts(name) <= claim.attempts:
                return clock.now() < claim.time + START_S and not is_known_dead(claim.process)
            if self.status(name) in ("failed", "stopped"):  # its worker is about to say how it ended
                return clock.now() < self.billed_until(name) + LET_GO_S and not is_known_dead(claim.process)
        return self.status(name) == "running"

    def others(self, worker: int) -> list[Claim]:
        """Another grid may have the same name, and has its own money."""
        own = self.latest if self.plan.search else {item.name for item in self.plan.items}
        return [claim for name, claim in self.latest.items() if name in own and self.is_taken(name, worker)]

    def free_usd(self, worker: int) -> float:
        """What is neither spent nor given to another worker's run."""
        held = sum(max((each.max_dollars or 0) - self.cost(each.item.name), 0) for each in self.others(worker))
        return (self.plan.max_dollars or math.inf) - self.spent - held

    def needs_usd(self, item: Item) -> float | None:
        """To finish it on a warm worker, by the finished runs, or else by its own steps. None if there are neither."""
        flops = {claim.item.name: claim.item.flops for claim in self.claims}
        finished = {name: _usd_by_kind(self.runs[name]) for name in flops if self.status(name) == "finished"}
        whole = None
        if finished:  # the first run on each machine has also paid for its boot and compilation
            starts = sorted(start for start, _ in finished.values())
            rate = statistics.median(steps / flops[name] for name, (_, steps) in finished.items())
            whole = rate * item.flops + (starts[0] if len(starts) > self.plan.workers else 0)
        run, claim = self.runs.get(item.name), self.latest.get(item.name)
        if run and claim and claim.outcome == "paused" and claim.max_dollars and run["status"] == "stopped":
            if self.saved_step(item.name) <= claim.step:  # its share did not even pay for a step
                return max(whole or 0, claim.max_dollars)
            if whole is None and (steps_usd := run["ledger"]["parts"]["training"]["usd"]):
                whole = steps_usd * run["num_iterations"] / self.saved_step(item.name)
        return whole and whole * (1 - self.saved_step(item.name) / run["num_iterations"] if run else 1)

    def share_for(self, item: Item, worker: int, kept_back: float = 0.0) -> float | None:
        """The most that the run may cost in all; None if what is left cannot pay for it."""
        free, needs = self.free_usd(worker) - kept_back, self.needs_usd(item)
        if free <= 0 or free < (needs or 0):
            return None
        idle = max(self.plan.workers - len(self.others(worker)), 1)
        share = min(free, max(MARGIN * needs, free / self.plan.workers)) if needs else free / idle
        return min(self.cost(item.name) + share, self.plan.max_dollars_per_run or math.inf)

    def next_of(self, items: list[Item], worker: int, kept_back: float = 0.0) -> tuple[Item, float] | None:
        """Runs that have begun come first."""
        waiting = [item for item in items if not (self.is_over(item.name) or self.is_taken(item.name, worker))]
        for item in sorted(waiting, key=lambda item: item.name not in self.latest):
            if share := self.share_for(item, worker, kept_back):
                return item, share
        return None


def _usd_by_kind(run: Summary) -> tuple[float, float]:
    """What it cost to start, and what grows with its steps."""
    parts = run["ledger"]["parts"]
    share = sum(parts[name]["seconds"] for name in ("setup", "data", "compile")) / max(run["wall_s"], 1e-9)
    return share * known_cost([run]), (1 - share) * known_cost([run])
