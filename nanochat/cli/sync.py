"""Bring a store's runs into MLflow; as often as you like, with no duplicates."""

import argparse
import logging
import time
from typing import Any

from nanochat.cli.flags import add_switch
from nanochat.cli.stores import add_store, open_store
from nanochat.errors import RunFailed, UserError
from nanochat.run import MODELS, RUNS, Run, run_names
from nanochat.tracking.console import Terminal
from nanochat.tracking.mlflow_view import MlflowView
from nanochat.tracking.summary import run_status

WATCH_EVERY_S = 5
FINISHED_EVERY_S = 300

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="runs to bring; by default all")
    add_store(parser)
    add_switch(parser, "--watch", "keep going until Ctrl-C")


def run(arguments: argparse.Namespace, terminal: Terminal) -> dict[str, Any]:
    store, view = open_store(arguments.store), MlflowView()
    view.check_uri()
    runs: dict[tuple[str, str], Run] = {}
    synced: dict[Run, dict[str, str]] = {}
    checked: dict[Run, float] = {}

    def sync_one(run: Run) -> None:
        history = run.history() if arguments.names else run.read()
        if history is None or view.was_deleted(history):
            return
        had_link, row_id = view.experiment_id, view.sync(history)
        view.log_checkpoint(store, history)
        result = {"name": run.name, "status": run_status(history), "mlflow_run_id": row_id}
        if not had_link:
            terminal.say(view.link_line())
        if synced.get(run) != result:
            terminal.say(f"{run.name}: {result['status']}")
        synced[run], checked[run] = result, time.monotonic()

    def sync_all() -> list[str]:
        problems = []
        wanted = [(name, RUNS) for name in arguments.names]
        wanted = wanted or [(name, area) for area in (RUNS, MODELS) for name in run_names(store, area)]
        for name, area in wanted:
            try:
                run = runs.setdefault((name, area), Run(store, name, area))
                at_rest = synced.get(run, {}).get("status") == "finished"  # only an evaluation can add to it
                if not at_rest or time.monotonic() - checked[run] > FINISHED_EVERY_S:
                    sync_one(run)
            except UserError as error:
                if arguments.names and not arguments.watch:
                    raise
                problems.append(str(error))
            except Exception as error:  # the store or MLflow is down, and will be for the other runs too
                return [*problems, f"{name} was not synced: {str(error)[:300]}"]
        return problems

    if arguments.watch:
        try:
            while True:
                try:
                    problems = sync_all()
                except OSError as error:
                    problems = [str(error)]
                for problem in problems:
                    log.warning("%s", problem)
                time.sleep(WATCH_EVERY_S)
        except KeyboardInterrupt:
            pass
    elif problems := sync_all():
        raise RunFailed("\n".join([*problems, "Nothing is lost: mend that and sync again."]))
    if not synced:
        terminal.say(f"No runs to sync in {store.uri}.")
    return {"runs": list(synced.values())}
