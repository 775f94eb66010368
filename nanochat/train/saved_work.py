"""Checks that a stored run's record, journal and checkpoints agree, before anything is added to them."""

import logging
import uuid

from nanochat import checkpoint
from nanochat.checkpoint import Checkpoint, Damaged, list_checkpoints
from nanochat.data.cache import Cache, no_progress
from nanochat.errors import UserError
from nanochat.store import clock
from nanochat.store.history import History
from nanochat.store.records import RunRecord
from nanochat.store.run import FORMAT, PATIENCE_S, DamagedRecord, Run
from nanochat.store.spare import spare_store
from nanochat.store.storage import retry
from nanochat.train.job import Job, check_same_experiment

log = logging.getLogger(__name__)


def read_or_restore(run: Run, job: Job) -> History | None:
    """If run.json is missing or damaged, a checkpoint's copy takes its place, provided that the job agrees with it."""
    try:
        return run.read()
    except DamagedRecord as error:
        for candidate in list_checkpoints(run.store, run.folder):
            try:
                meta = candidate.meta()
            except Damaged:
                continue
            job = job.with_data(Cache(run.store), no_progress)
            # The first release kept no copy. Its text is checked by the hashes of the rows, when the checkpoint loads.
            record = meta.get("record") or RunRecord(
                format=FORMAT,
                name=run.name,
                id=uuid.uuid4().hex,
                created=clock.now(),
                experiment=meta["experiment"],
                plan=meta["plan"],
                source=job.source.identity if meta["experiment"]["data"] == job.experiment.data else "",
            )
            check_same_experiment(record, job.experiment, job.plan, job.source.identity)
            run.restore(record)
            log.warning("The run.json of %s was missing or damaged, and is restored from %s.", run.name, candidate.uri)
            return run.read()
        raise UserError(
            f"{run.store.uri}/{run.folder}/run.json is missing or damaged, and no checkpoint has a copy of it. "
            "Restore it, or give another --run-name."
        ) from error


def check_saved_work(run: Run, history: History) -> None:
    """Refuse to start again from step 0 when the journal says that there was more."""
    if not (saved := history.latest("checkpoint")):
        return
    if history.removed and not history.finished:
        raise UserError(f"`nanochat rm` took the {history.removed} files of {run.name}. Give another --run-name.")
    if history.removed == "checkpoints":
        return
    if history.finished:
        final = Checkpoint(run.store, saved["folder"])
        try:
            final.check(thoroughly=not run.store.remote)  # a download would be billed
        except (Damaged, OSError) as error:
            log.warning("The final checkpoint, %s, is damaged or gone: %s.", final.uri, error)
        return
    stores = run.store, spare_store(history.record["id"])
    if not retry(lambda: any(any(list_checkpoints(each, run.folder).values()) for each in stores), PATIENCE_S):
        raise UserError(
            f"The journal of {run.name} says that step {saved['step']} was saved, but {run.store.uri}/{saved['folder']}"
            f"/{checkpoint.MANIFEST} is missing, and no other checkpoint has one. Nothing was deleted. Restore it, or "
            "give another --run-name to train from step 0."
        )
