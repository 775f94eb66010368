"""Brings a store's runs into MLflow, once or until it is stopped."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

from nanochat.config import home
from nanochat.errors import Interrupted, RunFailed, StoreUnavailable, UserError, first_line
from nanochat.results.index import run_versions
from nanochat.results.summary import SILENT_FOR_S, run_status
from nanochat.results.sweeps import SWEEPS, sweep_of
from nanochat.stop import Stop, clock
from nanochat.store.run import MODELS, RUNS, Run
from nanochat.store.storage import Store, fingerprint, locked
from nanochat.tracking.mlflow import artifacts
from nanochat.tracking.mlflow.view import MlflowView
from nanochat.tracking.terminal import Terminal

WATCH_EVERY_S = 5
SYNCED_TAG = "nanochat.synced"  # the version of the run's folder that its row shows in full
REVISION = 4  # of what a sync logs. Raise it, and runs that are marked as synced are gone over again

Key = tuple[str, str]  # a run's name, and its area of the store

log = logging.getLogger(__name__)


def sync(store: Store, names: list[str], watch: bool, stop: Stop, terminal: Terminal) -> dict[str, Any]:
    syncer = Syncer(store, names, terminal)
    if watch:
        with contextlib.suppress(Interrupted), stop.on_signals(), stop.interruptible():
            syncer.warn_of_problems()
            syncer.watch()
    elif problems := syncer.once(names_must_exist=True):
        raise RunFailed("\n".join([*problems, "Nothing is lost: mend that and sync again."]))
    terminal.say(f"MLflow has {len(syncer.synced)} run(s) of {store.uri}.")
    return {"runs": list(syncer.synced.values())}


class Syncer:
    def __init__(self, store: Store, names: list[str], terminal: Terminal, show_link: bool = True) -> None:
        self._store, self._names, self._terminal, self._show_link = store, names, terminal, show_link
        self.view = MlflowView()
        self.view.check_uri()
        self.synced: dict[Key, dict[str, str]] = {}
        self._live: dict[Key, tuple[Run, str]] = {}  # with its id; kept, so that a journal is read only where it grew
        self._problems: list[str] = []

    def watch(self, check: Callable[[], object] = lambda: None) -> None:
        while True:
            time.sleep(WATCH_EVERY_S)
            check()
            self.warn_of_problems()

    def warn_of_problems(self) -> None:
        try:
            problems = self.once()
        except OSError as error:
            problems = [str(error)]
        for problem in problems:
            log.warning("%s", problem)

    def once(self, names_must_exist: bool = False) -> list[str]:
        """Returns what went wrong."""
        store, self._problems = self._store, []
        with locked(home() / "locks" / f"sync-{fingerprint(self.view.uri)}"):
            plans = store.versions(SWEEPS)  # a longer plan changes a sweep's status
            versions = {
                (name, area): f"{version}-{REVISION}{plans.get(f'{sweep_of(name, True)}.json', '')}"
                for area in (RUNS, MODELS)
                for name, version in run_versions(store, area).items()
                if name in self._names or not self._names
            }
            if names_must_exist and (missing := set(self._names) - {name for name, _ in versions}):
                raise UserError(f"There is no run named {missing.pop()!r} in {store.uri}. `nanochat runs` lists them.")
            try:
                self._sync_all(versions)
            except Exception as error:  # the store or MLflow is down, and will be for the other runs too
                self._problems.append(f"The sync is incomplete: {str(error)[:300]}")
        if self._show_link and self.synced:
            self._show_link = False
            self._terminal.say(self.view.link_line())
        return self._problems

    def _sync_all(self, versions: dict[Key, str]) -> None:
        view, up_to_date, at_rest = self.view, self._marked_rows(), []
        for key in self._live.keys() - versions.keys():  # a command that is refused frees its run's name
            view.forget(self._live.pop(key)[1])
            self.synced.pop(key, None)
        for key, version in versions.items():
            if version in up_to_date:
                self.synced[key] = up_to_date[version]
                continue
            with self._alone(key[0]):
                if result := self._sync_one(key):
                    if self.synced.get(key) != result:
                        self._terminal.say(f"{result['name']}: {result['status']}")
                    self.synced[key] = result
                    if result["status"] != "running":  # which time alone can change
                        at_rest.append(key)
        with self._alone("The experiment's saved view"):
            view.update_boards()
        for sweep in list(view.sweeps_behind):
            with self._alone(f"The sweep {sweep.name}"):
                view.log_sweep(self._store, sweep)
        failed = {sweep.name for sweep in view.sweeps_behind}  # their runs get no mark, so they are tried again
        for key in at_rest:
            if sweep_of(key[0], True) not in failed:
                view.client.set_tag(self.synced[key]["mlflow_run_id"], SYNCED_TAG, versions[key])

    def _marked_rows(self) -> dict[str, dict[str, str]]:
        """By their mark, from one search."""
        view, experiments, token, found = self.view, self.view.experiments(), None, {}
        while True:
            page = view.client.search_runs(experiments, f"tags.`{SYNCED_TAG}` != ''", page_token=token)
            for row in page:
                tags, view.experiment_id = row.data.tags, view.experiment_id or row.info.experiment_id
                name = tags.get("execution.run_name", row.info.run_name)
                found[tags[SYNCED_TAG]] = {"name": name, "status": tags["status"], "mlflow_run_id": row.info.run_id}
            if not (token := page.token):
                return found

    def _sync_one(self, key: Key) -> dict[str, str] | None:
        run, known_id = self._live.get(key) or (Run(self._store, *key), None)
        history = run.history()
        self._live.pop(key, None)
        if known_id and known_id != history.record["id"]:  # another run has taken its name
            self.view.forget(known_id)
            return self._sync_one(key)
        # Until its first attempt, a run has neither the status nor the start that its row needs.
        starting = run.area == RUNS and not history.attempts and clock.now() - history.record["created"] < SILENT_FOR_S
        if starting or self.view.was_deleted(history):
            return None
        if (status := run_status(history)) == "running":
            self._live[key] = run, history.record["id"]
        self.view.sync(history)
        artifacts.log_results(row := self.view.row_of(history), history)
        artifacts.log_files(row, run, history)
        if history.finished and history.attempts[-1].info["execution"]["upload_checkpoint"]:
            artifacts.log_checkpoint(row, run, history)
        return {"name": run.name, "status": status, "mlflow_run_id": row.id}

    @contextlib.contextmanager
    def _alone(self, what: str) -> Iterator[None]:
        """A failure here holds up nothing else, unless all else would fail too."""
        try:
            yield
        except StoreUnavailable:
            raise
        except Exception as error:
            self.view.client.search_experiments(max_results=1)
            self._problems.append(str(error) if isinstance(error, UserError) else f"{what}: {first_line(error)}")
