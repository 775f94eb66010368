"""Settings. Each field is a command-line flag and an MLflow parameter of the same name."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec

from nanochat.errors import UserError
from nanochat.model_settings import ModelSettings, setting

AUTO = -1  # derive the value
NEVER = -1  # for an "every"
MIN_VOCAB_SIZE = 256 + 9  # the bytes and the special tokens
ATTENTION_KERNELS = ("fa3", "flex", "cudnn", "fa2", "torch-flash", "sdpa")  # in order of preference
MEASURES = ("bpb", "core", "sample", "chat")

_LIMITS = {"at_least": "ge", "above": "gt", "at_most": "le"}


def home() -> Path:
    """The folder of caches and of the default store."""
    return user_path(os.environ.get("NANOCHAT_HOME") or "~/.cache/nanochat")


def user_path(text: str) -> Path:
    """MLflow passes `~` on unexpanded."""
    try:
        return Path(text).expanduser().absolute()
    except RuntimeError as error:
        raise UserError(f"{text} starts with the home of an unknown user. Give the full path.") from error


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def flag(name: str) -> str:
    return "--" + name.rstrip("_").replace("_", "-")


def as_flags(settings: dict[str, Any]) -> list[str]:
    return [f"{flag(name)}={'auto' if value is None else value}" for name, value in settings.items()]


def read_fields(settings: Any, values: dict[str, Any]) -> Any:
    return settings(**{spec.name: values[spec.name] for spec in fields(settings) if spec.name in values})


def comma_list(text: str | None) -> list[str]:
    return list(dict.fromkeys(item.strip() for item in (text or "").split(",") if item.strip()))


def derived(help: str, default: Any = AUTO, **rules: Any) -> Any:
    """A setting that also takes `auto`, or -1."""
    return setting(default, help, also=AUTO, takes_auto=True, **rules)


def every(default: int, what: str) -> Any:
    return setting(default, f"steps between {what}, and at the last step; -1 for never", at_least=1, also=NEVER)


def text_encoding() -> Any:
    return setting(None, "of those of your files that are not Unicode, such as cp1252", encoding=True)


def check_rules(settings: Any) -> None:
    for spec in fields(settings):
        value, rules = getattr(settings, spec.name), spec.metadata
        if value is not None and value != rules.get("also") and (wanted := _unmet(value, spec.type, rules)):
            also = f", or {rules['also']}" if "also" in rules else ""
            raise UserError(f"{flag(spec.name)} is {value!r}; it must be {wanted}{also}.")


def _unmet(value: Any, kind: Any, rules: Mapping[str, Any]) -> str | None:
    if isinstance(value, float) and not math.isfinite(value):
        return "a finite number"
    if value not in rules.get("choices", [value]):
        return "one of " + ", ".join(rules["choices"])
    limits, kind = {name: rules[name] for name in _LIMITS if name in rules}, (get_args(kind) or [kind])[0]
    try:
        if limits:
            msgspec.convert(value, Annotated[kind, msgspec.Meta(**{_LIMITS[name]: at for name, at in limits.items()})])
        if value and "encoding" in rules:
            "a".encode(value)
    except msgspec.ValidationError:
        bounds = " and ".join(f"{name.replace('_', ' ')} {at}" for name, at in limits.items())
        return f"{'a whole number, ' * (kind is int and not isinstance(value, int))}{bounds}"
    except (LookupError, ValueError):
        return "an encoding that Python knows, such as utf-8, cp1251 or shift_jis"
    return None


@dataclass(frozen=True)
class Experiment(ModelSettings):
    """What a run computes. Fixed for the life of the run."""

    depth: int = setting(12, "layers; width, batch and horizon follow from it", at_least=1, at_most=256)
    aspect_ratio: int = setting(64, "width per layer", at_least=1, at_most=4096)
    head_dim: int = setting(128, "width of an attention head, a multiple of 8", at_least=8, at_most=256)
    max_seq_len: int = setting(2048, "context in tokens", at_least=2, at_most=2**20)
    window_pattern: str = setting("SSSL", "attention windows, repeated over the layers: S short, L long")
    vocab_size: int = setting(32768, "tokens, special ones included", at_least=MIN_VOCAB_SIZE, at_most=2**20)

    recipe: str = setting(
        "reference", "fast turns on n-gram tables, the key offset and sampled softmax", choices=("reference", "fast")
    )
    ngram_rows: int = derived(
        "rows in each hashed n-gram table; 0 for none; auto follows --recipe", at_least=0, at_most=2**27
    )
    ngram_lr: float = setting(0.5, "rate of the n-gram tables", at_least=0)
    key_offset: bool | None = setting(None, "take half of each key from the token before; auto follows --recipe")
    sampled_softmax: bool | None = setting(None, "train on part of the vocabulary at first; auto follows --recipe")

    data: str = setting(
        "climbmix", "climbmix, fineweb-edu, builtin; or a file, folder, glob, s3://BUCKET/PREFIX or hf:ID[:CONFIG]"
    )
    val_data: str | None = setting(None, "validation text, named like --data; by default a part of that is held out")
    text_column: str | None = setting(None, "the column or key that holds the text; by default `text`, in any case")
    encoding: str | None = text_encoding()
    packing: str = setting(
        "auto", "auto keeps all of your own text, and crops named sets and shards", choices=("auto", "keep", "crop")
    )
    num_data_shards: int = derived(
        "training shards, or 250M characters of other text each; -1 for all files, or what the run needs from the hub",
        at_least=1,
    )
    eval_tokens: int = setting(80 * 2**19, "most validation tokens in the last val_bpb pass", at_least=1)
    seed: int = setting(0, "seed of the initial weights", at_least=0, at_most=2**63 - 1)

    num_iterations: int = derived("steps; -1 to derive them", at_least=1)
    target_flops: float = derived("derive the steps from this many FLOPs; -1 not to", above=0)
    target_param_data_ratio: float = setting(10.5, "tokens per scaling parameter", at_least=0.001, at_most=10**6)
    total_batch_size: int = derived("tokens in a step; -1 to derive them", at_least=1)

    embedding_lr: float = setting(0.3, "AdamW rate of the embedding", at_least=0)
    unembedding_lr: float = setting(0.008, "AdamW rate of the output head", at_least=0)
    matrix_lr: float = setting(0.02, "Muon rate of the matrices in the blocks", at_least=0)
    scalar_lr: float = setting(0.5, "AdamW rate of the per-layer scalars", at_least=0)
    weight_decay: float = setting(0.28, "Muon's decay at depth 12", at_least=0)
    warmup_steps: int = setting(40, "steps over which the rates rise", at_least=0)
    warmdown_ratio: float = setting(0.65, "share of the run over which the rates fall", at_least=0, at_most=1)
    final_lr_frac: float = setting(0.05, "share of the rates left at the end", at_least=0, at_most=1)

    def __post_init__(self) -> None:
        check_rules(self)
        object.__setattr__(self, "window_pattern", self.window_pattern.upper())
        for name in ("val_data", "text_column", "encoding"):
            object.__setattr__(self, name, getattr(self, name) or None)
        if not re.fullmatch("[SL]+", self.window_pattern):
            raise UserError(f"--window-pattern is {self.window_pattern!r}; use the letters S and L, as in SSSL.")
        if self.head_dim % 8:
            raise UserError(f"--head-dim is {self.head_dim}; attention kernels need a multiple of 8, such as 64.")
        if self.eval_tokens < self.max_seq_len:
            raise UserError(f"--eval-tokens is {self.eval_tokens}, less than one row; use at least {self.max_seq_len}.")

    def uses(self, option: bool | None) -> bool:
        return self.recipe == "fast" if option is None else option


@dataclass(frozen=True)
class Branch(Experiment):
    """The experiment of a run that starts from another's checkpoint."""

    base_run: str = ""
    base_id: str = ""
    base_step: int = 0
    base_weights_sha256: str = ""
    first_step: int = 0  # of the schedule and of the rows


