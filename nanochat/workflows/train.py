"""A run from top to bottom: check, claim, data, state, loop, report. Every rank runs this; `leader.py` has the rest."""

import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial

from nanochat.config import Execution
from nanochat.data.cache import Cache, recorded_data
from nanochat.device.context import RankContext
from nanochat.device.ranks import Ranks, joined
from nanochat.errors import Interrupted, RunFailed, StoreUnavailable, UserError, is_out_of_memory
from nanochat.results.summary import Summary
from nanochat.store.redaction import redact
from nanochat.store.storage import Store
from nanochat.tracking.system import sampling
from nanochat.tracking.terminal import Terminal
from nanochat.train.job import Job
from nanochat.train.loop import Loop
from nanochat.train.resume import resumed_state
from nanochat.train.warmup import Warmup
from nanochat.workflows.leader import Leader
from nanochat.workflows.sharing import Sharing
from nanochat.workflows.stores import writable_store
from nanochat.workflows.watchdog import Watchdog


def train(
    make_job: Callable[[Ranks], Job], execution: Execution, watchdog: Watchdog, terminal: Terminal, started: float
) -> Summary | None:
    """The run's summary, on the leader."""
    stop = watchdog.stop
    with joined(execution.device) as ranks, ExitStack() as at_exit:
        # Check all that can be checked for free.
        with ranks.together(patient=True), stop.interruptible():
            leader = at_exit.enter_context(Leader(execution, watchdog, terminal, started)) if ranks.leader else None
            if leader:
                leader.check_relaunch()
            job = make_job(ranks)
            if leader:
                job = leader.check(job)

        # Claim the run and make one attempt at it, unless it has finished.
        if not ranks.from_leader(leader and leader.has_finished()):
            with leader.attempt() if leader else nullcontext() as attempt, sampling(attempt):
                context = RankContext(stop, attempt, ranks)
                with _store_of(context, execution) as store:
                    _work(job, context, store, leader, terminal)

        return leader.report() if leader else None


def _work(job: Job, context: RankContext, store: Store, leader: Leader | None, terminal: Terminal) -> None:
    ranks, stop = context.ranks, context.stop
    sharing = Sharing(context, leader.worth_sharing if leader else None)
    job = replace(job, core_tasks=ranks.from_leader(job.core_tasks))
    if ranks.from_leader(job.by_position) and not job.by_position:  # only the leader has read the journal
        job = job.split_by_position()

    # The data, with the kernel trials and compilation going on meanwhile.
    context.record("phase", name="data")
    recorded = context.ask_leader(lambda attempt: recorded_data(attempt.history()))
    cache = Cache(store, ranks.from_leader(uuid.uuid4().hex), recorded)
    with ranks.together(patient=True), stop.interruptible():
        job = job.with_data(cache, terminal.progress)
        if leader:
            context.on_leader(partial(leader.settle, job))
    with closing(Warmup(job, cache.shared)) as warmup:
        with ranks.together(patient=True), stop.interruptible():
            data = job.load_data(cache, terminal.progress)
        sharing.start("packed data", cache.share)
        context.record("data", **data.describe())
        context.record("phase", name="setup")
        kernels = warmup.kernels(stop)
    sharing.start_once_training("compile cache", warmup.cache.share)

    # The state, from the newest checkpoint or the seed, and then the loop.
    try:
        state, checkpointer, choices = resumed_state(context, job, data, kernels)
        Loop(context, job, data, state, checkpointer, choices, terminal.progress).run()
    except Exception as error:
        if is_out_of_memory(error):
            raise RunFailed(
                "The model and its optimizer do not fit in memory. Use larger or more GPUs, or lower --depth."
            ) from error
        raise
    if state.passes.rows != choices["micro_batch_rows"]:
        context.record("device_batch", rows=state.passes.rows)
    with suppress(Interrupted), stop.interruptible():  # the run is done, whatever becomes of these uploads
        sharing.wait()


@contextmanager
def _store_of(context: RankContext, execution: Execution) -> Iterator[Store]:
    """The leader's own, which counts the attempt's bytes. Another rank opens it, and leaves its traceback there."""
    location, folder = context.ask_leader(lambda each: (each.run.store.uri, each.run.attempt_folder(each.number)))
    store = context.on_leader(lambda attempt: attempt.run.store) or writable_store(replace(execution, store=location))
    try:
        yield store
    except Exception as error:
        if not (context.ranks.leader or isinstance(error, UserError | RunFailed | StoreUnavailable)):
            with suppress(OSError):
                store.write(f"{folder}/rank{context.ranks.rank}.txt", redact(traceback.format_exc()).encode())
        raise
