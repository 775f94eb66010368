"""What a laptop has asked of a run, left in the store: that a job train it, or that it stop."""

import json
import os
import uuid
from typing import TypedDict

from nanochat.config import NEVER
from nanochat.errors import RunFailed
from nanochat.store.history import History
from nanochat.store.records import checked
from nanochat.store.run import Run
from nanochat.store.storage import Store, fingerprint, json_bytes

REQUESTS, JOB_VARIABLE, STOP_COMMAND = "requests", "NANOCHAT_JOB", "`nanochat stop`"


class Request(TypedDict):
    attempt: int  # it concerns this attempt and those before,
    jobs: list[str]  # and every attempt of these jobs


def this_job() -> str | None:
    """The same for each of a managed job's VMs, and new at each launch."""
    return os.environ.get(JOB_VARIABLE) or os.environ.get("SKYPILOT_TASK_ID")


def new_job() -> str:
    return uuid.uuid4().hex


def note_launch(run: Run, job: str) -> None:
    _write(run, "launch", {"attempt": 0, "jobs": [job]})


def launched_jobs(run: Run) -> list[str]:
    return _read(run, "launch")["jobs"]


def waiting_jobs(run: Run, history: History | None) -> list[str]:
    """Launched, not stopped, and not yet heard from."""
    attempts = history.attempts if history else []
    over = {attempt.info.get("job") for attempt in attempts} | set(_read(run, "stop")["jobs"])
    return [job for job in _read(run, "launch")["jobs"] if job not in over]


def is_to_be_relaunched(run: Run, history: History | None) -> bool:
    """For an interrupted run: whether a job was training it, and has not been told to stop."""
    return any(job not in _read(run, "stop")["jobs"] for job in _last_job(history))


def was_stopped(run: Run, job: str) -> bool:
    return job in _read(run, "stop")["jobs"]


def has_stopped_jobs(run: Run) -> bool:
    return bool(_read(run, "stop")["jobs"])


def ask_to_stop(run: Run, history: History | None, job: str | None = None) -> None:
    jobs = sorted({*_read(run, "stop")["jobs"], *launched_jobs(run), *_last_job(history), *filter(None, [job])})
    _write(run, "stop", {"attempt": history.attempts[-1].number if history and history.attempts else 0, "jobs": jobs})


def forget_run(run: Run) -> None:
    """A stopped job may still be waiting for a VM, so it stays stopped."""
    run.store.remove(f"{REQUESTS}/{run.name}/launch.json")
    if jobs := _read(run, "stop")["jobs"]:
        _write(run, "stop", {"attempt": 0, "jobs": jobs})
    else:
        run.store.delete(f"{REQUESTS}/{run.name}")


def count_start(store: Store, run_name: str | None, limit: int) -> None:
    """Fails for good once this job has begun so many times without getting as far as `forget_starts`."""
    if limit != NEVER:
        if (before := len(store.sizes(_starts(run_name)))) >= limit:
            raise RunFailed(f"This job has failed to start {limit} times in a row. See its log, and launch it again.")
        store.write(f"{_starts(run_name)}/{before}", b"")


def forget_starts(store: Store, run_name: str | None) -> None:
    store.delete(_starts(run_name))


def _starts(run_name: str | None) -> str:
    return f"starts/{fingerprint(this_job(), run_name)}"


def _last_job(history: History | None) -> list[str]:
    last = history.attempts[-1:] if history else []
    return [job for each in last if not each.was_refused and (job := each.info.get("job"))]


def asked_to_stop(run: Run, attempt: int) -> bool:
    request = _read(run, "stop")
    return attempt <= request["attempt"] or this_job() in request["jobs"]


def _write(run: Run, kind: str, request: Request) -> None:
    run.store.write(f"{REQUESTS}/{run.name}/{kind}.json", json_bytes(request))


def _read(run: Run, kind: str) -> Request:
    try:
        return checked(json.loads(run.store.read(f"{REQUESTS}/{run.name}/{kind}.json")), Request)
    except (FileNotFoundError, ValueError):
        return {"attempt": 0, "jobs": []}
