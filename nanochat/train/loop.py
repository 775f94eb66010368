"""The training loop, for pretraining and fine-tuning. It reports only by appending to the journal."""

import logging
import time
from contextlib import AbstractContextManager, nullcontext

from nanochat.data.cache import Progress
from nanochat.data.loader import Loader
from nanochat.data.prepare import Data
from nanochat.device.context import RankContext
from nanochat.errors import Diverged, Interrupted, StoreUnavailable
from nanochat.model import diagnostics
from nanochat.store.attempt import Attempt
from nanochat.store.records import Choices
from nanochat.train.checkpointer import Checkpointer
from nanochat.train.evaluations import Evaluation, evaluations_of
from nanochat.train.job import Job
from nanochat.train.meter import Meter, collector_off
from nanochat.train.state import TrainState
from nanochat.train.step import train_step

log = logging.getLogger(__name__)


class Loop:
    def __init__(
        self,
        context: RankContext,
        job: Job,
        data: Data,
        state: TrainState,
        checkpointer: Checkpointer,
        choices: Choices,
        progress: Progress,
    ) -> None:
        self.context, self.job, self.state, self.checkpointer = context, job, state, checkpointer
        self.first_step, self.last_step = state.step, job.plan.num_iterations
        rows_per_step = job.plan.total_batch_size // job.experiment.max_seq_len
        self.loader = Loader(data.train.tokens, rows_per_step, job.runtime.device, context.ranks)
        self.evaluations = evaluations_of(context, job, state, data, progress)
        self.meter = Meter(context, job.plan, job.runtime.device, choices)

    @collector_off()
    def run(self) -> None:
        diagnostics.forget()
        try:
            self.save_if_due()  # a resume may have come from a spare copy, which the store lacks
            self.evaluate(already_done=self.context.ask_leader(self.measured_before_resume))
            while self.state.step < self.last_step:
                self.context.stop_if_asked()
                self.step()
                self.save_if_due()
                self.evaluate()
        except Interrupted:
            if self.state.step > self.first_step:  # then it came between steps, and the state is whole
                self.save_now()
            raise
        finally:
            self.checkpointer.wait()

    def step(self) -> None:
        state = self.state
        self.meter.enter("first step" if state.step == self.first_step else "training")
        rates = self.job.rates_at(state.step)
        with self.abandonable(), diagnostics.collecting() as diagnosed:
            inputs, targets = self.loader.batch(state.step)
            samples = self.loader.samples(state.step, rates.vocab_share, self.job.experiment.vocab_size)
            loss = train_step(state, inputs, targets, rates, samples)
        self.meter.record(state.step, rates, loss, diagnosed)

    def save_if_due(self) -> None:
        if self.state.step == self.last_step:
            self.save_now()  # before the last evaluation, so that even a hard crash there loses nothing
        elif self.checkpointer.due():
            with self.meter.paused("checkpoint"):
                self.checkpointer.start()

    def save_now(self, patience_s: float | None = None) -> None:
        with self.meter.paused("checkpoint"):
            self.checkpointer.save_now(patience_s)

    def evaluate(self, already_done: frozenset[str] = frozenset()) -> None:
        for evaluation in self.evaluations:
            if (
                evaluation.due(self.state.step, self.job.first_step, self.last_step)
                and evaluation.kind not in already_done
            ):
                self.measure(evaluation)

    def measure(self, evaluation: Evaluation) -> None:
        if evaluation.after_save:
            try:
                self.save_now(patience_s=0)
            except StoreUnavailable as error:
                log.warning("Training goes on without %s at this step. %s", evaluation.kind, error)
                return
        with self.meter.paused("evaluation"):
            self.context.stop_if_asked()
            began = time.perf_counter()
            try:
                with self.abandonable():
                    results = evaluation.measure(self.state.step)
            except Exception as error:
                if self.state.ranks.size == 1 and not isinstance(error, Diverged):  # the weights are still good
                    self.save_now()
                raise
            seconds = round(time.perf_counter() - began, 4)
            self.context.record(evaluation.kind, step=self.state.step, seconds=seconds, **results)

    def measured_before_resume(self, attempt: Attempt) -> frozenset[str]:
        history = attempt.history()
        events = (event for evaluation in self.evaluations for event in history.events(evaluation.kind))
        return frozenset(event["type"] for event in events if event["step"] == self.first_step)

    def abandonable(self) -> AbstractContextManager[None]:
        """Compiling can outlast a notice, and until it is done there is nothing new to save."""
        alone = self.state.ranks.size == 1  # several ranks can stop only where they agree to
        compiling = self.state.compiled and self.state.step == self.first_step
        return self.context.stop.interruptible() if alone and compiling else nullcontext()
