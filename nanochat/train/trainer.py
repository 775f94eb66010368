"""A run from its settings to its last step, for pretraining and fine-tuning alike. Every rank runs all of this."""

import gc
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

from nanochat.data.cache import Cache, recorded_data
from nanochat.data.loader import Loader
from nanochat.data.prepare import Data
from nanochat.device.context import RankContext
from nanochat.device.ranks import Ranks, joined
from nanochat.errors import Interrupted, RunFailed, is_out_of_memory
from nanochat.model import diagnostics
from nanochat.model.kernels.choice import Kernels
from nanochat.results.summary import Summary
from nanochat.tracking.terminal import Terminal
from nanochat.tracking.views import Views
from nanochat.train.callbacks import Callback
from nanochat.train.callbacks.budget import BudgetLimit
from nanochat.train.callbacks.checkpoints import Checkpoints
from nanochat.train.callbacks.evaluations import Evaluations
from nanochat.train.callbacks.loss_watch import LossWatch
from nanochat.train.callbacks.uploads import Uploads
from nanochat.train.claim import claim, report
from nanochat.train.command import Command
from nanochat.train.job import Job
from nanochat.train.meter import Meter
from nanochat.train.resolve import Terms, resolve, settle_record
from nanochat.train.start import starting_state
from nanochat.train.step import train_step
from nanochat.train.warmup import Warmup

STEPS_BETWEEN_COLLECTIONS = 500


def train(make_job: Callable[[Ranks], Job], command: Command) -> Summary | None:
    """Start the run, or resume it, or find that it has finished. The first rank returns its summary."""
    execution = command.execution
    with joined(execution.device) as ranks, Views(execution, command.terminal, enabled=ranks.leader) as views:
        job, terms, run = resolve(make_job, command, ranks, views)  # refuses what cannot work, before it costs anything
        if not terms.finished:
            with claim(run, job, terms, command, views) as context:
                run_attempt(job, terms, context, command)
        command.watchdog.finished = True
        return report(run, job, views) if ranks.leader else None


def run_attempt(job: Job, terms: Terms, context: RankContext, command: Command) -> None:
    budget, uploads = BudgetLimit(terms, context), Uploads(terms, context)
    command.watchdog.watch(context, budget.check)  # so that both hold while the data is prepared, too
    prepared = prepare_attempt(job, context, uploads, command.terminal)

    # What steers the run, in the order of their calls. `nanochat stop` arrives with the attempt's heartbeat instead.
    callbacks = [
        command.watchdog,
        command.notices,
        LossWatch(job.experiment.vocab_size),
        budget,
        Checkpoints(terms),
        Evaluations(prepared.data, command.terminal.progress),
        uploads,
    ]
    try:
        Trainer(prepared, context, callbacks).fit()
    except Exception as error:
        if is_out_of_memory(error):
            raise RunFailed(
                "The model and its optimizer do not fit in memory. Use larger or more GPUs, or lower --depth."
            ) from error
        raise


@dataclass(frozen=True)
class Prepared:
    """What the trainer starts from."""

    job: Job
    data: Data
    kernels: Kernels


def prepare_attempt(job: Job, context: RankContext, uploads: Uploads, terminal: Terminal) -> Prepared:
    """The tokenizer and the packed rows. Meanwhile another process tries the kernels and compiles the model."""
    ranks, stop = context.ranks, context.stop
    context.record("phase", name="data")
    recorded = context.ask_leader(lambda attempt: recorded_data(attempt.history()))
    cache = Cache(context.store, ranks.from_leader(uuid.uuid4().hex), recorded)
    with ranks.together(patient=True), stop.interruptible():
        job = job.with_data(cache, terminal.progress)  # fine-tuning knows its steps only once it has packed
        context.on_leader(partial(settle_record, job))
    terminal.last_step = job.plan.num_iterations

    with closing(Warmup(job, cache.shared)) as warmup:
        with ranks.together(patient=True), stop.interruptible():
            data = job.load_data(cache, terminal.progress)
        uploads.start("packed data", cache.share)
        uploads.after_first_step("compile cache", warmup.cache.share)
        context.record("data", **data.describe())
        context.record("phase", name="setup")
        return Prepared(job, data, warmup.kernels(stop))


