"""Watches and stops runs from any machine: through the store, and through SkyPilot while they have no VM."""

import logging
import time
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from nanochat.billing.spending import read_book, release
from nanochat.config import home
from nanochat.errors import Interrupted, RunFailed, UserError
from nanochat.results.summary import run_status
from nanochat.results.sweeps import SWEEPS
from nanochat.spot import skypilot
from nanochat.spot.skypilot import SkyJob
from nanochat.stop import Stop
from nanochat.store import locations, requests
from nanochat.store.history import AttemptLog, History
from nanochat.store.run import Run, run_names
from nanochat.store.storage import Store
from nanochat.tracking.terminal import Terminal

ASK_SKYPILOT_EVERY_S = 15  # each question goes to the controller, by SSH
LAUNCHED_HERE = "launched"  # in the home folder, a file for each job

log = logging.getLogger(__name__)


def follow(run: Run, terminal: Terminal) -> None:
    """Until the run has ended and nothing is going to resume it."""
    shown: dict[int, int] = {}
    said, job, asked = None, None, -float("inf")
    while True:
        try:
            history, was_stopped = run.read(), requests.has_stopped_jobs(run)
            launched, relaunched = requests.waiting_jobs(run, history), requests.is_to_be_relaunched(run, history)
        except OSError as error:
            log.warning("The store cannot be read, so it will be tried again: %s", error)
            time.sleep(locations.WATCH_EVERY_S)
            continue
        status = run_status(history) if history and history.attempts else "not started"
        if history:
            terminal.last_step = history.record["plan"]["num_iterations"]
            for attempt in history.attempts[max(len(shown) - 1, 0) :]:
                _show_news(attempt, shown, terminal)
        resumes = (status == "not started" and not was_stopped) or (status == "interrupted" and relaunched)
        if status == "finished" or not (status == "running" or launched or resumes):
            return
        if status == "running":
            job = None
        elif job and job.has_ended:  # and the store has been read since
            _close(run, history)
            raise RunFailed(f"{run.name} is {status}, and nothing will resume it. {job}")
        elif (launched or relaunched) and time.monotonic() > asked + ASK_SKYPILOT_EVERY_S:
            job, asked = _job_of(run, None if launched else history, _jobs_if_known(run)), time.monotonic()
        if said != (status, job) and status != "running" and not (job and job.has_ended):
            terminal.say(f"{run.name} is {status}. {job or 'Waiting for an attempt.'} Ctrl-C leaves.")
        said = status, job
        time.sleep(locations.WATCH_EVERY_S)


def report_start(store: Store, name: str, wait: bool, stop: Stop, terminal: Terminal) -> list[dict[str, Any]]:
    """SkyPilot's word on the jobs that were just launched. It can wait until they have machines."""
    jobs: list[SkyJob] = []
    with suppress(Interrupted), stop.on_signals(), stop.interruptible():
        while True:
            said, named = jobs, _named(name, _jobs_if_known())
            jobs = [job for job in named if not job.has_ended] or named[:1]
            for job in (job for job in jobs if job not in said):
                terminal.say(f"{job} Waiting for a machine; Ctrl-C leaves." if wait and job.is_waiting else str(job))
            if not (wait and any(job.is_waiting for job in jobs)):
                break
            time.sleep(ASK_SKYPILOT_EVERY_S)
    if failed := [job for job in jobs if job.has_ended and job.status != "SUCCEEDED"]:
        close_ended_jobs(store)
        raise RunFailed(str(failed[0]))
    return [job._asdict() for job in jobs]


def close_ended_jobs(store: Store) -> None:
    """Frees the money that is set aside for jobs which ended without a word to the store."""
    held = [(Run(store, name), hold.job) for name, hold in read_book(store).holds.items() if hold.job]
    submitted = [run for run, job in held if job in requests.launched_jobs(run)]
    jobs = _jobs_if_known(*submitted) if submitted else []
    for run in submitted:
        if (named := _named(run.name, jobs)) and all(job.has_ended for job in named):
            _close(run, run.read())


