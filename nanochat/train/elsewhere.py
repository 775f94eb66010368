"""An export that another trainer has trained, as a run that descends from the exported one."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nanochat.config import Execution
from nanochat.data.holdout import split_rule
from nanochat.errors import UserError
from nanochat.export.from_hugging_face import TrainedExport, read_export
from nanochat.export.imported_run import Imported
from nanochat.model.probe import probe, seeded_probe
from nanochat.store.provenance import model_code_sha256
from nanochat.train.branch import origin_at, take_over_keys
from nanochat.train.origin import Origin

log = logging.getLogger(__name__)


def trained_elsewhere(folder: Path, execution: Execution, is_chat: bool | None, trust_code: bool) -> Imported:
    """It has its parent's settings and held-out text, so that `eval` scores the two alike."""
    returned = read_export(folder, trust_code)
    model, before, origin = returned.model, returned.meta, _find_origin(returned, execution)
    experiment = origin.checkpoint.meta()["experiment"] if origin and origin.checkpoint else before["experiment"]
    base = {"base_run": before["run"], "base_id": origin.parent["id"] if origin else ""}
    base |= {"base_weights_sha256": returned.parent_sha256}
    record: dict[str, Any] = {"experiment": experiment | base, "plan": before["plan"]}
    if origin:
        take_over_keys(origin, execution)
        record["parent"] = origin.parent
    data = {key: value for key, value in before["data"].items() if key != "rows_sha256"}  # its own text is not known
    meta = before | {
        "model": asdict(model.config),
        "model_code_sha256": model_code_sha256(),
        "probe": probe(model),
        "seeded_probe": seeded_probe(model.config),
        "data": data | {"split": split_rule(experiment, before["data"])},
        "chat": before.get("chat", False) if is_chat is None else is_chat,
    }
    return Imported(model.state_dict(), returned.tokenizer, meta, record)


def _find_origin(returned: TrainedExport, execution: Execution) -> Origin | None:
    exported = f"{returned.meta['run']}@{returned.meta['step']}"
    name = execution.from_ or exported
    try:
        origin = origin_at(name, execution.store, check=False)
        if not origin.checkpoint or origin.checkpoint.weights_sha256() != returned.parent_sha256:
            raise UserError(f"{name} has other weights than were exported. Give --from the exported checkpoint.")
    except UserError:
        if execution.from_:
            raise
        log.warning(
            "It was exported from %s, which this store does not have, so the run has no parent. "
            "If that checkpoint is elsewhere, import it again with --from.",
            exported,
        )
        return None
    return origin
