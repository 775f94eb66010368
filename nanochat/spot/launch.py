"""Checks runs, quotes them, asks, and starts managed jobs: one for a single run, or the workers of a batch."""

import math
import shlex
import sys
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from costs.budget import Budget
from costs.transfer import NOT_METERED
from nanochat.billing.pricing import Rates
from nanochat.billing.spending import Hold, known_cost, read_book, release, reserve
from nanochat.config import home
from nanochat.errors import EXIT_USAGE, Exit, RunFailed, UserError
from nanochat.results.tables import dollars, duration
from nanochat.spot import credentials, follow, skypilot
from nanochat.spot.preflight import Batch, Launch, Preflight
from nanochat.spot.preparation import plan_preparation
from nanochat.spot.task import Task, cloud_of
from nanochat.stop import Stop, clock
from nanochat.store import requests
from nanochat.store.provenance import COMMIT_VARIABLE, code_version
from nanochat.store.run import Run
from nanochat.store.storage import LocalStore
from nanochat.tracking.printouts import print_quotes
from nanochat.tracking.terminal import Terminal
from nanochat.train.settings import Point

TIMES_THE_QUOTE = 2  # the limit of a run that was given none
SUBMIT_S = 1800  # the most that SkyPilot is taken to need to start its controller


def launch(
    points: list[Point],
    task: Task,
    stop: Stop,
    terminal: Terminal,
    *,
    batch: Batch | None = None,
    only_check: bool,
    upload_text: bool,
    prepare: bool,
    yes: bool,
) -> dict[str, Any]:
    def may_upload(question: str) -> bool:
        return upload_text or (not (only_check or yes) and terminal.agrees(question))

    if batch and task.nodes > 1:
        raise UserError("A worker is one machine. Leave out --num-nodes, and give --workers or a task with more GPUs.")
    terminal.say("Checking SkyPilot, the store, the data and the code.")
    preflight = Preflight(task, points, may_upload, batch)
    launches, preparation, job = [preflight.check(point) for point in points], None, None
    name, store = batch.name if batch else launches[0].point.name, preflight.store
    if store and not preflight.problems and not _is_in_hand(name, launches[0], preflight, terminal):
        launches, preparation = plan_preparation(launches, preflight, prepare)
        follow.close_ended_jobs(store)
        with preflight.noting():
            job = _job(name, launches, preflight)
            reserve(store, job.holds(), only_check=True)
    for note in preflight.notes:
        terminal.say(f"note: {note}")
    result: dict[str, Any] = {
        "problems": preflight.problems,
        "notes": preflight.notes,
        "quote": _show_quote(launches, terminal),
        "max_dollars": job and job.max_dollars,
        "prepare": preparation and preparation.describe(),
        "store": store and store.uri,
        "started": [],
    }
    if not batch:
        result["runs"] = {name: before["status"] if (before := launches[0].before) else "not started"}
    for problem in preflight.problems:
        terminal.complain(f"problem: {problem}")
    if preflight.problems or not store:
        raise Exit(EXIT_USAGE, result | {"error": " ".join(preflight.problems)})
    if preparation:
        preparation.announce(terminal)
    if only_check or not job:
        terminal.say("No problems were found, and nothing was launched.")
        return result

    terminal.say(f"Each VM gets these secrets: {', '.join(preflight.secrets(launches)) or 'none'}.")
    terminal.say(f"A job that gets no machine within {duration(_wait_s(task))} is cancelled.")
    terminal.confirm(f"Launch {job.workers} job(s)?", yes)
    if preparation:
        preparation.run(stop, terminal)
    if batch:
        batch.write_plan(store, launches, job.max_dollars, job.workers)
    _submit(job, launches, preflight)
    terminal.say(f"Launched {name} as the job {skypilot.job_name(name)}.", "bold")
    if batch:
        terminal.say(f"Watch with: `nanochat ui`, or this command with --name {name} --check")
    else:
        terminal.say(f"Watch with: nanochat show {name} --follow --store {store.uri}")
        result["runs"] = {name: "launched"}
    result["started"] = [each.point.name for each in launches]
    return result | {"jobs": follow.report_start(store, name, sys.stdin.isatty(), stop, terminal)}