class Trainer:
    """Takes the steps. A callback may call `save`, `save_soon` or `stop`."""

    def __init__(self, prepared: Prepared, context: RankContext, callbacks: list[Callback]) -> None:
        job = prepared.job
        self.job, self.context, self.callbacks = job, context, callbacks
        # The newest checkpoint's state; or else the parent's, or the seed's.
        self.state, self.checkpointer, self.choices = starting_state(context, job, prepared.data, prepared.kernels)
        self.first_step, self.last_step = self.state.step, job.plan.num_iterations
        rows_per_step = job.plan.total_batch_size // job.experiment.max_seq_len
        self.loader = Loader(prepared.data.train.tokens, rows_per_step, job.runtime.device, context.ranks)
        self.meter = Meter(context, job.plan, job.runtime.device, self.choices, self._on_loss)

    def fit(self) -> None:
        diagnostics.forget()
        try:
            with collector_off():
                self._loop()
        except Interrupted:  # a signal, a preemption notice, the budget or `nanochat stop`
            if self.state.step > self.first_step:  # then it came between steps, and the state is whole
                self.save()
            raise
        finally:
            self.checkpointer.wait()
        if self.state.passes.rows != self.choices["micro_batch_rows"]:
            self.context.record("device_batch", rows=self.state.passes.rows)
        for callback in self.callbacks:
            callback.on_end(self)

    def _loop(self) -> None:
        for callback in self.callbacks:
            callback.on_start(self)
        while self.state.step < self.last_step:
            self.context.stop_if_asked()  # raises Interrupted, on which `fit` saves
            self.step()
            for callback in self.callbacks:
                callback.after_step(self)

    def step(self) -> None:
        """The step's number alone chooses its rows and its rates, so a resume needs nothing else."""
        state = self.state
        self.meter.enter("first step" if state.step == self.first_step else "training")
        rates = self.job.rates_at(state.step)
        with self.abandonable(), diagnostics.collecting() as diagnosed:
            inputs, targets = self.loader.batch(state.step)
            samples = self.loader.samples(state.step, rates.vocab_share, self.job.experiment.vocab_size)
            loss = train_step(state, inputs, targets, rates, samples)
        self.meter.record(state.step, rates, loss, diagnosed)
        if state.step % STEPS_BETWEEN_COLLECTIONS == 0:
            gc.collect(0)  # with the collector off, all that the other threads have left is in the youngest generation

    def save(self, wait: bool = True, patience_s: float | None = None) -> None:
        """All ranks call this together. Without `wait`, it copies the state and writes it behind the training."""
        with self.meter.paused("checkpoint"):
            if wait:
                self.checkpointer.save_now(patience_s)
            else:
                self.checkpointer.start()

    def save_soon(self) -> None:
        """After this step, or once the save that is under way has ended."""
        self.checkpointer.want()

    def stop(self, reason: str, kind: type[Interrupted] = Interrupted) -> None:
        """Before the next step, all ranks save and raise `kind`, which decides the exit code."""
        self.context.stop.request(reason, kind)

    def abandonable(self) -> AbstractContextManager[None]:
        """Compiling can outlast a notice, and until it is done there is nothing new to save."""
        alone = self.state.ranks.size == 1  # several ranks can stop only where they agree to
        compiling = self.state.compiled and self.state.step == self.first_step
        return self.context.stop.interruptible() if alone and compiling else nullcontext()

    def _on_loss(self, step: int, loss: float, seconds: float) -> None:
        for callback in self.callbacks:
            callback.on_loss(self, step, loss, seconds)


@contextmanager
def collector_off() -> Iterator[None]:
    """A full collection walks all that torch has imported, and stalls every rank for the slowest."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
