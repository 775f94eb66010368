"""Hands a command over to the source that a run stored: for `--stored-code`, and for a resume after an edit."""

import logging
import os
from contextlib import suppress

from nanochat.device.processes import command_in
from nanochat.errors import UserError
from nanochat.results.sweeps import sweep_of
from nanochat.store.attempt import refuse_if_alive
from nanochat.store.history import AttemptLog
from nanochat.store.locations import open_store
from nanochat.store.provenance import COMMIT_VARIABLE, other_code
from nanochat.store.run import Run, run_names
from nanochat.store.source import source_of, stored_source, training_source_sha256, unpacked
from nanochat.tracking.mlflow.view import MlflowView

log = logging.getLogger(__name__)

Maker = tuple[Run, AttemptLog]


def of_resume(name: str | None, store: str | None, cloud: str | None) -> Maker | None:
    """What an unfinished run goes on with, if not this code. Any trouble is left for the run's own checks to report."""
    if not name and "MLFLOW_RUN_ID" in os.environ:
        with suppress(Exception):
            name = MlflowView(os.environ["MLFLOW_RUN_ID"]).launcher_name()
    try:
        run = Run(open_store(store, cloud=cloud), name) if name else None
        if not (run and run.store.sizes(f"{run.folder}/source") and (history := run.read())) or history.finished:
            return None
        if not ((attempt := other_code(run, history)) and stored_source(run, attempt.info["code"]["sha256"])):
            return None
    except (OSError, UserError):
        return None
    refuse_if_alive(run, history)  # older code would take it over
    log.info("%s was begun by other code, so it goes on with that. --mix-code would go on with yours.", name)
    return run, attempt


def of_named(name: str | None, sweep: str | None, models: list[str], store: str | None) -> Maker:
    """That of the run or the sweep if it has begun, or else that of the models which it starts from."""
    if name or sweep:
        opened = open_store(store)
        for run in (Run(opened, each) for each in run_names(opened)):
            is_named = run.name == name or (sweep and sweep_of(run.name, is_branch=True) == sweep)
            if is_named and (history := run.history()).attempts:
                return run, history.last_to_save()
    if not models:
        raise UserError("--stored-code needs a run that has begun. Name one with --run-name or --from, or a sweep's.")
    from nanochat.loading import from_newest_whole, maker_of

    makers = [maker_of(*from_newest_whole(each, store, lambda source: (source.meta(), source)[1])) for each in models]
    if len(makers) > 1 and len({training_source_sha256(source_of(*maker)) for maker in makers}) > 1:
        raise UserError(
            f"{' and '.join(models)} were trained by different code, and a sweep runs one. Give each its own sweep."
        )
    return makers[0]


def command_for(maker: Maker, argv: list[str]) -> tuple[list[str], dict[str, str]]:
    """The command line and environment that run it."""
    (run, attempt), code = maker, maker[1].info["code"]
    command, environment = command_in(unpacked(source_of(run, attempt)), argv)
    log.info("Using the code that %s stored. `nanochat code %s --diff` shows how yours differs.", run.name, run.name)
    return command, environment | {COMMIT_VARIABLE: code.get("git_commit", "") + "+" * code.get("git_dirty", False)}