def _is_in_hand(name: str, first: Launch, preflight: Preflight, terminal: Terminal) -> bool:
    batch, store = preflight.batch, preflight.store
    before, execution = None if batch else first.before, first.point.execution
    if before and before["status"] in ("finished", "running"):
        terminal.say(f"{name} is {before['status']} already.")
    elif live := [job for job in skypilot.jobs() or [] if job.name == skypilot.job_name(name) and not job.has_ended]:
        if batch and store and (hold := read_book(store).holds.get(name)) and set(batch.patterns) - set(hold.runs):
            raise UserError(f"{name} has a job already, which trains other runs. Give another --name, or let it end.")
        terminal.say(f"{name} has a job already. {' '.join(map(str, live))}")  # a second would fight it
    elif before and (
        passed := Budget(execution.max_dollars, execution.max_hours).passed(before["cost_usd"], before["wall_s"])
    ):
        terminal.say(f"{name} waits for a higher limit: {passed}.")
    else:
        return False
    return True


@dataclass(frozen=True)
class Job:
    name: str
    id: str
    runs: list[str]  # names or patterns
    max_dollars: float | None  # of those runs, with what they have cost so far
    workers: int
    limit_s: float  # when the controller cancels it, which bounds what no trainer sees, such as VMs lost in set-up

    def holds(self) -> dict[str, Hold]:
        until = clock.now() + SUBMIT_S + self.limit_s
        return {self.name: Hold(self.runs, self.max_dollars, until, self.id)} if self.max_dollars else {}


