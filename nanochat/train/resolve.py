"""What is settled before an attempt begins: the run's name, price and limits. What cannot work is refused."""

import logging
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING, cast

import torch

from costs.budget import Budget
from costs.ledger import dollars, statement
from costs.saving import USUAL_INTERVAL_S, Saving
from costs.transfer import FREE
from nanochat import checkpoint
from nanochat.billing.machine import SINCE_VARIABLE
from nanochat.billing.pricing import find_billing, find_saving, start_billing
from nanochat.billing.spending import limit_of_attempt, require_prices
from nanochat.checkpoint import Checkpoint, Damaged, list_checkpoints
from nanochat.config import Execution
from nanochat.data.cache import Cache
from nanochat.device.ranks import Ranks
from nanochat.errors import BudgetReached, Stopped, UserError
from nanochat.export.formats import check_can_log
from nanochat.footprint import check_disk, check_memory, checkpoint_bytes
from nanochat.plan import idle_settings
from nanochat.results.billing import ledger
from nanochat.stop import clock
from nanochat.store.attempt import Attempt, recover_journals, refuse_if_alive, spare_store
from nanochat.store.history import History
from nanochat.store.locations import writable_store
from nanochat.store.provenance import check_same_code
from nanochat.store.records import Billing, RunRecord
from nanochat.store.requests import STOP_COMMAND, asked_to_stop, count_start, forget_starts, this_job
from nanochat.store.run import PATIENCE_S, Run
from nanochat.store.source import require_whole_source
from nanochat.store.storage import Store, retry
from nanochat.tracking.views import Views
from nanochat.train.job import UNPACKED, Job, check_same_experiment

if TYPE_CHECKING:
    from nanochat.train.command import Command

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Terms:
    """What the store and the price list say of this attempt. The first rank finds them, and tells the others."""

    name: str
    store: str
    is_new: bool
    finished: bool
    by_position: bool  # as in Job
    billing: Billing
    saving: Saving
    saves_by_cost: bool
    budget: Budget
    spent_usd: float | None  # by earlier attempts
    spent_s: float


def resolve(make_job: Callable[[Ranks], Job], command: "Command", ranks: Ranks, views: Views) -> tuple[Job, Terms, Run]:
    store = cache(partial(writable_store, command.execution))  # only when needed, so that a mistake makes no bucket
    with ranks.together(patient=True), command.stop.interruptible():
        if ranks.leader and this_job():
            _check_relaunch(store(), command.execution)
        job, found = make_job(ranks), None
        if ranks.leader:
            name = job.execution.run_name or views.launcher_name() or job.derived_name()
            found = _open_run(job, Run(store(), name), command.started, views)
    terms, core_tasks = cast(Terms, ranks.from_leader(found)), ranks.from_leader(job.core_tasks)

    minutes = job.execution.save_minutes or (None if terms.saves_by_cost else USUAL_INTERVAL_S / 60)
    execution = replace(job.execution, run_name=terms.name, store=terms.store, save_minutes=minutes)
    if terms.by_position and not job.by_position:
        job = job.split_by_position()
    job = replace(job, execution=execution, core_tasks=core_tasks)
    return job, terms, Run(store() if ranks.leader else writable_store(execution), terms.name)


def _check_relaunch(store: Store, execution: Execution) -> None:
    """Finding the data can itself end in a relaunch, before there is an attempt for any limit to count."""
    if execution.run_name:
        _check_not_stopped(Run(store, execution.run_name))
    retry(lambda: count_start(store, execution.run_name, execution.max_stalled_attempts), PATIENCE_S)


def _check_not_stopped(run: Run) -> None:
    if retry(lambda: asked_to_stop(run, sys.maxsize), PATIENCE_S):  # while this job was between VMs
        raise Stopped(STOP_COMMAND)


