"""All that is settled before a run starts, and whether it is the same as a stored run's."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Protocol

from nanochat.config import NEVER, Execution, Experiment, first_step
from nanochat.data.cache import Cache, Progress
from nanochat.data.holdout import BY_POSITION, split_rule
from nanochat.data.prepare import Data, prepare
from nanochat.data.sources import Source, find_source
from nanochat.device.ranks import Ranks
from nanochat.device.runtime import Runtime, choose_runtime
from nanochat.errors import UserError
from nanochat.evals.core.bundle import BundleUnavailable, load_tasks
from nanochat.evals.core.tasks import Task
from nanochat.model import fp8
from nanochat.model.kernels import choice
from nanochat.plan import Plan, Rates, make_plan, rates_at
from nanochat.store.history import History
from nanochat.store.locations import bucket_opener
from nanochat.store.provenance import training_sha256
from nanochat.store.records import RunRecord, Settings
from nanochat.store.storage import fingerprint
from nanochat.train.origin import Origin
from nanochat.train.step import Tensors

UNPACKED = "unpacked-"  # starts the `source` of a run whose plan waits for its data

log = logging.getLogger(__name__)


class Described(Protocol):
    @property
    def description(self) -> str: ...

    @property
    def identity(self) -> str: ...


@dataclass(frozen=True)
class Job:
    """Pretraining. Fine-tuning overrides the methods."""

    experiment: Experiment
    execution: Execution
    plan: Plan
    runtime: Runtime
    source: Described
    core_tasks: Sequence[Task] = ()
    origin: Origin | None = None  # where the state does not come from the seed
    by_position: bool = False  # it goes on with rows that were split so

    @property
    def first_step(self) -> int:
        return first_step(self.experiment)

    @property
    def model_seed(self) -> int:
        """The parent's, since the weights were trained with the fixed random parts that it gives."""
        return self.origin.parent.get("model_seed", self.experiment.seed) if self.origin else self.experiment.seed

    def record(self) -> dict[str, Any]:
        record = {"experiment": asdict(self.experiment), "plan": asdict(self.plan), "source": self.source.identity}
        return record | ({"parent": self.origin.parent} if self.origin else {})

    def with_data(self, cache: Cache, progress: Progress) -> "Job":
        """Within the attempt: the job with whatever depends on its data filled in. Pretraining has no such thing."""
        return self

    def as_stored(self, history: History, cache: Cache) -> "Job":
        """The same before the attempt, from what a stored run says of its data, so that the two can be compared."""
        if self.origin and not history.saved():
            self.origin.check_moments(history.record)
        if split_rule(history.record["experiment"], history.latest("data")) == BY_POSITION:
            return self.split_by_position()
        return self

    def split_by_position(self) -> "Job":
        assert isinstance(self.source, Source)
        return replace(self, source=self.source.by_position(), by_position=True)

    def load_data(self, cache: Cache, progress: Progress) -> Data:
        assert isinstance(self.source, Source)
        tokenizer, seen = (self.origin.tokenizer, self.origin.trained) if self.origin else (None, [])
        data = prepare(self.source, self.experiment, self.plan, progress, cache, tokenizer, seen)
        if self.origin and self.runtime.ranks.leader:
            self.origin.warn_of_repeats(data, self.source.identity, self.first_step)
        return data

    def rates_at(self, step: int) -> Rates:
        return rates_at(step, self.experiment, self.plan)

    def fill_initial(self, tensors: Tensors) -> int:
        """The state of the first step. Returns how many steps its moments had taken before step 0."""
        return self.origin.fill(tensors) - self.first_step if self.origin else 0

    def derived_name(self) -> str:
        measured = None
        if self.execution.dry_run:
            measured = {"execution": asdict(self.execution), "hardware": self.runtime.describe()["hardware"]}
        return derived_name(self.experiment, self.source.identity, measured)


