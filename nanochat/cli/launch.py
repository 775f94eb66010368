"""What `train` does: check all that can be checked for free, then make one attempt at the run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

from nanochat.attempt import Attempt
from nanochat.cli.show import print_summary
from nanochat.cli.stores import check_writable, open_store
from nanochat.cli.tracker import Tracker
from nanochat.config import AUTO, Execution, Experiment
from nanochat.data.prepare import prepare
from nanochat.data.sources import Source, find_source
from nanochat.errors import UserError
from nanochat.journal import Journal
from nanochat.plan import Plan, make_plan
from nanochat.provenance import code_sha256, code_version, this_process
from nanochat.run import History, Run
from nanochat.runtime import Runtime, choose_runtime, configure_process
from nanochat.stop import Stop
from nanochat.storage import fingerprint
from nanochat.tracking.console import Terminal
from nanochat.tracking.summary import project_full_run, summarize
from nanochat.train.pretrain import pretrain

log = logging.getLogger(__name__)


def launch(
    experiment: Experiment, execution: Execution, stop: Stop, terminal: Terminal, started: float
) -> dict[str, Any]:
    configure_process()
    tracker = Tracker(execution.tracking, terminal)
    try:
        with stop.at_once():
            plan = make_plan(experiment)
            runtime = _choose_runtime(experiment, execution, plan)
            source = find_source(experiment.data, experiment.num_data_shards, plan.tokens)
            name = execution.run_name or tracker.launcher_name() or _derived_name(experiment, source)
            run = Run(open_store(execution.store), name)
            check_writable(run.store)
            is_new = run.create(experiment=asdict(experiment), plan=asdict(plan), source=source.identity)
            history = run.history()
            _check_same_experiment(history, experiment, plan, source)

        if history.finished:
            terminal.say(f"{name} has already finished. For a new run, give another --run-name.", "bold")
            tracker.follow(lambda: history)
        else:
            execution = replace(execution, run_name=name, store=run.store.uri)
            info = {
                "started": started,
                "execution": asdict(execution),
                "code": code_version(),
                "process": this_process(),
            }
            attempt = Attempt(run, stop, info)
            tracker.follow(attempt.history)
            try:
                _work(attempt, experiment, execution, plan, runtime, source, terminal, tracker)
            except UserError:
                if is_new and not attempt.history().last("data"):  # free the name for the corrected command
                    run.store.delete(run.folder)
                    tracker.follow(None)
                raise
            finally:
                if attempt.superseded:
                    tracker.follow(None)
            history = attempt.history()
        summary = summarize(history)
        print_summary(summary, run.store.uri, terminal)
    finally:
        tracker.close()
    if execution.upload_checkpoint:
        tracker.upload_checkpoint(run)
    return summary


def _work(
    attempt: Attempt,
    experiment: Experiment,
    execution: Execution,
    plan: Plan,
    runtime: Runtime,
    source: Source,
    terminal: Terminal,
    tracker: Tracker,
) -> None:
    journal, terminal.last_step = attempt.journal, plan.num_iterations
    journal.listeners.append(terminal.on_event)
    terminal.say(f"run        {attempt.run.name}, attempt {attempt.number}, in {attempt.run.store.uri}", "bold")
    terminal.say(
        f"model      depth {experiment.depth}, {plan.total_params:,} parameters; "
        f"{plan.num_iterations:,} steps of {plan.total_batch_size:,} tokens"
    )
    terminal.say(f"data       {source.description}")
    with attempt.running(), _warnings_into(journal), terminal.showing_progress():
        journal.append("phase", name="data")
        with attempt.stop.at_once():
            data = prepare(source, experiment, plan, terminal.progress)
        journal.append("data", **data.describe())
        journal.append("phase", name="setup")
        tracker.go_live()
        pretrain(attempt, experiment, execution, plan, runtime, data, terminal.progress)
        if execution.dry_run:
            journal.append("projection", **project_full_run(attempt.history(), _full_plan(experiment).num_iterations))


def _full_plan(experiment: Experiment) -> Plan:
    return make_plan(replace(experiment, num_iterations=AUTO))


def _choose_runtime(experiment: Experiment, execution: Execution, plan: Plan) -> Runtime:
    runtime = choose_runtime(execution, plan.tokens * plan.flops_per_token)
    if execution.dry_run:
        full = _full_plan(experiment)
        if runtime.device.type == "cuda":  # measure the path that the full run would take
            return choose_runtime(execution, full.tokens * full.flops_per_token)
    return runtime


def _derived_name(experiment: Experiment, source: Source) -> str:
    """The same settings, text and code give the same name on any machine, so that launching again resumes."""
    return f"d{experiment.depth}-{fingerprint(asdict(experiment) | {'data': source.identity}, code_sha256())[:8]}"


def _check_same_experiment(history: History, experiment: Experiment, plan: Plan, source: Source) -> None:
    record, given = history.record, asdict(experiment)
    stored = asdict(Experiment()) | record["experiment"]  # a setting newer than the run had its default
    if record["source"] == source.identity:
        stored["data"] = given["data"]  # the same text, perhaps in another place
    changes = [f"{key} (was {stored[key]}, now {value})" for key, value in given.items() if stored[key] != value]
    if not changes and record["source"] != source.identity:
        changes = ["data (its files have changed)"]
    if not changes:
        sizes = {key: value for key, value in asdict(plan).items() if isinstance(value, int)}
        changes = [f"{key} (the model's code has changed)" for key in sizes if record["plan"][key] != sizes[key]]
    if changes:
        raise UserError(
            f"The run {record['name']} exists with different settings: {', '.join(changes)}. "
            "Restore them to resume it, or give another --run-name."
        )
    if history.attempts and history.attempts[-1].info["code"]["sha256"] != code_sha256():
        log.warning("The code has changed since the last attempt at %s.", record["name"])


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
