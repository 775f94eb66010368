"""A run's journal as the text that MLflow shows."""

import json
import re
import shlex
import textwrap
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from nanochat.config import AUTO, HOW_IT_COMPUTES, WHAT_IT_MEASURES, Execution, Experiment, as_flags
from nanochat.results.billing import billing_of
from nanochat.results.summary import run_status
from nanochat.store.history import History
from nanochat.store.journal import redact_value
from nanochat.store.storage import fingerprint

if TYPE_CHECKING:
    from mlflow.entities import DatasetInput

PRICE_TAGS = ("nanochat.repriced", "parent.cost_usd")  # what the costs that were logged rest on
PATH_SETTINGS = ("data", "val_data")  # each also has a tag, since a table cell shows only the start of a path
LINE_CHARS = 76  # of a command; a longer line widens the page that shows it
_FINETUNING = ("data", "encoding", "columns", "skip_bad_rows", "num_iterations", "total_batch_size", "lr_frac", "seed")
_UNTAGGED = ("type", "time", "reasons", "attention_trials", "kernel_trials")


def mlflow_status(status: str) -> str:
    return "KILLED" if status in ("interrupted", "stopped") else status.upper()


def params_of(history: History) -> dict[str, str]:
    """What is fixed for the run, with derived values in place of -1. Fine-tuning's steps may not be known yet."""
    given = {key: value for key, value in history.record["experiment"].items() if value not in (AUTO, None)}
    plan = {key: value for key, value in history.record["plan"].items() if value or key != "num_iterations"}
    return {key: redact_value(str(value)) for key, value in (plan | given).items()}


def tags_of(history: History) -> dict[str, str]:
    """What may change from one attempt to the next, as the latest has it."""
    tags: dict[str, Any] = {
        "status": run_status(history),
        "attempts": len(history.attempts),
        "nanochat.repriced": fingerprint(sorted(history.repriced.items())) if history.repriced else None,
    }
    tags |= {name: _short_paths(value) for name, value in params_of(history).items() if name in PATH_SETTINGS}
    groups: dict[str, Any] = {kind: history.latest(kind) for kind in ("runtime", "data")}
    if parent := history.record.get("parent"):
        groups["parent"] = {key: parent.get(key) for key in ("name", "step", "cost_usd")}
    if history.attempts:
        latest = history.attempts[-1]
        groups |= {kind: latest.info.get(kind, {}) for kind in ("execution", "code", "cluster")}
        groups["billing"] = billing_of(history, latest)
        tags["host"] = latest.info["process"]["host"]
        tags["status_reason"] = (latest.last("end") or {}).get("reason") or ""
        tags["cost_known"] = all(billing_of(history, each)["price_per_hour"] is not None for each in history.attempts)
    for kind, values in groups.items():
        tags |= {f"{kind}.{key}": value for key, value in values.items() if key not in _UNTAGGED}
    return {key: str(value)[:2000] for key, value in tags.items() if value is not None}


def _short_paths(locations: str) -> str:
    """Each path's last folder and name."""
    return re.sub(r"(^|,)(?:/|s3://)[^,]+(/[^/,]+/[^/,]+/?)(?=,|$)", r"\1…\2", locations)


def description_of(history: History) -> str:
    if not history.attempts or history.record.get("source") == "imported":
        return ""
    has_source = "training_sha256" in history.last_to_save().info["code"]  # the first release kept none
    code = f", on the code that `nanochat code {history.record['name']} --out DIR` restores" * has_source
    return (
        f"To train this run again{code}:\n\n"
        f"{textwrap.indent(_command_of(history), '    ')}\n\n"
        f"`wall_s` is the seconds billed over {len(history.attempts)} attempt(s), start-up included. Duration is the "
        "time from this row's start to its end, so it includes any pause between attempts, and may lack the start-up."
    )


def _command_of(history: History) -> str:
    record = history.record
    experiment, execution, parent = record["experiment"], history.last_to_save().info["execution"], record.get("parent")
    base = (f"{parent['name']}@{parent['step']}" if parent["id"] else parent["checkpoint"]) if parent else None
    usual, how = asdict(Experiment()) | asdict(Execution()), [*HOW_IT_COMPUTES, "device", "eval_every"]
    if "lr_frac" in experiment:
        command, settings = "sft", {"model": base or experiment["base_run"]}
        settings |= {name: experiment.get(name) for name in _FINETUNING}
    else:
        command, settings = "train", {"from": base} | {name: experiment.get(name) for name in asdict(Experiment())}
        how += [*WHAT_IT_MEASURES, "dry_run", "project_steps"]
    settings |= {name: execution.get(name) for name in how}
    if "base_run" in experiment:  # what is left out would be the base's, which need not be the default
        settings |= {"store": execution.get("store"), "mix_code": parent and parent.get("other_code")}
    else:
        settings = {name: value for name, value in settings.items() if value != usual.get(name)}
    settings = {name: value for name, value in settings.items() if value is not None}
    flags = as_flags(settings | {"run_name": f"{record['name'][:122]}-again"})
    lines = [f"nanochat {command}"]
    for word in (shlex.quote(redact_value(flag)) for flag in flags):
        if len(lines[-1] + word) > LINE_CHARS:
            lines.append(" ")
        lines[-1] += f" {word}"
    return " \\\n".join(lines)


def datasets_of(history: History) -> list["DatasetInput"]:
    """Runs on the same text share the first digest, and runs whose val_bpb compare share the second."""
    from mlflow.entities import Dataset, DatasetInput, InputTag

    def dataset(context: str, location: str, suffix: str, digest: str) -> DatasetInput:
        location = redact_value(location)
        source: dict[str, object]
        kind, source = "code", {"tags": {"nanochat.data": location}}  # a set that is known by name
        if location.startswith("hf:"):
            path, _, config = location.removeprefix("hf:").partition(":")
            kind, source = "hugging_face", {"path": path, "config_name": config or None}
        elif location.startswith(("/", "s3://")):
            kind, source = "local" if location.startswith("/") else "s3", {"uri": location}
        name = location.rstrip("/").rpartition("/")[2][-200:] + suffix
        tags = [InputTag("mlflow.data.context", context)]
        return DatasetInput(Dataset(name, digest[:24], kind, json.dumps(source)), tags)

    if not (data := history.latest("data")):
        return []
    text, own_validation = (history.record["experiment"].get(name) for name in ("data", "val_data"))
    validation = (own_validation, "") if own_validation else (text, " (held out)")
    return [
        dataset("training", str(text), "", history.record["source"] or data["rows_sha256"]),
        dataset("validation", str(validation[0]), validation[1], data["val_rows_sha256"]),
    ]
