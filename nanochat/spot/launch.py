"""Checks runs, quotes them, asks, and starts each as a managed job. `launch` has one run, and `sweep --sky` many."""

import math
import shlex
import sys
from dataclasses import replace
from typing import Any

from costs.budget import Budget
from costs.ledger import total
from costs.transfer import NOT_METERED
from nanochat.billing.pricing import Rates
from nanochat.billing.spending import Hold, known_cost, release, reserve
from nanochat.errors import EXIT_USAGE, Exit, RunFailed, UserError
from nanochat.results.figures import dollars, duration
from nanochat.results.sweeps import note_plan, sweep_of
from nanochat.spot import credentials, follow, skypilot
from nanochat.spot.preflight import Launch, Preflight
from nanochat.spot.preparation import plan_preparation
from nanochat.spot.task import Task, cloud_of
from nanochat.store import clock, requests
from nanochat.store.provenance import COMMIT_VARIABLE, code_version
from nanochat.store.run import Run
from nanochat.store.stop import Stop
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
    only_check: bool = False,
    upload_text: bool,
    prepare: bool,
    yes: bool,
) -> dict[str, Any]:
    def may_upload(question: str) -> bool:
        return upload_text or (not (only_check or yes) and terminal.agrees(question))

    terminal.say("Checking SkyPilot, the store, the data and the code.")
    preflight = Preflight(task, points, may_upload)
    launches = [preflight.check(point) for point in points]
    jobs = set() if preflight.problems else {job.name for job in skypilot.jobs() if not job.has_ended}
    todo = [each for each in launches if not _is_in_hand(each, jobs, terminal)]
    todo, preparation = (todo, None) if preflight.problems else plan_preparation(todo, preflight, prepare)
    if preflight.store and not preflight.problems:
        follow.close_ended_jobs(preflight.store)
        with preflight.noting():
            todo = [_with_limit(each, preflight) for each in todo]
            reserve(preflight.store, _holds(todo, task), only_check=True)
    for note in preflight.notes:
        terminal.say(f"note: {note}")
    result: dict[str, Any] = {
        "problems": preflight.problems,
        "notes": preflight.notes,
        "quote": _quote(todo, terminal),
        "max_dollars": total(each.point.execution.max_dollars for each in todo),
        "prepare": preparation and preparation.describe(),
        "store": preflight.store and preflight.store.uri,
        "runs": {each.point.name: each.before["status"] if each.before else "not started" for each in launches},
        "started": [],
    }
    for problem in preflight.problems:
        terminal.complain(f"problem: {problem}")
    if preflight.problems or not (store := preflight.store):
        raise Exit(EXIT_USAGE, result)
    if preparation:
        preparation.announce(terminal)
    if only_check or not todo:
        terminal.say("No problems were found, and nothing was launched.")
        return result

    terminal.say(f"Each VM gets these secrets: {', '.join(preflight.secrets(todo[0])) or 'none'}.")
    terminal.say(f"A job that gets no machine within {duration(_wait_s(task))} is cancelled.")
    terminal.confirm(f"Launch {len(todo)} job(s)?", yes)
    if preparation:
        preparation.run(stop, terminal)
    if (sweep := sweep_of(points[0].name, bool(points[0].execution.from_))) and points[1:]:
        note_plan(store, sweep, [point.name for point in points])
    reserve(store, holds := _holds(todo, task))
    try:
        for each in todo:
            name = each.point.name
            _start(each, holds[name].job if name in holds else None, preflight)
            result["started"].append(name)
            result["runs"][name] = "launched"
            terminal.say(f"Launched {name} as the job {skypilot.job_name(name)}.", "bold")
    except RunFailed:
        release(store, *holds.keys() - set(result["started"]))
        raise
    terminal.say(f"Watch with: nanochat show {name} --follow --store {result['store']}")
    return result | {"jobs": follow.report_start(store, result["started"], sys.stdin.isatty(), stop, terminal)}


def _is_in_hand(launch: Launch, jobs: set[str], terminal: Terminal) -> bool:
    name, execution, before = launch.point.name, launch.point.execution, launch.before
    budget = Budget(execution.max_dollars, execution.max_hours)
    if before and before["status"] in ("finished", "running"):
        terminal.say(f"{name} is {before['status']} already.")
    elif skypilot.job_name(name) in jobs:  # a second job would fight it
        terminal.say(f"{name} has a job already. `sky jobs queue` shows it.")
    elif before and (passed := budget.passed(before["cost_usd"], before["wall_s"])):
        terminal.say(f"{name} waits for a higher limit: {passed}.")
    else:
        return False
    return True


