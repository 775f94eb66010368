"""What `train` does: check all that can be checked for free, then make one attempt at the run."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

from nanochat.attempt import Attempt, Participant
from nanochat.cli.sharing import Sharing
from nanochat.cli.show import print_summary
from nanochat.cli.stores import open_store
from nanochat.cli.tracker import Tracker
from nanochat.cloud.identity import known_cloud, skypilot_cluster
from nanochat.compile_cache import CompileCache
from nanochat.config import NEVER, Execution, Experiment, home
from nanochat.data.cache import Cache
from nanochat.data.prepare import prepare
from nanochat.errors import UserError
from nanochat.journal import Event, Journal
from nanochat.plan import model_config
from nanochat.provenance import code_version, this_process
from nanochat.ranks import Ranks, joined
from nanochat.run import History, Run
from nanochat.stop import Stop
from nanochat.storage import LocalStore, Store
from nanochat.tracking.console import Terminal
from nanochat.tracking.summary import project_full_run, run_status, summarize
from nanochat.train.job import Job, full_plan, make_job
from nanochat.train.pretrain import pretrain

log = logging.getLogger(__name__)


def launch(
    experiment: Experiment, execution: Execution, stop: Stop, terminal: Terminal, started: float
) -> dict[str, Any]:
    with joined(execution.device) as ranks:
        if ranks.leader:
            return _lead(experiment, execution, ranks, stop, terminal, started)
        with ranks.together(), stop.at_once():
            job = make_job(experiment, execution, ranks)
        if briefing := ranks.from_leader(None):
            history, core_tasks, location = briefing
            store = open_store(location, cloud=known_cloud(execution.cloud))
            follower = Participant(stop, history, history.attempts[-1], Journal(store, "never flushed"))
            _work(follower, replace(job, core_tasks=core_tasks), store, terminal, Tracker(False, terminal))
        return {}


def _lead(
    experiment: Experiment, execution: Execution, ranks: Ranks, stop: Stop, terminal: Terminal, started: float
) -> dict[str, Any]:
    tracker = Tracker(False, terminal)
    try:
        with ranks.together(), stop.at_once():
            tracker = Tracker(execution.tracking, terminal)
            job = make_job(experiment, execution, ranks)
            name = execution.run_name or tracker.launcher_name() or job.derived_name()
            run = Run(open_store(execution.store, for_writing=True, cloud=known_cloud(execution.cloud)), name)
            job = replace(job, execution=replace(execution, run_name=name, store=run.store.uri))
            is_new = run.create(**job.record())
            history = run.history()
            job.check_matches(history)

        if history.finished:
            ranks.from_leader(None)
            terminal.say(f"{name} has already finished. For a new run, give another --run-name.", "bold")
            tracker.follow(lambda: history)
        else:
            if run_status(history) == "running":
                log.warning(
                    "Another process seems to be training %s. This one takes over, and that one will stop.", name
                )
            info = {"execution": asdict(job.execution), "code": code_version(), "process": this_process()}
            attempt = Attempt(run, stop, {"started": started, "cluster": skypilot_cluster(), **info})
            history = _attempt(attempt, job, is_new, terminal, tracker)
        summary = summarize(history)
        print_summary(summary, run.store.uri, terminal)
    finally:
        tracker.close()
    if execution.upload_checkpoint:
        tracker.upload_checkpoint(run.store, history)
    return summary


def _attempt(attempt: Attempt, job: Job, is_new: bool, terminal: Terminal, tracker: Tracker) -> History:
    run, plan = attempt.run, job.plan
    terminal.last_step = plan.num_iterations
    terminal.say(f"run        {run.name}, attempt {attempt.number}, in {run.store.uri}", "bold")
    terminal.say(
        f"model      depth {job.experiment.depth}, {plan.total_params:,} parameters; "
        f"{plan.num_iterations:,} steps of {plan.total_batch_size:,} tokens"
    )
    terminal.say(f"data       {job.source.description}")
    attempt.journal.listeners.append(terminal.on_event)
    tracker.follow(attempt.history)
    try:
        with attempt.running(), _warnings_into(attempt.journal), terminal.showing_progress():
            attempt.check_progress(job.execution.max_stalled_attempts)
            if job.execution.core_metric_every != NEVER and not job.core_tasks:
                attempt.journal.append("warning", message="No CORE in this attempt: its bundle could not be fetched.")
            job.runtime.ranks.from_leader((attempt.history(), job.core_tasks, run.store.uri))
            _work(attempt, job, run.store, terminal, tracker)
            if job.execution.dry_run:
                full_steps = full_plan(job.experiment).num_iterations
                attempt.journal.append("projection", **project_full_run(attempt.history(), full_steps))
    except UserError:
        if is_new and not attempt.history().latest("data"):  # free the name for the corrected command
            run.store.delete(run.folder)
            tracker.follow(None)
        raise
    finally:
        if attempt.superseded:
            tracker.follow(None)
    return attempt.history()


def _work(attempt: Participant, job: Job, store: Store, terminal: Terminal, tracker: Tracker) -> None:
    journal, ranks, shared = attempt.journal, job.runtime.ranks, store if store.remote else None
    sharing = Sharing(enabled=ranks.leader)

    journal.append("phase", name="data")
    cache = Cache(LocalStore(home()), shared)
    with ranks.together(), attempt.stop.at_once():
        data = prepare(job.source, job.experiment, job.plan, terminal.progress, cache)
    sharing.start("packed data", cache.share)
    journal.append("data", **data.describe())
    journal.append("phase", name="setup")
    tracker.go_live()

    with ranks.together(), attempt.stop.at_once():
        if job.runtime.compile:
            fetches = os.environ.get("LOCAL_RANK", "0") == "0"  # a machine's ranks share one folder
            compiled = CompileCache(shared if fetches else None, job.runtime, asdict(model_config(job.experiment)))
            compiled.activate()

            def share_once_compiled(event: Event) -> None:
                if event["type"] == "phase" and event["name"] == "training":
                    sharing.start("compile cache", compiled.share)

            journal.listeners.append(share_once_compiled)

    pretrain(attempt, job, data, terminal.progress)
    with attempt.stop.at_once():
        sharing.wait()


@contextmanager
def _warnings_into(journal: Journal) -> Iterator[None]:
    class Recorder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if not any(event.get("message") == record.getMessage() for event in journal.events):
                journal.append("warning", message=record.getMessage())

    recorder = Recorder(logging.WARNING)
    logging.getLogger("nanochat").addHandler(recorder)
    try:
        yield
    finally:
        logging.getLogger("nanochat").removeHandler(recorder)