def stop_runs(store: Store, patterns: list[str], terminal: Terminal) -> list[dict[str, Any]]:
    """A sweep's name, or a pattern that covers all of its runs, also keeps its workers from taking more."""
    sweeps, holds = store.folders(SWEEPS), read_book(store).holds
    known = sorted({*run_names(store), *store.folders(requests.REQUESTS), *holds})

    def matches(name: str, pattern: str) -> bool:
        return fnmatchcase(name, pattern) or (name in sweeps and fnmatchcase(f"{name}-", pattern))

    if unmatched := [each for each in patterns if not any(matches(name, each) for name in known)]:
        raise UserError(f"There is no run named {unmatched[0]!r} in {store.uri}. `nanochat runs` lists them.")
    results, waiting = [], []
    for run in (Run(store, name) for name in known if any(matches(name, each) for each in patterns)):
        history = run.read()
        status = run_status(history) if history else "sweep" if run.name in sweeps else "launched"
        if status == "finished":
            terminal.say(f"{run.name} has finished, so there is nothing to stop.")
        else:
            if status != "running" and store.remote and (run.name in holds or requests.launched_jobs(run)):
                waiting.append(run.name)
            _close(run, history)
            ends = "will save and end within seconds" if status in ("running", "sweep") else "will not go on"
            terminal.say(f"{run.name} {ends}. Run or launch it again to resume.")
        results.append({"name": run.name, "status": status, "requested": status != "finished"})
    jobs = _jobs_if_known() if waiting else []
    for name, job in ((each, job) for each in waiting for job in _named(each, jobs)):
        if job.is_waiting or not (job.has_ended or name in sweeps):  # or it would boot a VM, only to be told to stop
            skypilot.cancel(job)
            terminal.say(f"SkyPilot's job {job.id} is cancelled.")
    return results


def _close(run: Run, history: History | None) -> None:
    hold = read_book(run.store).holds.get(run.name)  # which knows of a job whose launch was cut short
    requests.ask_to_stop(run, history, hold.job if hold else None)
    release(run.store, run.name)


def _jobs_if_known(*runs: Run) -> list[SkyJob]:
    """This machine need not be the one that launched them. Its controller stops only once its own jobs have ended."""
    try:
        if (jobs := skypilot.jobs() if skypilot.program() else []) is not None:
            return jobs
    except RunFailed as error:
        log.warning("%s", error)
        return []
    ours = (run for run in runs if any((home() / LAUNCHED_HERE / job).exists() for job in requests.launched_jobs(run)))
    return [SkyJob(0, skypilot.job_name(run.name), skypilot.ENDED, "") for run in ours]


def _job_of(run: Run, history: History | None, jobs: list[SkyJob]) -> SkyJob | None:
    """`launch` names a job after its run. One that was started by hand is known by the id that its VM recorded."""
    recorded = str(history.attempts[-1].info.get("job")) if history and history.attempts else ""
    if recorded.startswith("sky-"):
        return next((job for job in jobs if recorded.endswith(f"_{job.id}-0")), None)
    return next(iter(_named(run.name, jobs)), None)


def _named(name: str, jobs: list[SkyJob]) -> list[SkyJob]:
    return [job for job in jobs if job.name == skypilot.job_name(name)]


def _show_news(attempt: AttemptLog, shown: dict[int, int], terminal: Terminal) -> None:
    if attempt.number not in shown:
        terminal.say(f"Attempt {attempt.number}, on {attempt.info['process']['host']}", "bold")
    news, shown[attempt.number] = attempt.events[shown.get(attempt.number, 0) :], len(attempt.events)
    for event in news:
        if event["type"] == "warning":
            terminal.say(f"warning: {event['message']}", "yellow")
        elif event["type"] == "end":
            terminal.say(f"Attempt {attempt.number}: {event['status']}. {event.get('reason') or ''}".strip(), "bold")
        elif event["type"] != "step" or event is attempt.last("step"):
            terminal.on_event(event)