def _open_run(job: Job, run: Run, started: float, views: Views) -> Terms:
    """Find or create it."""
    execution, billing, before = job.execution, _billing(job, run.store), run.read()
    if not before and (idle := idle_settings(job.experiment, execution.dry_run)):
        raise UserError(" ".join(idle.values()))
    if execution.log_model:
        check_can_log(execution)
    if execution.check_fit and not (before and before.finished):
        check_memory(job.experiment, job.plan, job.runtime)
        check_disk(job.experiment, job.plan, job.source, run.store, run.folder, execution.keep_every)
    require_whole_source()
    is_new = run.create(**job.record())
    if before:
        refuse_if_alive(run, before)
        recover_journals(run, before)

    history = run.history()
    if not execution.mix_code:
        check_same_code(run, history)
    stored = job.as_stored(history, Cache(run.store))
    # Until its rows are packed nothing has been trained, and the data or the settings may still need mending.
    if not all(source.startswith(UNPACKED) for source in (history.record["source"], stored.source.identity)):
        check_same_experiment(history.record, stored.experiment, stored.plan, stored.source.identity)
    check_saved_work(run, history)
    if this_job():
        retry(lambda: forget_starts(run.store, execution.run_name), PATIENCE_S)

    spent, budget = statement(ledger(history, still_running=False)), Budget(execution.max_dollars, execution.max_hours)
    if history.finished:
        views.show_finished(run, history)
    else:
        _check_not_stopped(run)
        if budget.max_dollars is not None:
            require_prices(history)
        waited_s = clock.now() - float(os.environ.get(SINCE_VARIABLE) or clock.now())  # a worker bills it to this run
        waited_usd = dollars(waited_s, billing["price_per_hour"]) or 0
        if passed := budget.passed((spent["cost_usd"] or 0) + waited_usd, spent["wall_s"]):
            raise BudgetReached(passed)
        budget = replace(budget, max_dollars=limit_of_attempt(run, billing, budget.max_dollars))
        billing = start_billing(billing, history, started)  # once nothing can refuse
    saving = find_saving(billing, execution, checkpoint_bytes(job.plan, job.runtime.table_itemsize), run.store)
    return Terms(
        name=run.name,
        store=run.store.uri,
        is_new=is_new,
        finished=history.finished,
        by_position=stored.by_position,
        billing=billing,
        saving=saving,
        saves_by_cost=execution.save_minutes is None and saving.route is not FREE,
        budget=budget,
        spent_usd=spent["cost_usd"] if history.attempts else 0.0,
        spent_s=spent["wall_s"],
    )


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


def settle_record(job: Job, attempt: Attempt) -> None:
    """A fine-tune's record is complete only once its conversations are packed."""
    record = attempt.history().record
    if record["source"].startswith(UNPACKED):
        record.update(cast(RunRecord, job.record()))
        retry(lambda: attempt.run.restore(record), PATIENCE_S)
    check_same_experiment(record, job.experiment, job.plan, job.source.identity)


def check_saved_work(run: Run, history: History) -> None:
    """Refuse to start again from step 0 when the journal says that there was more."""
    if not (saved := history.latest("checkpoint")):
        return
    if history.removed and not history.finished:
        raise UserError(f"`nanochat rm` took the {history.removed} files of {run.name}. Give another --run-name.")
    if history.removed == "checkpoints":
        return
    if history.finished:
        final = Checkpoint(run.store, saved["folder"])
        try:
            final.check(thoroughly=not run.store.remote)  # a download would be billed
        except (Damaged, OSError) as error:
            log.warning("The final checkpoint, %s, is damaged or gone: %s.", final.uri, error)
        return
    stores = run.store, spare_store(history.record["id"])
    if not retry(lambda: any(any(list_checkpoints(each, run.folder).values()) for each in stores), PATIENCE_S):
        raise UserError(
            f"The journal of {run.name} says that step {saved['step']} was saved, but {run.store.uri}/{saved['folder']}"
            f"/{checkpoint.MANIFEST} is missing, and no other checkpoint has one. Nothing was deleted. Restore it, or "
            "give another --run-name to train from step 0."
        )
