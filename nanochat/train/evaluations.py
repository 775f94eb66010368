"""What is measured during training, and when."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from nanochat.config import NEVER
from nanochat.data.cache import Progress
from nanochat.data.prepare import Data
from nanochat.device.context import RankContext
from nanochat.errors import Diverged
from nanochat.evals.bpb import bits_per_byte, interim_rows, row_scores
from nanochat.evals.core.evaluate import evaluate_core
from nanochat.evals.samples import sample
from nanochat.store.records import Event
from nanochat.train.job import Job
from nanochat.train.state import TrainState


@dataclass(frozen=True)
class Evaluation:
    kind: str  # the type of its journal event
    every: int
    measure: Callable[[int], Event]  # given the step
    at_start: bool = False
    after_save: bool = False

    def due(self, step: int, first_step: int, last_step: int) -> bool:
        if self.every == NEVER:
            return False
        return self.at_start if step == first_step else step % self.every == 0 or step == last_step


def evaluations_of(
    context: RankContext, job: Job, state: TrainState, data: Data, show_progress: Progress
) -> list[Evaluation]:
    execution, last_step = job.execution, job.plan.num_iterations
    model, ranks = state.model, state.ranks

    def progress(what: str, done: float, total: float) -> None:
        show_progress(what, done, total)
        if done < total:  # an evaluation can be left between its batches
            context.stop.check()

    def validate(step: int) -> Event:
        rows = data.validation.tokens if step == last_step else interim_rows(data.validation.tokens)
        own = rows[ranks.share_of(len(rows))]
        with ranks.together():
            scores = state.passes.fitted(lambda batch: row_scores(model, data.tokenizer, own, batch, progress))
        val_bpb = bits_per_byte([score for each in ranks.gather(scores) for score in each])
        if not math.isfinite(val_bpb):
            raise Diverged.at("val_bpb", step)
        return {"val_bpb": val_bpb, "tokens": rows[:, 1:].size}

    def core(step: int) -> Event:
        weights = context.ask_leader(lambda attempt: attempt.history().saved()["weights_sha256"])
        limit = execution.core_metric_max_per_task
        return evaluate_core(model, data.tokenizer, weights, job.core_tasks, limit, context, progress)

    return [
        Evaluation("eval", execution.eval_every, validate, at_start=True),
        Evaluation("samples", execution.sample_every, lambda step: {"samples": sample(model, data.tokenizer)}),
        Evaluation("core", execution.core_metric_every if job.core_tasks else NEVER, core, after_save=True),
    ]