def first_step(experiment: Experiment) -> int:
    return experiment.first_step if isinstance(experiment, Branch) else 0


@dataclass(frozen=True)
class Execution:
    """How one attempt at a run executes. Any of it may change on resume."""

    run_name: str | None = setting(None, "the same name resumes; by default it is derived from settings and code")
    from_: str | None = setting(None, "RUN or RUN@STEP: start from its checkpoint, with its settings unless given")
    store: str | None = setting(
        None, "a folder, s3://BUCKET/PREFIX, or s3 for your own bucket; by default NANOCHAT_STORE or NANOCHAT_HOME"
    )
    stored_code: bool = setting(False, "use the code that the named run or model stored, in place of yours")
    mix_code: bool = setting(False, "put weights that other code made through yours, and record that")

    device: str = setting("auto", "auto is CUDA, then MPS, then CPU", choices=("auto", "cuda", "mps", "cpu"))
    dtype: str = setting(
        "auto", "auto is bfloat16 where the hardware has it", choices=("auto", "bfloat16", "float16", "float32")
    )
    compile: bool | None = setting(None, "torch.compile; by default on when the run is long enough to repay it")
    device_batch_size: int = derived("most rows in one pass, or auto; halved if memory runs out", 32, at_least=1)
    attention: str = setting(
        "auto", "auto is the first of these that is right, and faster than sdpa", choices=("auto", *ATTENTION_KERNELS)
    )
    kernels: bool | None = setting(
        None, "fused kernels; auto keeps those that match the model and are faster, and 1 keeps slower ones too"
    )
    fp8: bool | None = setting(False, "FP8 for the MLPs and the head; auto keeps it only if steps measure faster")
    cuda_graphs: bool = setting(False, "replay each pass as a CUDA graph, for runs bound by kernel launches")

    nproc: int = derived("processes on this machine; auto is one for each GPU", at_least=1, at_most=64)
    nnodes: int = setting(1, "machines, each running this same command", at_least=1)
    node_rank: int = setting(0, "which of them this is, from 0", at_least=0)
    master_addr: str | None = setting(None, "HOST or HOST:PORT of the first machine")

    eval_every: int = every(250, "val_bpb passes")
    core_metric_every: int = every(2500, "CORE evaluations")
    core_metric_max_per_task: int = setting(500, "examples per CORE task; -1 for all", at_least=1, also=-1)
    eval_bundle: str | None = setting(None, "CORE's tasks: a folder, zip or URL; by default the public bundle")
    sample_every: int = every(2500, "greedy samples")
    save_every: int = setting(
        NEVER, "steps between checkpoints, besides those by the clock and at the end", at_least=1, also=NEVER
    )
    keep_every: int = setting(NEVER, "steps between checkpoints that are kept, for --from", at_least=1, also=NEVER)
    save_minutes: float | None = setting(
        None, "minutes between checkpoints; -1 for never; auto is 5, or on a cloud the cheapest", above=0, also=NEVER
    )
    preemptions_per_hour: float | None = setting(
        None, "on spot, for quotes and the time between saves; auto is yours so far, or 0.2", at_least=0, at_most=60
    )

    cloud: str = setting(
        "auto", "whose preemption notices to watch; auto asks SkyPilot", choices=("auto", "aws", "gcp", "azure", "none")
    )
    notice_wait_seconds: float = setting(300.0, "how long to wait to be taken after a notice", at_least=0, at_most=3600)
    max_stalled_attempts: int = setting(
        NEVER, "fail for good after this many interruptions in a row without progress; -1 never", at_least=1, also=NEVER
    )

    stall_seconds: float = derived(
        "end the attempt after this long without progress; auto is 300, or 900 at the start; 0 is never", at_least=0
    )
    max_unsaved_minutes: float = derived(
        "stop when saves have failed for this long; auto is three times the time between them", above=0
    )
    check_fit: bool = setting(True, "refuse a run that is estimated not to fit in memory or on the disk")
    tracking: bool = setting(True, "log to MLflow, at MLFLOW_TRACKING_URI or else in ./mlflow.db")
    upload_checkpoint: bool = setting(False, "also log the final checkpoint as an MLflow artifact")
    log_model: bool = setting(False, "also log the final model to MLflow, for `mlflow.pyfunc` and the model registry")
    price_per_hour: float | None = setting(
        None, "dollars an hour for one machine; by default looked up, or unknown", at_least=0
    )
    market: str | None = setting(
        None, "for the price lookup, where the cloud does not say", choices=("spot", "on-demand")
    )
    max_dollars: float | None = setting(None, "save and stop at this cost, over all attempts", above=0)
    max_hours: float | None = setting(None, "save and stop at this wall time, over all attempts", above=0)
    wandb: bool = setting(False, "also log to Weights & Biases")
    report: bool = setting(True, "write report.md when the run finishes")
    dry_run: bool = setting(False, "train for 30 steps, or --num-iterations, and project the full run")
    project_steps: int = derived("steps of that full run; by default those it would have without --dry-run", at_least=1)

    def __post_init__(self) -> None:
        check_rules(self)
        if self.stored_code and self.mix_code:
            raise UserError("--stored-code uses the run's code, and --mix-code uses yours. Give one of them.")
        if self.node_rank >= self.nnodes or (self.nnodes > 1 and not self.master_addr):
            raise UserError("Several machines need --nnodes, a --node-rank below it, and --master-addr.")
        if self.master_addr and not re.fullmatch(r"[\w.-]+(:\d{1,5})?", self.master_addr):
            raise UserError(f"--master-addr is {self.master_addr!r}; it must be HOST or HOST:PORT.")