def _job(name: str, launches: list[Launch], preflight: Preflight) -> Job:
    """Every job that is billed has a limit. A single run's must be one that its quote says it can keep."""
    task, batch, workers = preflight.task, preflight.batch, preflight.workers
    first, execution = launches[0], launches[0].point.execution
    patterns, limit = (batch.patterns, batch.max_dollars) if batch else ([name], execution.max_dollars)
    before = [run for run in preflight.runs if any(fnmatchcase(run["name"], each) for each in patterns)]
    spent, quote, cloud = known_cost(before), _quote(launches), cloud_of(first.machines[0])
    if (cost := quote["cost_usd"]) is not None:
        budget, hours_s = Budget(limit, execution.max_hours), sum(run["wall_s"] for run in before) + quote["wall_s"]
        if batch:
            _check_a_run_can_finish(launches, batch, workers)
        if batch and limit is not None and limit < spent + cost:
            if limit < spent + cost / batch.runs:
                raise UserError(
                    f"--max-dollars {limit:g} does not pay for one more run: ${spent + cost:.2f} would pay for all."
                )
            paid = int(batch.runs * (limit - spent) / cost)
            workers = max(min(workers, paid // 2), 1)  # or each would get part-way through a run
            preflight.note(f"--max-dollars pays for about {paid} of the runs, on {workers} worker(s).")
        elif not batch and (passed := budget.passed(spent + cost, hours_s)):
            raise UserError(f"{name} would stop unfinished, since it is quoted at {passed}. Raise the limit.")
        if limit is None:
            limit = math.ceil(100 * (spent + TIMES_THE_QUOTE * cost)) / 100
            preflight.note(f"With no --max-dollars, the limit is twice the quote: the work stops at ${limit:.2f}.")
    elif execution.price_per_hour is None and (limit or cloud not in NOT_METERED):
        raise UserError("A job's limit in dollars needs a price, and this machine has none. Give --price-per-hour.")
    elif limit is None and cloud not in NOT_METERED:
        raise UserError("There is no quote from which to set a limit. Give --max-dollars.")

    price = first.quotes[0]["price_per_hour"] if first.quotes else (execution.price_per_hour or 0) * task.nodes
    paid_s = 3600 * (limit - spent) / price if limit and price else math.inf
    limit_s = min(paid_s + 2 * _wait_s(task), max(task.seconds("JOB_LIMIT", "24h"), 1.25 * (quote["wall_s"] or 0)))
    credentials.check_lasts(cloud, preflight.key, SUBMIT_S + limit_s)
    return Job(name, batch.id if batch else requests.new_job(), patterns, limit, workers, limit_s)


def _check_a_run_can_finish(launches: list[Launch], batch: Batch, workers: int) -> None:
    """A limit for each run may be meant to cut off the dearest ones, but not all."""
    cheapest = min(launches, key=lambda each: each.quotes[0]["cost_usd"])
    quote, budget = cheapest.quotes[0], Budget(batch.max_dollars_per_run, cheapest.point.execution.max_hours)
    if passed := budget.passed(quote["cost_usd"] / batch.runs, quote["wall_s"] * workers / batch.runs):
        passed = passed.replace("--max-dollars", "--max-dollars-per-run")
        raise UserError(f"Every run would stop unfinished, since the cheapest is quoted at {passed}. Raise the limit.")


def _wait_s(task: Task) -> float:
    return task.seconds("WAIT_LIMIT", "30m")


def _quote(launches: list[Launch]) -> dict[str, Any]:
    """Of what is left. Each run of a batch is quoted as if all were like it, so the mean is the whole."""

    def mean(which: int, key: str) -> float | None:
        if not all(each.quotes and each.quotes[which][key] is not None for each in launches):
            return None
        return sum(_share_left(each) * float(each.quotes[which][key]) for each in launches) / len(launches)

    quote = {key: mean(0, key) for key in ("cost_usd", "transfer_usd", "controller_usd", "wall_s")}
    return quote | {"most_usd": mean(-1, "cost_usd"), "machines": launches[0].quotes}


def _share_left(launch: Launch) -> float:
    """A resumed run pays again for set-up, but not for the steps that it has saved."""
    if not (before := launch.before) or "-trial=" in before["name"]:  # a search's first run stands for all
        return 1.0
    done = (before["checkpoint_step"] or 0) / before["num_iterations"]
    return float(1 - done * launch.quotes[0]["parts_s"]["training"] / sum(launch.quotes[0]["parts_s"].values()))


def _show_quote(launches: list[Launch], terminal: Terminal) -> dict[str, Any]:
    if (quote := _quote(launches))["cost_usd"] is not None:
        print_quotes(quote["machines"], terminal)
        cost, most = dollars(quote["cost_usd"]), dollars(quote["most_usd"])
        dearest = f", or {most} in the dearest region" if quote["most_usd"] > quote["cost_usd"] else ""
        terminal.say(f"Projected in all: {duration(quote['wall_s'])} and {cost}{dearest}.", "bold")
        terminal.say(f"The price is from {quote['machines'][0]['price_source']}.")
    return quote


def _submit(job: Job, launches: list[Launch], preflight: Preflight) -> None:
    first, task, store, code = launches[0], preflight.task, preflight.store, code_version()
    assert store and first.work
    envs = preflight.envs | {"RUN_NAME": job.name, "STORE": store.uri, requests.JOB_VARIABLE: job.id}
    envs |= {"MARKET": "spot" if first.machines[0].get("use_spot") else "on-demand"}
    envs |= {"WAIT_LIMIT": f"{_wait_s(task):.0f}s", "JOB_LIMIT": f"{job.limit_s:.0f}s"}
    flags, overheads = credentials.sky_config(cloud_of(first.machines[0])), preflight.market().overheads(first.work)
    if preflight.batch:
        envs |= {"COMMAND": "work", "TIME_LIMIT": envs["JOB_LIMIT"]}
        envs["SETTINGS"] = f"--device={first.point.execution.device}"  # this and the next are for the set-up
        envs["TEXTS"] = " ".join({f"{run.point.experiment.data} {run.point.experiment.val_data}" for run in launches})
        flags += ["--num-jobs", str(job.workers)]
        overheads = replace(overheads, controller_per_hour=overheads.controller_per_hour / job.workers)
    else:
        envs["SETTINGS"] = shlex.join(first.point.changed(max_dollars=job.max_dollars).flags)
    envs |= Rates([choice.offer for choice in first.choices], overheads, clock.now()).as_environment()
    if "git_commit" in code:
        envs[COMMIT_VARIABLE] = code["git_commit"] + "+" * code["git_dirty"]
    secrets = preflight.secrets(launches)
    reserve(store, job.holds())
    try:
        skypilot.submit(skypilot.job_name(job.name), task.on(first.machines), envs, secrets, flags + task.more)
    except RunFailed:
        release(store, job.name)
        raise
    requests.note_launch(Run(store, job.name), job.id)
    LocalStore(home()).write(f"{follow.LAUNCHED_HERE}/{job.id}", b"")
