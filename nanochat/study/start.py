"""Starts a plan's workers, on this machine or as spot jobs, after checking its runs, quoting them and asking."""

import math
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from costs.ledger import total
from nanochat.billing.estimate import estimate_run
from nanochat.billing.pricing import find_billing
from nanochat.billing.spending import CLAIM_S, Hold, charge, read_book, release, reserve
from nanochat.config import Execution, as_flags, home, usable_cores
from nanochat.data.prepare import check_local_text
from nanochat.data.sources import find_source
from nanochat.device.processes import stop_with_launcher
from nanochat.device.runtime import choose_runtime, hardware_name
from nanochat.errors import Interrupted, UserError
from nanochat.footprint import check_disk, check_memory
from nanochat.plan import make_plan
from nanochat.results.index import all_summaries
from nanochat.results.summary import Summary
from nanochat.results.sweeps import SWEEPS, note_plan
from nanochat.results.tables import dollars, duration
from nanochat.spot.launch import Batch, Launch, launch
from nanochat.spot.task import Task
from nanochat.stop import Stop, clock
from nanochat.store import requests
from nanochat.store.locations import bucket_opener, open_store
from nanochat.store.run import Run
from nanochat.store.source import Files, keep_source
from nanochat.store.storage import Store
from nanochat.study.plan import Plan
from nanochat.study.warm_process import WarmProcess
from nanochat.study.worker import Idle, Worker
from nanochat.tracking.terminal import Terminal
from nanochat.train.settings import Point


@dataclass(frozen=True)
class Work:
    plan: Plan
    points: list[Point]  # of the runs that are left
    sources: list[Files]
    reused: list[str]  # runs of other names that stand in for some of the plan's

    @property
    def run_count(self) -> int:
        return self.plan.search.run_count if self.plan.search else len(self.points)

    @property
    def names(self) -> list[str]:
        if self.plan.search:
            return [f"{self.plan.name}-{axis}=*" for axis in ("trial", "confirm")]
        return [item.name for item in self.plan.items]

    def write(self, store: Store, plan: Plan) -> None:
        for files in self.sources:
            keep_source(Run(store, plan.name, SWEEPS), files)
        plan.write(store)
        self.note(store)

    def note(self, store: Store) -> None:
        names, search = [item.name for item in self.plan.items] + self.reused, self.plan.search
        note_plan(store, self.plan.name, names, search.space if search else None)


def on_spot(work: Work, task: Task, stop: Stop, terminal: Terminal, **switches: bool) -> dict[str, Any]:
    plan = work.plan

    def write_plan(store: Store, launches: list[Launch], max_dollars: float | None, workers: int) -> None:
        """With what the launch has changed, such as the address of text that it uploaded."""
        pairs = zip(work.points, launches, strict=True)
        changes = {point.name: each.point.flags[len(point.flags) :] for point, each in pairs}
        items = [replace(item, flags=item.flags + changes.get(item.name, [])) for item in plan.items]
        work.write(store, replace(plan, items=items, max_dollars=max_dollars, workers=workers))

    limits = plan.max_dollars, plan.max_dollars_per_run
    batch = Batch(plan.name, plan.id, work.names, work.run_count, plan.workers, *limits, write_plan)
    return launch(work.points, task, stop, terminal, batch=batch, **switches)


def here(work: Work, stop: Stop, terminal: Terminal, *, yes: bool, only_check: bool) -> dict[str, Any]:
    plan, execution = work.plan, work.points[0].execution
    store = open_store(execution.store, for_writing=True)
    gpus, price = _gpus(execution, plan.workers), _price(execution, store)
    if (plan.max_dollars or plan.max_dollars_per_run) and price is None:
        raise UserError("--max-dollars needs a price, and this machine's is unknown. Give --price-per-hour.")
    _check(work)
    quote = _quote(work, all_summaries(store), terminal)
    if only_check:
        return {"quote": quote}
    terminal.confirm(f"Start {work.run_count} runs on {plan.workers} worker(s)?", yes)

    with _within_the_stores_budget(work, store, price is not None) as max_dollars:
        work.write(store, plan := replace(plan, max_dollars=max_dollars))
        requests.note_launch(Run(store, plan.name), plan.id)
        stop_with_launcher(stop)
        priced, idle = replace(execution, price_per_hour=price), Idle((price or 0) / plan.workers)
        workers = [_worker(plan, index, gpus, priced, stop, terminal, idle) for index in range(plan.workers)]
        with stop.on_signals(), ThreadPoolExecutor(plan.workers) as pool, suppress(Interrupted):
            for done in [pool.submit(worker.work, on_own_vm=False) for worker in workers]:
                done.result()
        if idle.usd:
            charge(store, idle.usd)
            terminal.say(f"Workers that waited for the others cost {dollars(idle.usd)}, besides the runs.")
    return {"quote": quote, "idle_usd": idle.usd}


