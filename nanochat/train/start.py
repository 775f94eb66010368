"""The state that an attempt starts from: the newest checkpoint's, or else the job's own."""

import logging
from dataclasses import asdict
from functools import partial

from nanochat.data.chat.rows import ChatData
from nanochat.data.prepare import Data
from nanochat.device.context import RankContext
from nanochat.errors import UserError, first_line
from nanochat.model.kernels.choice import Kernels
from nanochat.model.probe import Prober, seeded_probe
from nanochat.store.provenance import model_code_sha256
from nanochat.store.records import CheckpointMeta, Choices
from nanochat.text.template_probe import template_probe
from nanochat.train.checkpointer import Checkpointer, CheckpointWriter
from nanochat.train.job import Job
from nanochat.train.setup import new_state, settle_fp8
from nanochat.train.step import TrainState

log = logging.getLogger(__name__)


def starting_state(
    context: RankContext, job: Job, data: Data, kernels: Kernels
) -> tuple[TrainState, Checkpointer, Choices]:
    ranks, stop = context.ranks, context.stop
    if any(other != data.identity() for other in ranks.gather(data.identity())):
        raise UserError("The nodes have different text under --data. Give them all the same files.")
    with ranks.together(), stop.interruptible():
        state, choices = new_state(job.experiment, job.plan, job.runtime, kernels, job.model_seed)
    state.passes.after_compile_error = partial(_go_on_more_simply, state, choices, context)
    settle_fp8(state, choices, job.experiment, job.plan, stop.check)
    context.record("runtime", **choices)

    tensors = state.tensors()
    with ranks.together(), stop.interruptible():
        meta = _checkpoint_meta(job, state, data)
        prober = Prober(state.model, job.model_seed)
        checkpointer = Checkpointer(
            context,
            state,
            lambda attempt: CheckpointWriter(attempt, tensors, data.tokenizer, meta, job.execution, prober),
        )
        start = checkpointer.writer.resume(tensors, job.fill_initial) if ranks.leader else (0, 0)
    step, state.optimizer.earlier_steps = ranks.from_leader(start)
    state.adopt(tensors, step)
    return state, checkpointer, choices


def _go_on_more_simply(state: TrainState, choices: Choices, context: RankContext, error: Exception) -> bool:
    """Each kernel passed its trial alone, but the whole model may still not compile."""
    if not (simpler := state.kernels.simpler()):
        return False
    choices |= simpler.install(state.model)
    message = "The model did not compile with the chosen kernels, and goes on with %s attention and none fused: %s"
    log.warning(message, simpler.attention, first_line(error))
    state.kernels = simpler
    choices["reasons"] |= dict.fromkeys(("attention", "kernels"), "the model did not compile with the first choice")
    context.record("runtime", **choices)
    return True


def _checkpoint_meta(job: Job, state: TrainState, data: Data) -> CheckpointMeta:
    meta: CheckpointMeta = {
        "model": asdict(state.model.config),
        "model_seed": job.model_seed,
        "model_code_sha256": model_code_sha256(),
        "seeded_probe": seeded_probe(state.model.config),
        "experiment": asdict(job.experiment),
        "plan": asdict(job.plan),
        "data": data.identity(),
        "chat": isinstance(data, ChatData),
    }
    if meta["chat"]:
        meta["template_probe"] = template_probe(data.tokenizer)
    return meta