# What a run's results depend on, besides its experiment. A branch inherits these.
HOW_IT_COMPUTES = ("dtype", "compile", "device_batch_size", "attention", "kernels", "fp8", "cuda_graphs")
WHAT_IT_MEASURES = ("eval_every", "core_metric_every", "core_metric_max_per_task", "eval_bundle", "sample_every")
HORIZON = ("num_iterations", "target_flops", "target_param_data_ratio")


@dataclass(frozen=True)
class Finetuning:
    """What fine-tuning sets. All else comes from the base run."""

    model: str = setting("", "the base: a run's name, an MLflow run id, or a checkpoint's folder or S3 URI")
    data: str = setting(
        "mixture", "a file, folder, glob, s3://BUCKET/PREFIX or hf:ID; or the mixture of SmolTalk, MMLU and GSM8K"
    )
    columns: str | None = setting(
        None, "your own names for the parts of a record, as in prompt=query,context=A+B,ignore=hint"
    )
    skip_bad_rows: bool = setting(False, "list the rows that cannot be used and go on, rather than refuse")
    encoding: str | None = text_encoding()
    chat_sets: str | None = setting(None, "a folder with copies of the public chat sets, in place of the hub")
    epochs: float = setting(1.0, "passes over the conversations", above=0, at_most=1000)
    num_iterations: int = derived("steps, in place of --epochs", at_least=1)
    total_batch_size: int = derived("tokens in a step; -1 for the base run's", at_least=1)
    lr_frac: float = setting(0.8, "share of the base run's rates", at_least=0)
    seed: int = setting(0, "seed of the conversations' order", at_least=0, at_most=2**63 - 1)

    def __post_init__(self) -> None:
        check_rules(self)
        if not self.model:
            raise UserError("Say which model to fine-tune: --model NAME (-P model=NAME to mlflow run).")


