"""What is measured during training, and when."""

import logging
import math
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from nanochat.config import NEVER
from nanochat.data.cache import Progress
from nanochat.data.prepare import Data
from nanochat.errors import Diverged, StoreUnavailable
from nanochat.evals.bpb import bits_per_byte, interim_rows, row_scores
from nanochat.evals.core.evaluate import evaluate_core
from nanochat.evals.samples import sample
from nanochat.store.attempt import Attempt
from nanochat.store.records import Event
from nanochat.train.callbacks import Callback

if TYPE_CHECKING:
    from nanochat.train.trainer import Trainer

log = logging.getLogger(__name__)


class Evaluations(Callback):
    def __init__(self, data: Data, progress: Progress) -> None:
        self._data, self._show_progress = data, progress

    def on_start(self, trainer: "Trainer") -> None:
        """What was due at the step of a resume, and was cut short, is made up for."""

        def measured(attempt: Attempt) -> list[str]:
            history, kinds = attempt.history(), self._schedule(trainer)
            return [kind for kind in kinds if any(each["step"] == trainer.first_step for each in history.events(kind))]

        self._measure_what_is_due(trainer, trainer.context.ask_leader(measured))

    def after_step(self, trainer: "Trainer") -> None:
        self._measure_what_is_due(trainer, [])

    def _schedule(self, trainer: "Trainer") -> dict[str, tuple[int, Callable[["Trainer"], Event]]]:
        """By the type of its event in the journal: the steps between two of them, and how it is made."""
        execution = trainer.job.execution
        return {
            "eval": (execution.eval_every, self._val_bpb),
            "samples": (execution.sample_every, self._samples),
            "core": (execution.core_metric_every if trainer.job.core_tasks else NEVER, self._core),
        }

    def _measure_what_is_due(self, trainer: "Trainer", done: list[str]) -> None:
        step = trainer.state.step
        for kind, (every, measure) in self._schedule(trainer).items():
            is_due = (
                kind == "eval" if step == trainer.job.first_step else step % every == 0 or step == trainer.last_step
            )
            if every != NEVER and is_due and kind not in done:
                self._measure(trainer, kind, measure)

    def _measure(self, trainer: "Trainer", kind: str, measure: Callable[["Trainer"], Event]) -> None:
        try:
            if kind == "core":  # its tasks resume one by one, which needs the weights that they scored
                trainer.save(patience_s=0)
        except StoreUnavailable as error:
            log.warning("Training goes on without %s at this step. %s", kind, error)
            return
        with trainer.meter.paused("evaluation"):
            trainer.context.stop_if_asked()
            began = time.perf_counter()
            try:
                with trainer.abandonable():
                    results = measure(trainer)
            except Exception as error:
                if trainer.state.ranks.size == 1 and not isinstance(error, Diverged):  # the weights are still good
                    trainer.save()
                raise
            seconds = round(time.perf_counter() - began, 4)
            trainer.context.record(kind, step=trainer.state.step, seconds=seconds, **results)

    def _val_bpb(self, trainer: "Trainer") -> Event:
        state, ranks, rows = trainer.state, trainer.state.ranks, self._data.validation.tokens
        rows = rows if state.step == trainer.last_step else interim_rows(rows)
        own, progress = rows[ranks.share_of(len(rows))], partial(self._progress, trainer)
        with ranks.together():
            scores = state.passes.fitted(lambda n: row_scores(state.model, self._data.tokenizer, own, n, progress))
        val_bpb = bits_per_byte([score for each in ranks.gather(scores) for score in each])
        if not math.isfinite(val_bpb):
            raise Diverged.at("val_bpb is not finite", state.step)
        return {"val_bpb": val_bpb, "tokens": rows[:, 1:].size}

    def _samples(self, trainer: "Trainer") -> Event:
        return {"samples": sample(trainer.state.model, self._data.tokenizer)}

    def _core(self, trainer: "Trainer") -> Event:
        job, context, progress = trainer.job, trainer.context, partial(self._progress, trainer)
        weights = context.ask_leader(lambda attempt: attempt.history().saved()["weights_sha256"])
        limit = job.execution.core_metric_max_per_task
        return evaluate_core(
            trainer.state.model, self._data.tokenizer, weights, job.core_tasks, limit, context, progress
        )

    def _progress(self, trainer: "Trainer", what: str, done: float, total: float) -> None:
        self._show_progress(what, done, total)
        if done < total:  # an evaluation can be left between its batches
            trainer.context.stop.check()
