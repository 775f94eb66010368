"""Checks runs, quotes them, asks, and starts each as a managed job. `launch` has one run, and `sweep --sky` many."""

import shlex
from typing import Any

from costs.budget import Budget
from costs.ledger import total
from nanochat.cloud import skypilot
from nanochat.cloud.skypilot import Task
from nanochat.errors import EXIT_USAGE, Exit
from nanochat.results.figures import dollars, duration
from nanochat.results.sweeps import note_plan, sweep_of
from nanochat.store import requests
from nanochat.store.provenance import COMMIT_VARIABLE, code_version
from nanochat.store.run import Run
from nanochat.store.stop import Stop
from nanochat.store.storage import fingerprint
from nanochat.tracking.printouts import print_quotes
from nanochat.tracking.terminal import Terminal
from nanochat.workflows.points import Point
from nanochat.workflows.preflight import Launch, Preflight
from nanochat.workflows.preparation import plan_preparation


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
    preflight = Preflight(task, points[0].execution.store or task.store, may_upload)
    launches = [preflight.check(point) for point in points]
    jobs = set() if preflight.problems else skypilot.active_jobs()
    todo = [each for each in launches if not _is_in_hand(each, jobs, terminal)]
    todo, preparation = (todo, None) if preflight.problems else plan_preparation(todo, preflight, prepare)
    for passed in filter(None, (each.quotes[0]["over_budget"] for each in todo if each.quotes)):
        preflight.note(f"The run is projected to stop unfinished: {passed}.")
    for note in preflight.notes:
        terminal.say(f"note: {note}")
    result: dict[str, Any] = {
        "problems": preflight.problems,
        "notes": preflight.notes,
        "quote": _quote(todo, terminal),
        "prepare": preparation and preparation.describe(),
        "store": preflight.store and preflight.store.uri,
        "runs": {each.point.name: each.before["status"] if each.before else "not started" for each in launches},
        "started": [],
    }
    for problem in preflight.problems:
        terminal.complain(f"problem: {problem}")
    if preflight.problems:
        raise Exit(EXIT_USAGE, result)
    if preparation:
        preparation.announce(terminal)
    if only_check or not todo:
        terminal.say("No problems were found, and nothing was launched.")
        return result

    terminal.say(f"Each VM gets these secrets: {', '.join(preflight.secrets) or 'none'}.")
    terminal.confirm(f"Launch {len(todo)} job(s)?", yes)
    if preparation:
        preparation.run(stop, terminal)
    if preflight.store and (sweep := sweep_of(points[0].name, bool(points[0].execution.from_))) and points[1:]:
        note_plan(preflight.store, sweep, [point.name for point in points])
    for each in todo:
        _start(each, preflight)
        result["started"].append(name := each.point.name)
        result["runs"][name] = "launched"
        terminal.say(f"Launched {name} as the job {skypilot.job_name(name)}.", "bold")
    terminal.say(f"Watch with: nanochat show {name} --follow --store {result['store']}")
    return result


def _is_in_hand(launch: Launch, jobs: set[str], terminal: Terminal) -> bool:
    name, execution, before = launch.point.name, launch.point.execution, launch.before
    first_release_name = (
        f"nanochat-{fingerprint(name, 's3')[:12]}",
        f"nanochat-{fingerprint(name, execution.store)[:12]}",
    )
    budget = Budget(execution.max_dollars, execution.max_hours)
    if before and before["status"] in ("finished", "running"):
        terminal.say(f"{name} is {before['status']} already.")
    elif jobs & {skypilot.job_name(name), *first_release_name}:  # a second job would fight it
        terminal.say(f"{name} has a job already. `sky jobs queue` shows it.")
    elif before and (passed := budget.passed(before["cost_usd"], before["wall_s"])):
        terminal.say(f"{name} waits for a higher limit: {passed}.")
    else:
        return False
    return True


def _quote(launches: list[Launch], terminal: Terminal) -> dict[str, Any]:
    """Of what is left of the runs, on the cheapest machine and on the dearest. Their jobs share one controller."""
    quote: dict[str, Any] = dict.fromkeys(("cost_usd", "most_usd", "transfer_usd", "controller_usd", "wall_s"))
    if not launches or not all(each.quotes for each in launches):
        return quote | {"machines": []}

    def over_runs(which: int, key: str) -> list[float]:
        return [_share_left(each) * (each.quotes[which][key] or 0) for each in launches]

    for key, which in (("most_usd", -1), ("cost_usd", 0)):
        controllers = over_runs(which, "controller_usd")
        quote[key] = sum(over_runs(which, "cost_usd")) - sum(controllers) + max(controllers)
    transfer = total(each.quotes[0]["transfer_usd"] for each in launches) and sum(over_runs(0, "transfer_usd"))
    quote |= {"controller_usd": max(controllers), "transfer_usd": transfer, "wall_s": max(over_runs(0, "wall_s"))}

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
    return quote | {"machines": launches[0].quotes}


def _share_left(launch: Launch) -> float:
    """A resumed run pays again for set-up, but not for the steps that it has saved."""
    done = (launch.before["checkpoint_step"] or 0) / launch.before["num_iterations"] if launch.before else 0
    return float(1 - done * launch.quotes[0]["parts_s"]["training"] / launch.quotes[0]["wall_s"])


def _start(launch: Launch, preflight: Preflight) -> None:
    assert preflight.store
    point, job, code = launch.point, requests.new_job(), code_version()
    envs = preflight.envs | {"RUN_NAME": point.name, "STORE": preflight.store.uri, "SETTINGS": shlex.join(point.flags)}
    envs |= {"MARKET": "spot" if launch.machines[0].get("use_spot") else "on-demand", requests.JOB_VARIABLE: job}
    if "git_commit" in code:
        envs[COMMIT_VARIABLE] = code["git_commit"] + "+" * code["git_dirty"]
    preflight.task.launch(skypilot.job_name(point.name), launch.machines, envs, preflight.secrets)
    requests.note_launch(Run(preflight.store, point.name), job)