def _worker(
    plan: Plan, index: int, gpus: list[str], execution: Execution, stop: Stop, terminal: Terminal, idle: Idle
) -> Worker:
    """Several share this machine's cores and its price, and have a GPU and a log each."""
    store, flags, environment, log = open_store(execution.store, for_writing=True), [], {}, None
    if plan.workers > 1:
        threads = os.environ.get("OMP_NUM_THREADS", str(max(usable_cores() // plan.workers, 1)))
        environment = {"OMP_NUM_THREADS": threads}
        environment |= {"CUDA_VISIBLE_DEVICES": gpus[index]} if gpus else {}
        if execution.price_per_hour:
            flags = as_flags({"price_per_hour": execution.price_per_hour / plan.workers})
        (log := home() / "logs" / f"{plan.name}-{index}.log").parent.mkdir(parents=True, exist_ok=True)
        terminal.say(f"Worker {index} prints to {log}.")
    return Worker(plan, index, store, stop, terminal, WarmProcess(store, plan.name, flags, environment, log), idle)


def _gpus(execution: Execution, workers: int) -> list[str]:
    count = torch.cuda.device_count() if execution.device in ("auto", "cuda") else 0
    if 0 < count < workers:
        raise UserError(f"Each worker needs a GPU, and this machine has {count}. Lower --workers.")
    return os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",") if count else []


def _price(execution: Execution, store: Store) -> float | None:
    hardware = hardware_name(choose_runtime(execution, 0).device)
    return find_billing(execution, hardware, torch.cuda.device_count(), 1, store)["price_per_hour"]


@contextmanager
def _within_the_stores_budget(work: Work, store: Store, has_price: bool) -> Iterator[float | None]:
    """The command's limit. Its hold is renewed while the command lives, so that a kill frees the money."""
    plan, ended = work.plan, threading.Event()
    if not has_price or read_book(store).limit_usd is None:
        yield plan.max_dollars
        return
    hold = Hold(work.names, plan.max_dollars or math.inf, clock.now() + CLAIM_S)
    hold = reserve(store, {plan.name: hold}).holds[plan.name]

    def renew() -> None:
        while not ended.wait(CLAIM_S / 2):
            with suppress(OSError, UserError):
                reserve(store, {plan.name: replace(hold, until=clock.now() + CLAIM_S)})

    threading.Thread(target=renew, daemon=True).start()
    try:
        yield hold.max_usd
    finally:
        ended.set()
        release(store, plan.name)


def _check(work: Work) -> None:
    """Every run's mistakes, before the first one spends anything."""
    checked = set()
    for point in work.points:
        plan = make_plan(point.experiment)
        source = find_source(point.experiment, plan.tokens, bucket_opener(point.execution))
        if source.identity not in checked:
            check_local_text(source)
            checked.add(source.identity)
        if point.execution.check_fit:
            check_memory(point.experiment, plan, choose_runtime(point.execution, 0))
            check_disk(point.experiment, plan, source)


def _quote(work: Work, runs: list[Summary], terminal: Terminal) -> dict[str, float | None]:
    seconds, costs, times = [], [], work.run_count / len(work.points) / work.plan.workers
    begun = {} if work.plan.search else {run["name"]: run for run in runs}  # a search's first run stands for all
    for point in work.points:
        estimates = estimate_run(point.experiment, point.execution, runs)["estimates"]
        machine = hardware_name(choose_runtime(point.execution, 0).device)
        row = next((row for row in estimates if (row["cloud"], row["gpu"]) == ("yours", machine)), None)
        run = begun.get(point.name)
        left = times * (1 - (run["checkpoint_step"] or 0) / run["num_iterations"] if run else 1)
        seconds.append(row and row["wall_s"] * left)
        costs.append(row["cost_usd"] * left if row and row["cost_usd"] is not None else None)
    if (wall_s := total(seconds)) is None:
        terminal.say("Nothing has been measured on this machine. `nanochat train --dry-run` gives an estimate.")
    else:
        terminal.say(f"Projected from your earlier runs, in total: {duration(wall_s)}, {dollars(total(costs))}.")
    return {"wall_s": wall_s, "cost_usd": total(costs)}
