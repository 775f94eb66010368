"""Fine-tuning: the same loop as pretraining, from a base model's checkpoint, on conversations."""

import logging
import math
from dataclasses import dataclass, replace
from typing import cast

from nanochat.config import AUTO, NEVER, Execution, Experiment, read_fields
from nanochat.data.cache import Cache, Progress, no_progress
from nanochat.data.chat.rows import ChatData, prepare_chat, rows_identity
from nanochat.data.chat.sources import ChatSource
from nanochat.data.prepare import Data
from nanochat.device.ranks import Ranks
from nanochat.device.runtime import choose_runtime
from nanochat.errors import UserError
from nanochat.plan import Rates, make_plan, model_config
from nanochat.store.history import History
from nanochat.store.records import RunRecord, Settings
from nanochat.store.storage import fingerprint
from nanochat.train.job import UNPACKED, Job, aligned_for_fp8, derived_name
from nanochat.train.origin import Origin

FEW_STEPS = 10

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Finetune(Experiment):
    """The base run's settings, with those that fine-tuning replaces, and these."""

    base_run: str = ""
    base_id: str = ""
    base_weights_sha256: str = ""
    lr_frac: float = 1.0
    columns: str | None = None
    skip_bad_rows: bool = False


@dataclass(frozen=True)
class Description:
    description: str
    identity: str


@dataclass(frozen=True, kw_only=True)
class FinetuneJob(Job):
    """Its number of steps and its source's identity follow from the packed rows, so they are filled in later."""

    chats: ChatSource
    data: ChatData | None = None

    def derived_name(self) -> str:
        return f"sft-{derived_name(self.experiment, fingerprint(self.chats.identity, self.chats.settings.epochs))}"

    def with_data(self, cache: Cache, progress: Progress) -> "FinetuneJob":
        assert self.origin
        context = self.experiment.max_seq_len
        data = prepare_chat(
            self.chats, self.origin.tokenizer, context, cache, progress, self.by_position, self.origin.trained
        )
        scored = data.validation.tokens[: max(self.experiment.eval_tokens // context, 1)]
        job = self._of_rows(len(data.train.tokens), data.train.sha256)
        steps, epochs = job.plan.num_iterations, job.plan.tokens / context / len(data.train.tokens)
        log.info("length     %s steps, which is %.3g epochs", f"{steps:,}", epochs)
        if self.chats.settings.num_iterations == AUTO and steps < FEW_STEPS:
            log.warning("These conversations make only %d step(s). Lower --total-batch-size, or raise --epochs.", steps)
        return replace(job, data=replace(data, validation=replace(data.validation, tokens=scored)))

    def as_stored(self, history: History, cache: Cache) -> "FinetuneJob":
        job = cast(FinetuneJob, super().as_stored(history, cache))
        if history.record.get("source", "").startswith(UNPACKED):
            return self
        if packed := history.latest("data"):
            return job._of_rows(packed["rows"], str(packed.get("rows_sha256")))
        return self.with_data(cache, no_progress)  # it was killed before its journal was stored

    def split_by_position(self) -> "FinetuneJob":
        return replace(self, chats=self.chats.by_position(), by_position=True)

    def _of_rows(self, rows: int, sha256: str) -> "FinetuneJob":
        steps, epochs = self.chats.settings.num_iterations, self.chats.settings.epochs
        if steps == AUTO:
            steps = math.ceil(epochs * rows * self.experiment.max_seq_len / self.plan.total_batch_size)
        plan = replace(self.plan, num_iterations=steps)
        return replace(
            self,
            experiment=replace(self.experiment, num_iterations=steps),
            plan=plan,
            runtime=aligned_for_fp8(choose_runtime(self.execution, plan.flops, self.runtime.ranks), self.experiment),
            source=Description(self.source.description, rows_identity(self.chats, sha256)),
        )

    def load_data(self, cache: Cache, progress: Progress) -> Data:
        assert self.data
        return self.data

    def rates_at(self, step: int) -> Rates:
        left = min(2 * (1 - step / self.plan.num_iterations), 1.0)
        return Rates(self.chats.settings.lr_frac * left, 0.85 + 0.10 * min(step / 300, 1.0), 0.0)


def make_finetune_job(
    chats: ChatSource, execution: Execution, origin: Origin, ranks: Ranks, own: RunRecord | None = None
) -> FinetuneJob:
    """Where the base's checkpoint is gone, the run's `own` record says what it inherited."""
    settings, base, name = chats.settings, origin.checkpoint, origin.parent["name"]
    meta = base.meta() if base else own
    assert meta
    batch = meta["plan"]["total_batch_size"] if settings.total_batch_size == AUTO else settings.total_batch_size
    inherited: Settings = meta["experiment"] | {
        "data": chats.location,
        "val_data": None,
        "text_column": None,
        "encoding": settings.encoding,
        "packing": "auto",
        "seed": settings.seed,
        "total_batch_size": batch,
        "num_iterations": settings.num_iterations,
    }
    if base:
        inherited["sampled_softmax"] = False if meta["plan"].get("sampled_head_flops") else None
        inherited |= {"base_run": name, "base_id": origin.parent["id"], "base_weights_sha256": base.weights_sha256()}
    inherited |= {"lr_frac": settings.lr_frac, "columns": settings.columns, "skip_bad_rows": settings.skip_bad_rows}
    experiment: Finetune = read_fields(Finetune, inherited)
    steps = max(settings.num_iterations, 0)  # 0 while it is not known
    plan = replace(make_plan(replace(experiment, num_iterations=steps or 1)), num_iterations=steps, weight_decay=0.0)
    if base and model_config(experiment) != base.config():
        raise UserError(f"{name} has a shape that the settings cannot express, so it cannot be fine-tuned here.")
    return FinetuneJob(
        experiment,
        replace(execution, core_metric_every=NEVER, sample_every=NEVER),
        plan,
        choose_runtime(execution, plan.flops, ranks),
        Description(f"{chats.location}, from {name}", UNPACKED + chats.identity),
        origin=origin,
        chats=chats,
    )
