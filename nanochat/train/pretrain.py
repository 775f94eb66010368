"""Pretraining: the loop, given packed rows and the recipe's schedule."""

from dataclasses import asdict
from functools import partial

from torch import Tensor

from nanochat.attempt import Attempt
from nanochat.data.loader import Loader
from nanochat.data.prepare import Data
from nanochat.errors import RunFailed
from nanochat.plan import Rates, rates_at
from nanochat.progress import Progress, no_progress
from nanochat.runtime import is_out_of_memory
from nanochat.train.evaluations import pretraining_evaluations
from nanochat.train.job import Job
from nanochat.train.loop import train
from nanochat.train.meter import Meter
from nanochat.train.saver import Saver
from nanochat.train.state import new_state
from nanochat.train.step import micro_batch_rows, train_step


def pretrain(attempt: Attempt, job: Job, data: Data, progress: Progress = no_progress) -> None:
    try:
        _pretrain(attempt, job, data, progress)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        rows = min(job.execution.device_batch_size, job.plan.total_batch_size // job.experiment.max_seq_len)
        remedy = (
            f"Run the same command with --device-batch-size {rows // 2}: the run resumes, and computes the same steps."
        )
        raise RunFailed(
            f"A device batch of {rows} does not fit. {remedy if rows > 1 else 'Use a larger GPU.'}"
        ) from error


def _pretrain(attempt: Attempt, job: Job, data: Data, progress: Progress) -> None:
    experiment, execution, plan, runtime = job.experiment, job.execution, job.plan, job.runtime
    rows_per_step = plan.total_batch_size // experiment.max_seq_len
    micro_rows = micro_batch_rows(rows_per_step, execution.device_batch_size)
    choices = runtime.describe() | {"micro_batch_rows": micro_rows, "accumulation": -(-rows_per_step // micro_rows)}
    attempt.journal.append("runtime", **choices)

    with attempt.stop.at_once():
        state = new_state(experiment, plan, runtime)
        meta = {
            "run": attempt.run.name,
            "experiment": asdict(experiment),
            "plan": asdict(plan),
            "data": data.identity(),
        }
        saver = Saver(attempt, state, data.tokenizer, meta, execution)
        saver.resume()
    loader = Loader(data.train.tokens, rows_per_step, runtime.device)

    def take_step(rates: Rates) -> Tensor:
        return train_step(state, *loader.batch(state.step), rates, micro_rows)

    def progress_or_stop(what: str, done: float, total: float) -> None:
        progress(what, done, total)
        if done < total:
            attempt.stop.check()

    steps = plan.num_iterations
    evaluations = pretraining_evaluations(attempt, job, state.model, data, micro_rows, progress_or_stop)
    meter = Meter(attempt.journal, plan, runtime.device, choices["peak_flops"])
    schedule = partial(rates_at, experiment=experiment, plan=plan)
    train(attempt, state, steps, schedule, take_step, evaluations, saver, meter)
