"""Weights that were trained elsewhere, kept as a finished run."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from nanochat import checkpoint
from nanochat.billing.pricing import find_billing
from nanochat.config import Execution
from nanochat.errors import UserError
from nanochat.results.summary import Summary, summarize
from nanochat.stop import Stop
from nanochat.store.attempt import Attempt, attempt_info
from nanochat.store.records import CheckpointMeta
from nanochat.store.run import Run
from nanochat.store.source import keep_source
from nanochat.store.storage import json_bytes
from nanochat.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Imported:
    tensors: dict[str, Tensor]
    tokenizer: Tokenizer
    meta: CheckpointMeta
    record: dict[str, Any]  # for run.json: the experiment, the plan and any parent


def keep_as_run(run: Run, model: Imported, stop: Stop, started: float) -> Summary:
    snapshot, step = checkpoint.Snapshot(model.tensors), model.meta["step"]
    snapshot.take(model.tensors)
    if not run.create(**model.record, source="imported"):
        history = run.history()
        cut_short = history.record.get("source") == "imported" and not history.finished
        if not (cut_short and history.record["experiment"] == model.record["experiment"]):
            raise UserError(f"The run {run.name} exists. Give another --run-name.")
    if "probe" in model.meta:  # this code is known to compute it, so --stored-code can come back to this code
        keep_source(run)

    execution = Execution(run_name=run.name, store=run.store.uri, cloud="none", report=False)
    billing = find_billing(execution, "", 0, 1, run.store) | {"since": started}
    attempt = Attempt(run, stop, attempt_info(started, execution, billing=billing))
    with attempt.running():
        record = attempt.history().record
        meta = {**model.meta, "format": checkpoint.FORMAT, "run": run.name, "record": record}
        meta |= {"experiment": record["experiment"], "plan": record["plan"]}
        target = checkpoint.checkpoint_at(run.store, run.folder, attempt.number, step)
        files = {checkpoint.TOKENIZER: model.tokenizer.to_json(), checkpoint.META: json_bytes(meta)}
        weights_sha256 = target.write({checkpoint.MODEL: snapshot.file, **files})
        attempt.journal.append("resume", step=step, folder=target.folder, weights_sha256=weights_sha256)
    return summarize(attempt.history())
