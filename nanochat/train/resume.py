"""Loads the newest checkpoint that is whole and is this run's own."""

import logging
from functools import partial
from typing import NamedTuple

from nanochat.checkpoint import MODEL, OPTIMIZER, Checkpoint, Damaged, OtherCode, committed_checkpoints
from nanochat.errors import UserError
from nanochat.model.probe import Prober
from nanochat.store.attempt import Attempt
from nanochat.store.history import History
from nanochat.store.records import CheckpointMeta
from nanochat.train.step import Tensors

log = logging.getLogger(__name__)


class Resumed(NamedTuple):
    step: int
    earlier_steps: int  # that the optimizer's moments had taken before step 0
    is_spare: bool  # it is only on this machine's disk
    passed_over: list[Checkpoint]  # newer, but damaged


def load_newest(attempt: Attempt, tensors: Tensors, own: CheckpointMeta, prober: Prober | None) -> Resumed | None:
    """None if the run has no checkpoint. With a prober, the model must compute what it did when it was saved."""
    run, history, damaged = attempt.run, attempt.history(), list[Checkpoint]()
    found = [each for store in (run.store, attempt.spare) for each in committed_checkpoints(store, run.folder)]
    for source in sorted(found, key=lambda each: each.order, reverse=True):
        try:
            meta = _checked_meta(source, own, history)
            _load(source, tensors, prober)
        except Damaged as error:
            log.warning("Passing over the damaged checkpoint %s: %s.", source.uri, error)
            damaged.append(source)
            continue
        step = meta["step"]
        if (last := history.latest("checkpoint")) and last["step"] > step:
            log.warning("%s is damaged or missing, so the steps since %d are trained again.", last["folder"], step)
        attempt.journal.append("resume", step=step, folder=source.folder, weights_sha256=source.weights_sha256())
        return Resumed(step, meta.get("earlier_steps", 0), source.store is attempt.spare, damaged)
    if damaged:
        raise UserError(
            f"Every checkpoint of {run.name} is damaged. Restore one in {run.store.uri}/{run.folder}/checkpoints, "
            "or give another --run-name to train from step 0."
        )
    return None


def _checked_meta(source: Checkpoint, own: CheckpointMeta, history: History) -> CheckpointMeta:
    meta, weights_sha256 = source.meta(), source.weights_sha256()
    source.tokenizer()  # which verifies it
    journalled = {event["folder"]: event["weights_sha256"] for event in history.events("checkpoint")}
    if journalled.get(source.folder, weights_sha256) != weights_sha256 or meta["step"] != source.order[1]:
        raise Damaged("it is not the checkpoint that the journal and its folder name")
    settings = {key: value for key, value in own["experiment"].items() if key not in ("data", "val_data")}  # paths
    if changed := [key for key, value in meta["experiment"].items() if settings.get(key, value) != value]:
        raise Damaged(f"it belongs to a run with other settings ({', '.join(changed)})")
    if changed := [name for name, value in meta["data"].items() if own["data"].get(name) != value]:
        raise UserError(
            f"The tokenizer or the packed rows are not those that {source.uri} was trained with "
            f"({', '.join(changed)} changed). Restore the data, or start a run under a new name."
        )
    return meta


def _load(source: Checkpoint, tensors: Tensors, prober: Prober | None) -> None:
    weights = source.load_into(MODEL, tensors[MODEL])
    if prober and source.matches(partial(prober, weights)) is False:
        raise OtherCode(
            f"The model's mathematics have changed since {source.uri} was saved. {source.how_to_restore()} "
            "Or add --mix-code to go on with yours."
        )
    source.load_into(OPTIMIZER, tensors[OPTIMIZER])
