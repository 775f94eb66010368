"""The first rank's part in a run: its name, budget, attempt, views and report."""

import logging
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import cast

import torch

from costs.budget import Budget
from costs.ledger import dollars
from costs.saving import USUAL_INTERVAL_S
from costs.transfer import FREE
from nanochat.cloud.identity import skypilot_cluster
from nanochat.config import AUTO, HOW_IT_COMPUTES, NEVER, WHAT_IT_MEASURES, Execution, Experiment
from nanochat.data.cache import Cache
from nanochat.errors import BudgetReached, Interrupted, RunFailed, Stopped, StoreUnavailable, UserError
from nanochat.results.index import all_summaries
from nanochat.results.report import REPORT, store_report
from nanochat.results.spending import limit_of_attempt, release
from nanochat.results.summary import Summary, project_full_run, summarize
from nanochat.results.tables import price_text
from nanochat.store import clock
from nanochat.store.attempt import Attempt, attempt_info, refuse_if_alive
from nanochat.store.journal import Journal
from nanochat.store.provenance import check_same_code
from nanochat.store.records import Billing, Event, RunRecord
from nanochat.store.requests import STOP_COMMAND, asked_to_stop, count_start, forget_starts, this_job
from nanochat.store.run import PATIENCE_S, Run
from nanochat.store.source import keep_source, require_whole_source
from nanochat.store.spare import recover_journals
from nanochat.store.storage import Store, retry
from nanochat.tracking.notifications import Notifier
from nanochat.tracking.printouts import print_estimate, print_summary
from nanochat.tracking.terminal import Terminal
from nanochat.tracking.tracker import Tracker
from nanochat.train.footprint import check_disk, check_memory, checkpoint_bytes
from nanochat.train.job import UNPACKED, Job, check_same_experiment, full_plan
from nanochat.train.saved_work import check_saved_work, read_or_restore
from nanochat.workflows.budget_watch import BudgetWatch, check_budget
from nanochat.workflows.estimate import estimate_run
from nanochat.workflows.export import check_can_log, log_model
from nanochat.workflows.pricing import find_billing, find_saving, start_billing
from nanochat.workflows.save_timer import SaveTimer
from nanochat.workflows.stores import writable_store
from nanochat.workflows.watchdog import Watchdog

log = logging.getLogger(__name__)


