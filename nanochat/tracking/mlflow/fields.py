"""A run's journal as the text that MLflow shows."""

import json
import re
import textwrap
from typing import TYPE_CHECKING, Any

from nanochat.config import AUTO
from nanochat.results.billing import billing_of
from nanochat.results.reproduce import reproducing_command
from nanochat.results.summary import run_status
from nanochat.store.history import History
from nanochat.store.records import Event
from nanochat.store.redaction import redact_value
from nanochat.store.storage import fingerprint

if TYPE_CHECKING:
    from mlflow.entities import DatasetInput
    from mlflow.entities import Run as MlflowRun

NOTE_TAG, PARENT_TAG = "mlflow.note.content", "mlflow.parentRunId"
OWN_NOTE_TAG = "nanochat.note"  # a fingerprint of the description as it was logged
CORE_TAG, TABLES_TAG = "nanochat.core", "nanochat.core_tables"  # which results have been logged, and their tables
PRICE_TAGS = ("nanochat.repriced", "parent.cost_usd")  # what the costs that were logged rest on
MOST_TAG_CHARS = 8000
PATH_SETTINGS = ("data", "val_data")  # each also has a tag, since a table cell shows only the start of a path
STATUSES = {
    "running": "RUNNING",
    "finished": "FINISHED",
    "failed": "FAILED",
    "interrupted": "KILLED",
    "stopped": "KILLED",
}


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
    if history.attempts:
        latest = history.attempts[-1]
        tags |= {f"execution.{key}": value for key, value in latest.info["execution"].items()}
        tags |= {f"code.{key}": value for key, value in latest.info["code"].items()}
        tags |= {
            "host": latest.info["process"]["host"],
            "status_reason": (latest.last("end") or {}).get("reason") or "",
        }
        tags |= {f"cluster.{key}": value for key, value in latest.info.get("cluster", {}).items()}
        tags |= {f"billing.{key}": value for key, value in billing_of(history, latest).items()}
        tags["cost_known"] = all(billing_of(history, each)["price_per_hour"] is not None for each in history.attempts)
    if parent := history.record.get("parent"):
        tags |= {f"parent.{key}": parent.get(key) for key in ("name", "step", "cost_usd")}
    for kind in ("runtime", "data"):
        event = history.latest(kind)
        tags |= {
            f"{kind}.{key}": value
            for key, value in event.items()
            if key not in ("type", "time", "reasons", "attention_trials", "kernel_trials")
        }
    return {key: str(value)[:2000] for key, value in tags.items() if value is not None}


def _short_paths(locations: str) -> str:
    """Each path's last folder and name."""
    return re.sub(r"(^|,)(?:/|s3://)[^,]+(/[^/,]+/[^/,]+/?)(?=,|$)", r"\1…\2", locations)


def description_of(history: History) -> str:
    if not (command := reproducing_command(history)):
        return ""
    has_source = "training_sha256" in history.last_to_save().info["code"]  # the first release kept none
    code = f", on the code that `nanochat code {history.record['name']} --out DIR` restores" * has_source
    return (
        f"To train this run again{code}:\n\n"
        f"{textwrap.indent(command, '    ')}\n\n"
        f"`wall_s` is the seconds billed over {len(history.attempts)} attempt(s), start-up included. Duration is the "
        "time from this row's start to its end, so it includes any pause between attempts, and may lack the start-up."
    )


def note_tags(row: "MlflowRun", text: str) -> dict[str, str]:
    """The tags that give a row this description, unless the user has written or edited it."""
    note, text = row.data.tags.get(NOTE_TAG, ""), text[:MOST_TAG_CHARS]
    if text and row.data.tags.get(OWN_NOTE_TAG, fingerprint("")) == fingerprint(note):
        return {NOTE_TAG: text, OWN_NOTE_TAG: fingerprint(text)}
    return {}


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


def samples_text(events: list[Event]) -> str:
    return "".join(
        f"=== step {event['step']} ===\n" + "".join(f"[{s['prompt']}]{s['text']}\n\n" for s in event["samples"])
        for event in events
    )
