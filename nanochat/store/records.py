"""The shapes of what a store holds as JSON. docs/architecture.md lists the files.

Keys that a record does not list are kept, and a key is required only if every released version has written it.
"""

import json
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NotRequired, TypedDict, TypeVar

import msgspec

T = TypeVar("T")
Settings = dict[str, Any]  # the fields of one of config.py's dataclasses, which users add to


class Parent(TypedDict):
    """The checkpoint that a run started from."""

    name: str
    id: str  # empty for a checkpoint outside any store
    step: int
    checkpoint: str  # its URI
    recipe: str  # a fingerprint of how it was made, all but the seed
    texts: list[str]  # the `source` of it and of each ancestor
    trained: NotRequired[list[str]]  # where the store has the keys of the text that it and its ancestors trained on
    model_seed: NotRequired[int]
    fresh_moments: NotRequired[bool]  # it had no optimizer's state to hand on
    cost_usd: float | None  # up to that step, with its ancestors
    wall_s: float | None
    other_code: NotRequired[bool]  # --mix-code put its weights through other mathematics than made them


class RunRecord(TypedDict):
    """run.json"""

    format: int
    name: str
    id: str
    created: float
    experiment: Settings
    plan: Settings
    source: NotRequired[str]  # a fingerprint of the text; a model that was not trained here has none
    val_rows_sha256: NotRequired[str]
    parent: NotRequired[Parent]


class Price(TypedDict):
    price_per_hour: float | None  # None is unknown, never free
    price_source: str | None


class Billing(Price):
    cloud: str | None
    instance_type: str | None
    zone: str | None
    market: str | None
    nodes: int
    on_demand_per_hour: float | None
    price_per_gb: float | None  # sent to the store; in the first release, fetched too
    price_per_gb_fetched: NotRequired[float | None]
    transfer_source: NotRequired[str]
    since: float  # when the bill began
    disk_per_hour: NotRequired[float]
    controller_per_hour: NotRequired[float]
    controller_alone_s: NotRequired[float]  # its wait for this attempt's machine, and its idle time after the job


class Repricing(TypedDict):
    """prices/NNNN.json"""

    format: int
    attempts: dict[str, Price]


class CodeVersion(TypedDict):
    version: str
    sha256: str
    training_sha256: NotRequired[str]  # of the code that can change the weights
    git_commit: NotRequired[str]
    git_dirty: NotRequired[bool]


class Process(TypedDict):
    host: str
    pid: int
    pid_space: str | None


class AttemptInfo(TypedDict):
    """attempt.json"""

    started: float
    execution: Settings
    code: CodeVersion
    process: Process
    billing: NotRequired[Billing]  # an evaluation has none
    job: NotRequired[str | None]
    cluster: NotRequired[dict[str, Any]]
    request: NotRequired[Settings]


class Trial(TypedDict, total=False):
    """One candidate kernel's result: a `problem`, or its figures."""

    kernel: str
    layers: str
    problem: str
    ms: float
    plain_ms: float
    error: float
    rows: int
    chosen: bool
    cached: bool


class Choices(TypedDict, total=False):
    """How an attempt computes, and why."""

    device: str
    hardware: str
    processes: int
    threads: int
    torch: str
    peak_flops: float | None
    dtype: str
    compile: bool
    cuda_graphs: bool
    fp8: bool | None  # None until it has been measured
    attention: str
    attention_trials: list[Trial]
    kernels: str
    kernel_trials: list[Trial]
    micro_batch_rows: int
    accumulation: int
    reasons: dict[str, str]


class TaskScore(TypedDict):
    accuracy: float
    baseline: float
    examples: int
    centered: NotRequired[float]
    stderr: NotRequired[float]


class Sample(TypedDict):
    prompt: str
    text: str


class DataFigures(TypedDict, total=False):
    """What was packed: the keys of `prepare --json` that the views read."""

    tokens: int
    packed_tokens: int
    dropped_tokens: int
    rows: int
    epochs: float
    bytes_per_token: float
    corpus_documents: int
    train_bytes: int
    held_out_bytes: int
    conversations: int
    padding: float
    rows_sha256: str
    val_rows_sha256: str