@dataclass(frozen=True)
class Scoring:
    """What `eval` measures."""

    model: str | None = setting(None, "a run's name, an MLflow run id, a checkpoint's folder or S3 URI, or hf:ID")
    what: str | None = setting(None, "any of bpb,core,sample,chat; by default those that suit the model and --tasks")
    tasks: str | None = setting(None, "labels of CORE or chat tasks, or .jsonl files of your own; by default all")
    max_per_task: int = setting(-1, "examples per task; -1 for all", at_least=1, also=-1)
    data: str | None = setting(None, "val_bpb on what training would hold out of this; by default the model's own")
    val_data: str | None = setting(None, "val_bpb on all of this text")
    text_column: str | None = setting(None, "the column or key that holds the text; by default `text`, in any case")
    encoding: str | None = text_encoding()
    eval_tokens: int | None = setting(None, "tokens for val_bpb; by default as in training", at_least=1)
    chat_sets: str | None = setting(None, "a folder with copies of the chat tasks, in place of the hub")

    def __post_init__(self) -> None:
        check_rules(self)
        if not self.model:
            raise UserError("Say which model to score: --model NAME (-P model=NAME to mlflow run).")
        if self.data and self.val_data:
            raise UserError("--data and --val-data each name the text for val_bpb. Give one of them.")
        if self.what is not None and (not comma_list(self.what) or set(comma_list(self.what)) - set(MEASURES)):
            raise UserError(f"--what is {self.what!r}; it must be any of {','.join(MEASURES)}.")


@dataclass(frozen=True)
class Sampling:
    temperature: float = setting(0.6, "0 is greedy", at_least=0, at_most=100)
    top_k: int = setting(50, "draw from this many likeliest tokens; 0 for all", at_least=0)
    top_p: float = setting(1.0, "and from the fewest of those that hold this much probability", above=0, at_most=1)
    seed: int | None = setting(None, "the same seed gives the same reply", at_least=0, at_most=2**63 - 1)
    max_tokens: int = setting(512, "of a reply, within the model's context", at_least=1)

    def __post_init__(self) -> None:
        check_rules(self)