def derived_name(experiment: Experiment, source: str, measured: Settings | None = None) -> str:
    """The same settings, text and code give the same name on any machine, so that launching again resumes.

    A dry run's name also depends on what it measures.
    """
    settings = asdict(experiment) | {"data": source, "val_data": None} | (measured or {})
    return f"d{experiment.depth}-{fingerprint(settings, training_sha256())[:8]}"


def check_same_experiment(record: RunRecord, experiment: Experiment, plan: Plan, source: str) -> None:
    given = asdict(experiment)
    stored = asdict(type(experiment)()) | record["experiment"]  # a setting newer than the run had its default
    if record["source"] == source:
        stored |= {key: given[key] for key in ("data", "val_data")}  # the same text, perhaps in another place
    changes = [f"{key} (was {stored[key]}, now {value})" for key, value in given.items() if stored[key] != value]
    if "base_step" in stored and "base_step" not in given:
        changes = [f"--from (was {stored['base_run']}@{stored['base_step']})"]
    if not changes and record["source"] != source:
        changes = ["data (its files have changed)"]
    if not changes:
        sizes = {key: value for key, value in asdict(plan).items() if isinstance(value, int)}
        changes = [f"{key} (the model's code has changed)" for key in sizes if record["plan"].get(key, 0) != sizes[key]]
    if changes:
        raise UserError(
            f"The run {record['name']} exists with different settings: {', '.join(changes)}. "
            "Restore them to resume it, or give another --run-name."
        )


def make_job(experiment: Experiment, execution: Execution, ranks: Ranks, origin: Origin | None = None) -> Job:
    plan = make_plan(experiment)
    runtime = runtime_for(experiment, plan, execution, ranks)
    source = find_source(experiment, plan.tokens, bucket_opener(execution))
    if execution.attention != "auto" and (obstacle := choice.obstacle(execution.attention, runtime)):
        raise UserError(f"--attention {execution.attention} cannot be used: {obstacle}. Use --attention auto.")
    core_tasks = _core_tasks(execution) if ranks.leader else []
    return Job(source.settle(experiment), execution, plan, runtime, source, core_tasks, origin)


def runtime_for(experiment: Experiment, plan: Plan, execution: Execution, ranks: Ranks) -> Runtime:
    check_cuda_graphs(plan, execution)
    runtime = choose_runtime(execution, plan.flops, ranks)
    if execution.dry_run:
        full = full_plan(experiment, execution)
        if runtime.device.type == "cuda":  # measure the path that the full run would take
            runtime = choose_runtime(execution, full.flops, ranks)
    return aligned_for_fp8(runtime, experiment)


def aligned_for_fp8(runtime: Runtime, experiment: Experiment) -> Runtime:
    if runtime.fp8 is not False and experiment.max_seq_len % fp8.ALIGNMENT:
        log.warning("FP8 needs a --max-seq-len that is a multiple of %d, so this run does without it.", fp8.ALIGNMENT)
        return replace(runtime, fp8=False, reasons=runtime.reasons | {"fp8": "the context is not aligned"})
    return runtime


def check_cuda_graphs(plan: Plan, execution: Execution) -> None:
    if execution.cuda_graphs and plan.sampled_head_flops:
        raise UserError(
            "Sampled softmax changes shape, and a CUDA graph cannot. Pass --sampled-softmax 0 or --cuda-graphs 0."
        )


def _core_tasks(execution: Execution) -> list[Task]:
    if execution.core_metric_every == NEVER:
        return []
    try:
        return load_tasks(execution.eval_bundle, [], execution.core_metric_max_per_task)
    except BundleUnavailable as error:
        if execution.eval_bundle:
            raise
        log.warning("%s This attempt trains without CORE; `nanochat eval` can score the run later.", error)
        return []


def full_plan(experiment: Experiment, execution: Execution) -> Plan:
    """The run that a dry run stands in for."""
    return make_plan(replace(experiment, num_iterations=execution.project_steps))