class Leader:
    """`train` calls `check_relaunch`, `check`, `attempt`, `settle` and `report`, in that order."""

    def __init__(self, execution: Execution, watchdog: Watchdog, terminal: Terminal, started: float) -> None:
        self._watchdog, self._stop, self._terminal, self._started = watchdog, watchdog.stop, terminal, started
        self._execution, self._budget = execution, Budget(execution.max_dollars, execution.max_hours)
        watchdog.check_budget = partial(self._check_own_time, execution.price_per_hour)
        self._notifier, self._name = Notifier(), execution.run_name or "a run"
        self._may_hold_money = False
        self._tracker = Tracker(execution.tracking, terminal, execution.wandb)

    @cached_property
    def _store(self) -> Store:
        return writable_store(self._execution)

    def check_relaunch(self) -> None:
        """Finding the data can itself end in a relaunch, before there is an attempt for any limit to count."""
        name, limit = self._execution.run_name, self._execution.max_stalled_attempts
        if this_job() and name and retry(lambda: asked_to_stop(Run(self._store, name), sys.maxsize), PATIENCE_S):
            raise Stopped(STOP_COMMAND)
        if this_job() and limit != NEVER and retry(lambda: count_start(self._store), PATIENCE_S) >= limit:
            raise RunFailed(f"This job has failed to start {limit} times in a row. See its log, and launch it again.")

    def check(self, job: Job) -> Job:
        """Find or create the run, and refuse what cannot work. Returns the job with its run's name."""
        execution = job.execution
        if execution.log_model:
            check_can_log(execution)
        name = self._name = execution.run_name or self._tracker.launcher_name() or job.derived_name()
        run = self._run = Run(self._store, name)
        job = self._job = replace(job, execution=replace(execution, run_name=name, store=run.store.uri))
        self._billing = _billing(job, run.store)
        size = checkpoint_bytes(job.plan, job.runtime.table_itemsize)
        self._saving = find_saving(self._billing, execution, size, run.store)
        self._times_saves = execution.save_minutes is None and self._saving.route is not FREE
        if execution.save_minutes is None and not self._times_saves:
            job = self._job = replace(job, execution=replace(job.execution, save_minutes=USUAL_INTERVAL_S / 60))
        before = read_or_restore(run, job)
        if execution.check_fit and not (before and before.finished):
            check_memory(job.experiment, job.plan, job.runtime)
            check_disk(job.experiment, job.plan, job.source, run.store, run.folder, execution.keep_every)
        require_whole_source()
        self._is_new = run.create(**job.record())
        if before:
            refuse_if_alive(run, before)
            recover_journals(run, before)
        self._history = run.history()
        if not execution.mix_code:
            check_same_code(run, self._history)
        job = self._job = job.as_stored(self._history, Cache(run.store))
        # Until its rows are packed nothing has been trained, and the data or the settings may still need mending.
        if not all(source.startswith(UNPACKED) for source in (self._history.record["source"], job.source.identity)):
            check_same_experiment(self._history.record, job.experiment, job.plan, job.source.identity)
        check_saved_work(run, self._history)
        if this_job():
            retry(lambda: forget_starts(run.store), PATIENCE_S)
        if self.has_finished():
            self._terminal.say(f"{name} has already finished. For a new run, give another --run-name.", "bold")
            self._tracker.follow(lambda: self._history, run)
            self._watchdog.finished = True
        elif retry(lambda: asked_to_stop(run, sys.maxsize), PATIENCE_S):  # while this job was between VMs
            raise Stopped(STOP_COMMAND)
        else:
            check_budget(self._budget, self._history)
            budget = replace(self._budget, max_dollars=limit_of_attempt(run, self._billing, execution.max_dollars))
            self._may_hold_money = True
            self._billing = start_billing(self._billing, self._history, self._started)  # once nothing can refuse
            self._budget_watch = BudgetWatch(budget, self._history, self._billing, self._stop)
            self._watchdog.check_budget = self._budget_watch.check
        return job

    def _check_own_time(self, price_per_hour: float | None) -> None:
        """Until the store has said what was spent before."""
        seconds = clock.now() - self._started
        if passed := self._budget.passed(dollars(seconds, price_per_hour), seconds):
            self._stop.request(passed, BudgetReached)

    def has_finished(self) -> bool:
        return self._history.finished

    @contextmanager
    def attempt(self) -> Iterator[Attempt]:
        job, run, tracker = self._job, self._run, self._tracker
        retry(partial(keep_source, run), PATIENCE_S)
        execution = replace(job.execution, save_minutes=job.execution.save_minutes or self._saving.interval_s / 60)
        info = attempt_info(self._started, execution, billing=self._billing, cluster=skypilot_cluster())
        attempt = Attempt(run, self._stop, info)
        self._announce(attempt)
        self._watchdog.watch(attempt)
        watchers = self._budget_watch, self._terminal
        attempt.journal.listeners += [*(watcher.on_event for watcher in watchers), self._go_live_with_the_data]
        attempt.journal.listeners.append(partial(self._notify_at_the_end, attempt))
        if self._history.attempts and not self._history.attempts[-1].last("end"):
            self._notifier.tell(run.name, "was preempted or killed", f"Attempt {attempt.number} now resumes it.")
        tracker.follow(attempt.history, run)
        try:
            with attempt.running(), _warnings_into(attempt.journal), self._terminal.showing_progress():
                attempt.check_progress(job.execution.max_stalled_attempts)
                if job.execution.core_metric_every != NEVER and not job.core_tasks:
                    message = "No CORE in this attempt: its bundle could not be fetched."
                    attempt.journal.append("warning", message=message)
                yield attempt
                if job.execution.dry_run:
                    full_steps = full_plan(job.experiment, job.execution).num_iterations
                    attempt.journal.append("projection", **project_full_run(attempt.history(), full_steps))
        except UserError:
            if self._is_new and not attempt.history().latest("data"):  # free the name for the corrected command
                run.store.delete(run.folder)
                tracker.follow(None)
            raise
        finally:
            if attempt.superseded:
                tracker.follow(None)
        self._history, self._watchdog.finished = attempt.history(), True

    def settle(self, job: Job, attempt: Attempt) -> None:
        """Before the first step. Fine-tuning knows how many there are only once its conversations are packed."""
        record, steps = attempt.history().record, job.plan.num_iterations
        if record["source"].startswith(UNPACKED):
            record.update(cast(RunRecord, job.record()))
            retry(lambda: self._run.restore(record), PATIENCE_S)
        check_same_experiment(record, job.experiment, job.plan, job.source.identity)
        self._job, self._terminal.last_step, self._budget_watch.last_step = job, steps, steps
        if self._times_saves:
            attempt.journal.listeners.append(SaveTimer(self._saving, steps, self._stop).on_event)

    def report(self) -> Summary:
        """The run is finished and safe, so nothing here may fail it."""
        execution, run, terminal = self._job.execution, self._run, self._terminal
        summary = summarize(self._history)
        try:
            print_summary(summary, run.store.uri, terminal)
            if execution.report:
                store_report(run, self._history)
                terminal.say(f"report      {run.store.uri}/{run.folder}/{REPORT}/report.md")
            if execution.dry_run:
                full = replace(self._job.experiment, num_iterations=self._job.first_step + execution.project_steps)
                how = {name: getattr(execution, name) for name in HOW_IT_COMPUTES + WHAT_IT_MEASURES}
                if execution.project_steps == AUTO:  # as in a100_dryrun, whose evaluations are cut short too
                    full = replace(full, num_iterations=AUTO, eval_tokens=Experiment().eval_tokens)
                    how = {name: how[name] for name in HOW_IT_COMPUTES}
                print_estimate(estimate_run(full, Execution(**how), all_summaries(run.store)), terminal)
        except Exception as error:
            log.warning("The run has finished, but its report or estimate was not made: %s", error)
        if execution.upload_checkpoint:
            self._tracker.close()
            self._tracker.upload_checkpoint(run, self._history)
        if execution.log_model:
            self._tracker.close()
            self._log_model()
        return summary

    def _log_model(self) -> None:
        name, store = self._run.name, self._run.store.uri
        try:
            self._terminal.say(f"model       {log_model(name, store, view=self._tracker.view)}")
        except Exception as error:
            again = shlex.join(["nanochat", "export", "--model", name, "--store", store, "--format", "mlflow"])
            log.warning("The run has finished, but its model was not logged: %s `%s` tries again.", error, again)

    def worth_sharing(self, size: float, seconds_to_make: float) -> bool:
        return self._saving.route.worth_sharing(size, seconds_to_make, self._saving.price_per_hour)

    def __enter__(self) -> "Leader":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error and not self._notifier.has_told_the_end:
            self._notifier.tell(self._name, "did not start", str(error) or repr(error))
        relaunches = this_job() and isinstance(error, Interrupted | StoreUnavailable) and not isinstance(error, Stopped)
        if self._may_hold_money and not relaunches:
            with suppress(OSError):  # then the hold runs out
                release(self._store, self._name)
        self._tracker.close()
        self._notifier.close()

    def _notify_at_the_end(self, attempt: Attempt, event: Event) -> None:
        if event["type"] == "end":
            self._notifier.tell_the_end(attempt.history())

    def _announce(self, attempt: Attempt) -> None:
        job, plan, terminal = self._job, self._job.plan, self._terminal
        count = f"{plan.num_iterations:,} " if plan.num_iterations else ""
        terminal.say(f"run        {self._run.name}, attempt {attempt.number}, in {self._run.store.uri}", "bold")
        terminal.say(
            f"model      depth {job.experiment.depth}, {plan.total_params:,} parameters; "
            f"{count}steps of {plan.total_batch_size:,} tokens"
        )
        terminal.say(f"data       {job.source.description}")
        if job.origin:
            where = f"step {job.first_step:,} of the schedule and the rows" if job.first_step else "a new schedule"
            terminal.say(f"from       {job.origin.parent['name']}@{job.origin.parent['step']}, at {where}")
        terminal.say(f"price      {price_text(self._billing)}")
        if self._times_saves:
            terminal.say(f"saves      every {self._saving.interval_s / 60:.3g} minutes ({self._saving.reason()})")

    def _go_live_with_the_data(self, event: Event) -> None:
        """Until then a mistake may still free the run's name, and MLflow should not have heard of it."""
        if event["type"] == "data":
            self._tracker.go_live()


def _billing(job: Job, store: Store) -> Billing:
    size = job.runtime.ranks.size
    nodes = max(size // int(os.environ.get("LOCAL_WORLD_SIZE", size)), 1)
    gpus = torch.cuda.device_count()  # all of the machine's are paid for, used or not
    billing = find_billing(job.execution, job.runtime.describe()["hardware"], gpus, nodes, store)
    if job.execution.max_dollars is not None and billing["price_per_hour"] is None:
        raise UserError(
            "--max-dollars needs a price, and this machine's is unknown. Give --price-per-hour, or use --max-hours."
        )
    return billing


@contextmanager
def _warnings_into(journal: Journal) -> Iterator[None]:
    class Recorder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.getMessage() not in seen:
                seen.add(record.getMessage())
                journal.append("warning", message=record.getMessage())

    recorder, seen = Recorder(logging.WARNING), set[str]()
    logging.getLogger("nanochat").addHandler(recorder)
    try:
        yield
    finally:
        logging.getLogger("nanochat").removeHandler(recorder)