class Projection(TypedDict, total=False):
    """What a dry run says of the full run."""

    device_batch_size: int
    batch_fits: bool
    step_s: float | None
    mfu: float | None
    peak_memory_gb: float | None
    full_steps: int
    projected_minutes: float
    projected_cost_usd: float | None


class Event(Choices, DataFigures, Projection, total=False):
    """A line of a journal. A field means the same in every type of event, and EVENT_FIELDS says which each has."""

    type: str
    time: float
    n: int  # the line's number, only as it is stored
    step: int
    seconds: float
    name: str
    loss: float
    lr_multiplier: float
    diagnostics: dict[str, float | None]
    system: dict[str, float | None]
    tok_per_sec: float
    val_bpb: float | None
    key: str
    label: str
    accuracy: float
    core: float
    core_stderr: float
    max_per_task: int
    tasks: dict[str, TaskScore]
    chat_tasks: dict[str, TaskScore]
    samples: list[Sample]
    folder: str
    weights_sha256: str
    bytes: int
    fetched: int
    message: str
    status: str
    reason: str | None
    traceback: str
    stalled: bool


PHASES = ("training", "evaluation", "checkpoint", "first step", "setup", "data")
STATUSES = ("finished", "interrupted", "stopped", "failed")
EVENT_FIELDS = {
    "phase": ("name",),
    "data": ("rows", "val_rows_sha256"),
    "runtime": ("device", "hardware", "processes", "dtype", "compile", "cuda_graphs", "fp8", "micro_batch_rows"),
    "device_batch": ("rows",),
    "step": ("step", "loss", "seconds", "tok_per_sec", "mfu", "peak_memory_gb"),
    "eval": ("step", "val_bpb", "tokens"),
    "core_task": ("key", "accuracy"),
    "core": ("step", "key", "core", "core_stderr", "max_per_task", "tasks"),
    "chat_task": ("key", "accuracy"),
    "chat": ("step", "chat_tasks"),
    "samples": ("step", "samples"),
    "checkpoint": ("step", "folder", "weights_sha256"),
    "resume": ("step", "folder", "weights_sha256"),
    "projection": ("device_batch_size", "batch_fits", "step_s", "full_steps", "projected_minutes"),
    "transfer": ("bytes",),
    "warning": ("message",),
    "end": ("status",),
}


class CheckpointMeta(TypedDict, total=False):
    """meta.json"""

    format: int
    run: str
    record: RunRecord  # a copy of run.json
    step: int
    model: Settings
    model_seed: int  # that it is built from, for any fixed random parts which are not among the weights
    model_code_sha256: str
    probe: list[float]  # what the model gives on a fixed input
    seeded_probe: list[float]  # and what a small one of its kind gives, with fixed weights
    experiment: Settings
    plan: Settings
    data: dict[str, str]  # hashes of the tokenizer and the rows
    chat: bool
    template_probe: str  # a fixed conversation, as a chat model was trained to read it
    earlier_steps: int  # that the optimizer's moments had taken before step 0


META_FIELDS = ("run", "step", "model", "experiment", "plan", "data")


def checked(value: Any, record: type[T], required: Iterable[str] = ()) -> T:
    """The value itself, with any keys that a later version has added; or a ValueError that says what is wrong."""
    msgspec.convert(value, record)
    if missing := [key for key in required if key not in value]:
        raise ValueError(f"it has no {missing[0]}")
    return value


def sealed(record: Mapping[str, object]) -> dict[str, object]:
    """With a checksum, which `unsealed` verifies."""
    plain = json.loads(json.dumps(record))  # as it will be read
    return {**plain, "crc": _crc(plain)}


def unsealed(value: Any) -> Any:
    """Without its checksum. The first release wrote none, so none is needed."""
    if isinstance(value, dict) and "crc" in value and value.pop("crc") != _crc(value):
        raise ValueError("its checksum is wrong")
    return value


def _crc(record: object) -> str:
    return f"{zlib.crc32(json.dumps(record, sort_keys=True).encode()):08x}"
