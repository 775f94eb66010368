"""A worker trains one of a plan's runs after another, until none is left that the budget can pay for."""

import math
import os
import threading
import time
from contextlib import closing
from dataclasses import replace

from nanochat.billing.machine import SINCE_VARIABLE, billed_since
from nanochat.billing.pricing import find_billing
from nanochat.billing.spending import charge, release
from nanochat.config import Execution, as_flags
from nanochat.errors import EXIT_RESUMABLE, EXIT_STOPPED, BudgetReached
from nanochat.results.billing import entry
from nanochat.results.tables import dollars, figure
from nanochat.stop import Stop, clock
from nanochat.store import requests
from nanochat.store.provenance import COMMIT_VARIABLE, this_process
from nanochat.store.run import Run
from nanochat.store.storage import Store
from nanochat.study import search
from nanochat.study.plan import Claim, Claims, Item, Plan
from nanochat.study.progress import Progress
from nanochat.study.warm_process import WarmProcess
from nanochat.tracking.terminal import Terminal

WATCH_EVERY_S = 3.0
MOST_TRIES = 5  # at one run, in a row, with nothing new saved


class Idle:
    """What the workers of one machine cost while they wait for each other. No run's bill has it."""

    def __init__(self, price_per_hour: float = 0.0) -> None:
        self.usd, self._price, self._lock = 0.0, price_per_hour, threading.Lock()

    def add(self, seconds: float) -> None:
        with self._lock:
            self.usd += self._price * seconds / 3600


class Worker:
    def __init__(
        self, plan: Plan, index: int, store: Store, stop: Stop, terminal: Terminal, process: WarmProcess, idle: Idle
    ) -> None:
        self._plan, self._index, self._store, self._stop, self._terminal = plan, index, store, stop, terminal
        self._process, self._claims, self._idle = process, Claims(store, plan.name), idle
        self._billed_until: float | None = None  # so that the time between two runs is counted, and only once

    def work(self, on_own_vm: bool) -> None:
        """On a VM of its own, it neither waits for others nor outlives a preemption notice."""
        with closing(self._process):
            while not self._is_stopped():
                began, progress = clock.now(), self._progress()
                if claim := self._take(progress):
                    was_interrupted = self._claims.append(claim) and self._train(claim) == EXIT_RESUMABLE
                    if was_interrupted and on_own_vm and not self._is_stopped():  # which asks for another VM
                        self._stop.request("its run was interrupted")
                elif not any(each.plan == self._plan.id for each in progress.others(self._index)):
                    if on_own_vm:  # the last to leave
                        release(self._store, self._plan.name)
                    return
                elif on_own_vm:
                    return
                elif self._idle.usd and progress.spent >= (progress.plan.max_dollars or math.inf):
                    self._stop.request("--max-dollars, with the time of idle workers", BudgetReached)
                else:  # another's run may leave money, or lead to more work
                    time.sleep(WATCH_EVERY_S / 6)
                    self._idle.add(clock.now() - began)
                    self._billed_until = None

    def charge_if_unused(self, execution: Execution, started: float) -> None:
        """A VM that came when the work was done has no run to bill its boot and set-up to."""
        if self._billed_until is None:
            billing = find_billing(execution, "", 0, 1, self._store)
            charge(self._store, entry(billing, {"setup": clock.now() - billed_since(started)}, None).cost_usd or 0)

    def _progress(self) -> Progress:
        limit = self._plan.max_dollars and max(self._plan.max_dollars - self._idle.usd, 1e-9)
        return Progress.read(self._store, replace(self._plan, max_dollars=limit), self._claims)

    def _is_stopped(self) -> bool:
        return bool(self._stop.reason) or requests.was_stopped(Run(self._store, self._plan.name), self._plan.id)

    def _take(self, progress: Progress) -> Claim | None:
        if not (chosen := search.next_run(progress, self._index)):
            return None
        item, limit = chosen[0], None if chosen[1] == math.inf else chosen[1]
        so_far = progress.attempts(item.name), progress.saved_step(item.name)
        return Claim(item, self._plan.id, self._index, this_process(), clock.now(), *so_far, limit)

    def _train(self, claim: Claim) -> int:
        item, plan, run = claim.item, self._plan, Run(self._store, claim.item.name)
        settings = {"run_name": item.name, "store": self._store.uri, "max_dollars": claim.max_dollars}
        environment = {SINCE_VARIABLE: str(self._billed_until or ""), COMMIT_VARIABLE: item.commit}
        if requests.JOB_VARIABLE in os.environ:
            environment[requests.JOB_VARIABLE] = f"{plan.id}-{self._index}"
        self._process.start(item.code or plan.code, [*plan.flags, *item.flags, *as_flags(settings)], environment)
        was_pruned = False
        while (ending := self._process.wait(WATCH_EVERY_S, self._stop)) is None:
            try:
                if self._is_stopped():
                    self._process.terminate()
                elif plan.search and not was_pruned and search.is_clearly_bad(item, self._store, self._progress()):
                    was_pruned = True
                    requests.ask_to_stop(run, run.read())
            except OSError:  # the run has its own patience with a store that is away
                continue

        (code, reason), progress = ending, self._progress()
        if progress.attempts(item.name) > claim.attempts:
            self._billed_until = progress.billed_until(item.name)
        outcome = self._outcome(claim, code, reason, progress)
        if was_pruned and code:
            outcome, reason = "pruned", "It trailed the finished trials by far"
        while [each for each in self._claims.read() if each.item.name == item.name][-1].time == claim.time:
            if self._claims.append(replace(claim, time=clock.now(), outcome=outcome, reason=reason)):
                break
        self._say(item, outcome, reason, replace(progress, claims=self._claims.read()))
        return code

    def _outcome(self, claim: Claim, code: int, reason: str, progress: Progress) -> str:
        name = claim.item.name
        if code == 0:
            return "finished"
        if code == EXIT_STOPPED:  # only a share of the budget can grow
            return "paused" if "--max-dollars" in reason and progress.attempts(name) > claim.attempts else "stopped"
        if progress.status(name) == "running" and code != EXIT_RESUMABLE and code > 0:  # another command has it
            return "paused"
        tries = [each for each in progress.claims if (each.item.name, each.plan) == (name, claim.plan)]
        is_stuck = sum(not each.outcome and each.step == progress.saved_step(name) for each in tries) >= MOST_TRIES
        return "paused" if (code == EXIT_RESUMABLE or code < 0) and not is_stuck else "failed"

    def _say(self, item: Item, outcome: str, reason: str, progress: Progress) -> None:
        plan, run = self._plan, progress.runs.get(item.name)
        done = sum(map(progress.is_over, progress.runs))
        count = plan.search.run_count if plan.search else len(plan.items)
        result = f"val_bpb {figure(run['val_bpb'], '.4f')}" if run and outcome == "finished" else f"{outcome}. {reason}"
        limit = f" of {dollars(plan.max_dollars)}" if plan.max_dollars else ""
        spent = f" Spent {dollars(progress.spent)}{limit}." if progress.spent else ""
        self._terminal.say(f"[{done}/{count}] {item.name}: {result.strip().rstrip('.')}.{spent}", "bold")
