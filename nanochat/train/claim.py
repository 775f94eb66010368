"""An attempt's bookkeeping: claiming the run before the first step, and reporting on it after the last."""

import logging
import shlex
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from nanochat.billing.estimate import estimate_run
from nanochat.billing.spending import release
from nanochat.cloud import skypilot_cluster
from nanochat.config import AUTO, HOW_IT_COMPUTES, NEVER, WHAT_IT_MEASURES, Execution, Experiment
from nanochat.device.context import RankContext
from nanochat.errors import Interrupted, RunFailed, Stopped, StoreUnavailable, UserError
from nanochat.export.formats import log_model
from nanochat.results.index import all_summaries
from nanochat.results.report import REPORT, store_report
from nanochat.results.summary import Summary, project_full_run, summarize
from nanochat.results.tables import price_text
from nanochat.store.attempt import Attempt, attempt_info
from nanochat.store.journal import redact
from nanochat.store.requests import this_job
from nanochat.store.run import PATIENCE_S, Run
from nanochat.store.source import keep_source
from nanochat.store.storage import retry
from nanochat.tracking.printouts import print_estimate, print_summary
from nanochat.tracking.terminal import Terminal
from nanochat.tracking.views import Views
from nanochat.train.command import Command
from nanochat.train.job import Job, full_plan
from nanochat.train.resolve import Terms

log = logging.getLogger(__name__)


@contextmanager
def claim(run: Run, job: Job, terms: Terms, command: Command, views: Views) -> Iterator[RankContext]:
    """The first rank takes the run's next attempt and keeps its journal. The others leave only their tracebacks."""
    ranks = job.runtime.ranks
    if ranks.leader:
        with _holding_money(run, terms), _journalled_attempt(run, job, terms, command, views) as attempt:
            ranks.from_leader(attempt.number)
            yield RankContext(command.stop, run.store, attempt, ranks)
        return
    folder = run.attempt_folder(ranks.from_leader(0))
    try:
        yield RankContext(command.stop, run.store, None, ranks)
    except Exception as error:
        if not isinstance(error, UserError | RunFailed | StoreUnavailable):
            with suppress(OSError):
                run.store.write(f"{folder}/rank{ranks.rank}.txt", redact(traceback.format_exc()).encode())
        raise


@contextmanager
def _journalled_attempt(run: Run, job: Job, terms: Terms, command: Command, views: Views) -> Iterator[Attempt]:
    retry(partial(keep_source, run), PATIENCE_S)
    execution = replace(job.execution, save_minutes=job.execution.save_minutes or terms.saving.interval_s / 60)
    info = attempt_info(command.started, execution, billing=terms.billing, cluster=skypilot_cluster())
    attempt = Attempt(run, command.stop, info)
    _announce(job, terms, attempt.number, command.terminal)
    try:
        with views.following(attempt):
            attempt.check_progress(execution.max_stalled_attempts)
            if execution.core_metric_every != NEVER and not job.core_tasks:
                attempt.journal.append("warning", message="No CORE in this attempt: its bundle could not be fetched.")
            yield attempt
            if execution.dry_run:
                full_steps = full_plan(job.experiment, execution).num_iterations
                attempt.journal.append("projection", **project_full_run(attempt.history(), full_steps))
    except UserError:
        if terms.is_new and not attempt.history().latest("data"):  # free the name for the corrected command
            run.store.delete(run.folder)
            views.forget()
        raise


@contextmanager
def _holding_money(run: Run, terms: Terms) -> Iterator[None]:
    """What the store's budget has set aside for the run is freed, unless a job is going to resume it."""
    resumes = False
    try:
        yield
    except (Interrupted, StoreUnavailable) as error:
        resumes = isinstance(error, StoreUnavailable) or bool(this_job() and not isinstance(error, Stopped))
        raise
    finally:
        with suppress(OSError):  # then the hold runs out
            if not resumes and terms.budget.max_dollars is not None:
                release(run.store, run.name)


def _announce(job: Job, terms: Terms, attempt: int, terminal: Terminal) -> None:
    plan, count = job.plan, f"{job.plan.num_iterations:,} " if job.plan.num_iterations else ""
    terminal.say(f"run        {terms.name}, attempt {attempt}, in {terms.store}", "bold")
    terminal.say(
        f"model      depth {job.experiment.depth}, {plan.total_params:,} parameters; "
        f"{count}steps of {plan.total_batch_size:,} tokens"
    )
    terminal.say(f"data       {job.source.description}")
    if job.origin:
        where = f"step {job.first_step:,} of the schedule and the rows" if job.first_step else "a new schedule"
        terminal.say(f"from       {job.origin.parent['name']}@{job.origin.parent['step']}, at {where}")
    terminal.say(f"price      {price_text(terms.billing)}")
    if terms.saves_by_cost:
        terminal.say(f"saves      every {terms.saving.interval_s / 60:.3g} minutes ({terms.saving.reason()})")


def report(run: Run, job: Job, views: Views) -> Summary:
    """The run is finished and safe, so nothing here may fail it."""
    execution, history, terminal = job.execution, views.history(), views.terminal
    summary = summarize(history)
    try:
        print_summary(summary, run.store.uri, terminal)
        if execution.report:
            store_report(run, history)
            terminal.say(f"report      {run.store.uri}/{run.folder}/{REPORT}/report.md")
        if execution.dry_run:
            print_estimate(estimate_run(*_full_run(job), all_summaries(run.store)), terminal)
    except Exception as error:
        log.warning("The run has finished, but its report or estimate was not made: %s", error)
    views.close_mlflow()
    if execution.upload_checkpoint:
        views.upload_checkpoint(run, history)
    if execution.log_model:
        try:
            terminal.say(f"model       {log_model(run.name, run.store.uri, view=views.mlflow)}")
        except Exception as error:
            again = ["nanochat", "export", "--model", run.name, "--store", run.store.uri, "--format", "mlflow"]
            log.warning(
                "The run has finished, but its model was not logged: %s `%s` tries again.", error, shlex.join(again)
            )
    return summary


def _full_run(job: Job) -> tuple[Experiment, Execution]:
    """That a dry run stands in for."""
    execution, kept = job.execution, [*HOW_IT_COMPUTES, *WHAT_IT_MEASURES]
    if execution.project_steps == AUTO:  # as in a100_dryrun, whose evaluations are cut short too
        full = replace(job.experiment, num_iterations=AUTO, eval_tokens=Experiment().eval_tokens)
        kept = [*HOW_IT_COMPUTES]
    else:
        full = replace(job.experiment, num_iterations=job.first_step + execution.project_steps)
    return full, Execution(**{name: getattr(execution, name) for name in kept})