def _with_limit(launch: Launch, preflight: Preflight) -> Launch:
    """Every job that is billed has a limit, and one that its quote says it can keep."""
    point, limit, cloud = launch.point, launch.point.execution.max_dollars, cloud_of(launch.machines[0])
    if launch.choices:
        cost, seconds = (_share_left(launch) * launch.quotes[0][key] for key in ("cost_usd", "wall_s"))
        spent, spent_s = _spent(launch), launch.before["wall_s"] if launch.before else 0
        if passed := Budget(limit, point.execution.max_hours).passed(spent + cost, spent_s + seconds):
            raise UserError(f"{point.name} would stop unfinished, since it is quoted at {passed}. Raise the limit.")
        if limit is None:
            limit = math.ceil(100 * (spent + TIMES_THE_QUOTE * cost)) / 100
            launch = replace(launch, point=point.changed(max_dollars=limit))
            preflight.note(f"With no --max-dollars, the limit is twice the quote: the run stops at ${limit:.2f}.")
    elif point.execution.price_per_hour is None and (limit or cloud not in NOT_METERED):
        raise UserError("A job's limit in dollars needs a price, and this machine has none. Give --price-per-hour.")
    elif limit is None and cloud not in NOT_METERED:
        raise UserError("There is no quote from which to set a limit. Give --max-dollars.")
    credentials.check_lasts(cloud, preflight.key, SUBMIT_S + _job_limit_s(launch, preflight.task))
    return launch


def _spent(launch: Launch) -> float:
    return known_cost([launch.before] if launch.before else [])


def _wait_s(task: Task) -> float:
    return task.seconds("WAIT_LIMIT", "30m")


def _job_limit_s(launch: Launch, task: Task) -> float:
    """When the controller cancels the job. It bounds what no trainer sees, such as VMs that are lost during set-up."""
    limit, price = launch.point.execution.max_dollars, launch.point.execution.price_per_hour
    price = launch.choices[0].per_hour if launch.choices else price and price * task.nodes
    paid_s = 3600 * (limit - _spent(launch)) / price + 2 * _wait_s(task) if limit and price else math.inf
    return min(paid_s, task.seconds("JOB_LIMIT", "24h"))


def _holds(launches: list[Launch], task: Task) -> dict[str, Hold]:
    return {
        each.point.name: Hold(
            [each.point.name], limit, clock.now() + SUBMIT_S + _job_limit_s(each, task), requests.new_job()
        )
        for each in launches
        if (limit := each.point.execution.max_dollars)
    }


def _quote(launches: list[Launch], terminal: Terminal) -> dict[str, Any]:
    """Of what is left of the runs, on the cheapest machine and on the dearest."""
    quote: dict[str, Any] = dict.fromkeys(("cost_usd", "most_usd", "transfer_usd", "controller_usd", "wall_s"))
    if not launches or not all(each.quotes for each in launches):
        return quote | {"machines": []}

    def over_runs(which: int, key: str) -> list[float]:
        return [_share_left(each) * (each.quotes[which][key] or 0) for each in launches]

    quote |= {"cost_usd": sum(over_runs(0, "cost_usd")), "most_usd": sum(over_runs(-1, "cost_usd"))}
    transfer = total(each.quotes[0]["transfer_usd"] for each in launches) and sum(over_runs(0, "transfer_usd"))
    quote |= {
        "controller_usd": sum(over_runs(0, "controller_usd")),
        "transfer_usd": transfer,
        "wall_s": max(over_runs(0, "wall_s")),
    }

    if len(launches) == 1:
        print_quotes(launches[0].quotes, terminal)
    else:
        rows = [
            [each.point.name, duration(seconds), dollars(cost), "{cloud}, {basis}".format(**each.quotes[0])]
            for each, seconds, cost in zip(launches, over_runs(0, "wall_s"), over_runs(0, "cost_usd"), strict=True)
        ]
        terminal.table(["run", "time", "cost alone", "projected for"], rows)
    dearest = f", or {dollars(quote['most_usd'])} if the cheapest machine cannot be had"
    terminal.say(
        f"Projected in all: {dollars(quote['cost_usd'])}{dearest * (quote['most_usd'] > quote['cost_usd'])}.", "bold"
    )
    terminal.say(f"The price is from {launches[0].quotes[0]['price_source']}.")
    return quote | {"machines": launches[0].quotes}


def _share_left(launch: Launch) -> float:
    """A resumed run pays again for set-up, but not for the steps that it has saved."""
    done = (launch.before["checkpoint_step"] or 0) / launch.before["num_iterations"] if launch.before else 0
    return float(1 - done * launch.quotes[0]["parts_s"]["training"] / launch.quotes[0]["wall_s"])


def _start(launch: Launch, job: str | None, preflight: Preflight) -> None:
    assert preflight.store and launch.work
    point, task, job, code = launch.point, preflight.task, job or requests.new_job(), code_version()
    envs = preflight.envs | {"RUN_NAME": point.name, "STORE": preflight.store.uri, "SETTINGS": shlex.join(point.flags)}
    envs |= {"MARKET": "spot" if launch.machines[0].get("use_spot") else "on-demand", requests.JOB_VARIABLE: job}
    envs |= {"WAIT_LIMIT": f"{_wait_s(task):.0f}s", "JOB_LIMIT": f"{_job_limit_s(launch, task):.0f}s"}
    offers = [choice.offer for choice in launch.choices]
    envs |= Rates(offers, preflight.market().overheads(launch.work), clock.now()).as_environment()
    if "git_commit" in code:
        envs[COMMIT_VARIABLE] = code["git_commit"] + "+" * code["git_dirty"]
    flags = credentials.sky_config(cloud_of(launch.machines[0])) + task.more
    skypilot.submit(skypilot.job_name(point.name), task.on(launch.machines), envs, preflight.secrets(launch), flags)
    requests.note_launch(Run(preflight.store, point.name), job)
