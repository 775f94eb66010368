"""Makes MLflow show a run as its journal has it. Repeating a sync adds nothing, live or a day later."""

import importlib.util
import os
import re
import tempfile
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlparse

from nanochat.errors import UserError
from nanochat.results.billing import last_heard
from nanochat.results.series import COST_AT_EVAL, TOTALS, new_points
from nanochat.results.summary import run_status
from nanochat.store.history import History
from nanochat.store.run import Run
from nanochat.store.storage import Store, fingerprint, locked
from nanochat.tracking.mlflow import artifacts, metrics, sweeps
from nanochat.tracking.mlflow.after_launcher import DELETE, fix_status_after_exit
from nanochat.tracking.mlflow.board import ONE_CLICK, board_path, update_board
from nanochat.tracking.mlflow.fields import (
    PARENT_TAG,
    PRICE_TAGS,
    STATUSES,
    datasets_of,
    description_of,
    note_tags,
    params_of,
    tags_of,
)
from nanochat.tracking.mlflow.successor import replace_row

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run as MlflowRun

ID_TAG = "nanochat.id"
SYNCED_TAG = "nanochat.synced"
SPARE_TAG = "nanochat.launcher_of"
_DEFAULT_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # its own retries block for minutes; the next sync is the retry
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
}


class MlflowView:
    def __init__(self, launcher_row: str | None = None) -> None:
        """`launcher_row` is the MLflow run that `mlflow run` made for this process."""
        if importlib.util.find_spec("mlflow") is None:
            raise UserError("Tracking is on, but mlflow is not installed. Install it, or pass --tracking 0.")
        for name, value in _DEFAULT_ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        self.uri = os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{Path('mlflow.db').absolute()}"
        self._launcher_row = launcher_row
        self.adopt_launcher_row = True  # as the row of a run that has none
        self._rows: dict[str, str] = {}
        self.experiment_id: str | None = None
        self._boards_behind: set[str] = set()
        self._sweeps_behind: dict[sweeps.SweepKey, set[str]] = {}

    @cached_property
    def client(self) -> "MlflowClient":
        from mlflow import MlflowClient

        if not self.uri.startswith("sqlite:///"):
            return MlflowClient(self.uri)
        folder = Path(self.uri.removeprefix("sqlite:///")).absolute().parent
        folder.mkdir(parents=True, exist_ok=True)
        # Or two processes would each make a new database's tables. The folder itself may be locked for its caches.
        with locked(Path(tempfile.gettempdir(), f"nanochat-{os.getuid()}-{fingerprint(str(folder))}.lock")):
            (client := MlflowClient(self.uri)).search_experiments(max_results=1)
        return client

    def check_uri(self) -> None:
        """Refuse a URI that can never work. A server that is down is no mistake, so none is contacted."""
        try:
            if re.match("postgres|mysql|mssql", self.uri):
                from sqlalchemy import create_engine

                create_engine(self.uri)  # imports the database's driver
            else:
                self.client  # noqa: B018
        except ImportError as error:
            raise UserError(f"MLflow cannot use {self.uri}: {error}. Install that driver.") from error
        except Exception as error:
            raise UserError(
                f"MLflow cannot use {self.uri}: {str(error).strip()[:200]} Set MLFLOW_TRACKING_URI to "
                "sqlite:///PATH or http://HOST:PORT, or pass --tracking 0."
            ) from error

    @property
    def server(self) -> str | None:
        """The address of the pages, if the URI is a server's."""
        url = urlparse(self.uri)
        address = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path.rstrip('/')}"
        return address if url.scheme in ("http", "https") else None

    def link(self, own_server: str = "http://127.0.0.1:5000") -> str:
        """To the runs table, with val_bpb and cost showing."""
        return f"{self.server or own_server}/{board_path(self.experiment_id or self.default_experiment())}"

    def link_line(self) -> str:
        return f"MLflow     {self.link()}\n           {ONE_CLICK if self.server else '`nanochat ui` serves it.'}"

    def launcher_name(self) -> str | None:
        """What was given to `mlflow run --run-name`, as opposed to a name that MLflow made up."""
        from mlflow.utils.name_utils import _GENERATOR_NOUNS, _GENERATOR_PREDICATES

        if not self._launcher_row:
            return None
        name = self.client.get_run(self._launcher_row).info.run_name or ""
        words = re.fullmatch(r"([a-z]+)-([a-z]+)-\d*", name)
        return None if words and words[1] in _GENERATOR_PREDICATES and words[2] in _GENERATOR_NOUNS else name

    def sync(self, history: History) -> str:
        """Returns the id of the MLflow run."""
        from mlflow.entities import Param, RunTag

        row, wanted = self._row(history), tags_of(history)
        repriced = "cost_usd" in row.data.metrics and any(row.data.tags.get(k) != wanted.get(k) for k in PRICE_TAGS)
        if wanted["status"] != "running":  # a live run keeps its row, and may yet regain the steps that it lost
            row = self._true_row(row, history, repriced)
        elif repriced:
            wanted = {key: value for key, value in wanted.items() if key not in PRICE_TAGS}
        row_id, wanted = row.info.run_id, wanted | note_tags(row, description_of(history))
        if "status" not in row.data.tags:  # only at first, so that a name given in MLflow stays
            wanted["mlflow.runName"] = history.record["name"]
        base_id = history.record["experiment"].get("base_id")
        if base_id and PARENT_TAG not in row.data.tags and (base := self._find(base_id)):
            wanted[PARENT_TAG] = base.info.run_id
        if sweep := sweeps.find_sweep(history, row.info.experiment_id):
            wanted |= sweeps.nesting_tags(self.client, row, sweep)
            if not wanted["status"] == row.data.tags.get("status") == "running":  # steps change no comparison
                self._sweeps_behind.setdefault(sweep, set()).add(row_id)
        tags = [RunTag(key, value) for key, value in wanted.items() if row.data.tags.get(key) != value]
        # `mlflow run` has logged some already, in its own spelling, and a parameter can never change.
        params = [Param(key, value) for key, value in params_of(history).items() if key not in row.data.params]
        if tags or params:
            self.client.log_batch(row_id, params=params, tags=tags, synchronous=True)
            self._boards_behind.add(row.info.experiment_id)
        metrics.sync_series(self.client, row, history)
        self._sync_status(row, history)
        metrics.sync_core(self.client, row, history)
        metrics.sync_chats(self.client, row, history)
        if not (row.inputs and row.inputs.dataset_inputs) and (datasets := datasets_of(history)):
            self.client.log_inputs(row_id, datasets)
        if wanted["status"] != "running" and row.outputs and row.outputs.model_outputs:
            metrics.sync_models(self.client, self.client.get_run(row_id))
        return str(row_id)

    def _true_row(self, row: "MlflowRun", history: History, repriced: bool) -> "MlflowRun":
        """This row, or a new one if it shows what no further point can put right."""
        if not history.attempts or row.info.run_id == self._launcher_row:  # which `mlflow run` still needs
            return row
        series = {point.name: point for point in new_points(history, {})}
        shown = next((each for each in row.data.to_proto().metrics if each.key == "val_bpb"), None)
        kept = series.get("val_bpb")
        lost = shown and not (kept and (kept.step > shown.step or (kept.step, kept.value) == (shown.step, shown.value)))
        begun_late = row.info.start_time == int(history.record["created"] * 1000) != _start_of(history)
        if repriced or begun_late or lost:
            started = _start_of(history) if begun_late else row.info.start_time
            without = {*series, *TOTALS, "val_bpb", COST_AT_EVAL, *PRICE_TAGS}
            row = replace_row(self.client, row, ID_TAG, started, without)
            self._rows[history.record["id"]] = row.info.run_id
        return row

    def forget(self, run_id: str) -> None:
        """Ends the row of a run that has left the store. One that never trained was a mistake, and goes too."""
        if (row := self._find(run_id)) and row.info.status == "RUNNING":
            self.client.set_tag(row.info.run_id, "status", "interrupted")
            self.client.set_terminated(row.info.run_id, "KILLED", row.info.end_time)
            if "loss" not in row.data.metrics:
                self.client.delete_run(row.info.run_id)

    def log_results(self, history: History) -> None:
        artifacts.log_results(self.client, self._row(history), history)

    def log_files(self, run: Run, history: History, checkpoint: bool | None = None) -> None:
        artifacts.log_files(self.client, self._row(history), run, history, checkpoint)

    def update_boards(self) -> None:
        """The saved view of each experiment in which a sync has changed a run's settings."""
        for experiment in list(self._boards_behind):
            update_board(self.client, experiment)
            self._boards_behind.discard(experiment)

    def sweeps_behind(self) -> list[tuple[sweeps.SweepKey, set[str]]]:
        """Those with a run that was synced since their comparison was logged, and the rows of those runs."""
        return list(self._sweeps_behind.items())

    def log_sweep(self, store: Store, sweep: sweeps.SweepKey) -> None:
        sweeps.log_comparison(self.client, store, sweep)
        del self._sweeps_behind[sweep]

    def _sync_status(self, row: "MlflowRun", history: History) -> None:
        row_id, status = row.info.run_id, run_status(history)
        if (logs := history.attempts or history.evaluations) or status == "finished":
            ended = int((last_heard(logs[-1]) if logs else history.record["created"]) * 1000)
        else:
            ended = row.info.start_time
        if (row.info.status, row.info.end_time) != (STATUSES[status], ended):  # while it runs too, for its Duration
            self.client.set_terminated(row_id, STATUSES[status], ended)

    def mark_synced(self, row_id: str, version: str) -> None:
        self.client.set_tag(row_id, SYNCED_TAG, version)

    def synced_versions(self) -> dict[str, dict[str, str]]:
        """The rows that `mark_synced` has marked, by their mark, from one search."""
        experiments, token, found = [each.experiment_id for each in self.client.search_experiments()], None, {}
        while True:
            page = self.client.search_runs(experiments, f"tags.`{SYNCED_TAG}` != ''", page_token=token)
            for row in page:
                tags, self.experiment_id = row.data.tags, self.experiment_id or row.info.experiment_id
                found[tags[SYNCED_TAG]] = {
                    "name": tags.get("execution.run_name", row.info.run_name),
                    "status": tags["status"],
                    "mlflow_run_id": row.info.run_id,
                }
            if not (token := page.token):
                return found

    def was_deleted(self, history: History) -> bool:
        """Whether the user has deleted the run's row, and so would not thank a sync for a new one."""
        run_id = history.record["id"]
        if run_id in self._rows:
            return bool(self._row(history).info.lifecycle_stage == "deleted")
        return self._find(run_id, deleted=True) is not None and self._find(run_id) is None

    def release_launcher_row(self) -> None:
        """Call last. Removes the row that `mlflow run` made if it stands for no run, and else guards its status."""
        if self._launcher_row:
            row = self.client.get_run(self._launcher_row)
            if ID_TAG not in row.data.tags and not row.data.metrics:
                fix_status_after_exit(self._launcher_row, DELETE)
            elif row.info.status == "KILLED":
                fix_status_after_exit(self._launcher_row, "KILLED")

    def _fold_away_launcher_rows(self, row: "MlflowRun") -> None:
        """A resume's spare row hides under the run's own while it lasts. Those that a kill left behind go now."""
        row_id = row.info.run_id
        for spare in self.client.search_runs([row.info.experiment_id], f"tags.`{SPARE_TAG}` = '{row_id}'"):
            if spare.info.status != "RUNNING":
                self.client.delete_run(spare.info.run_id)
        if self._launcher_row and self._launcher_row != row_id:
            for key, value in {SPARE_TAG: row_id, PARENT_TAG: row_id, "mlflow.runName": "(launcher)"}.items():
                self.client.set_tag(self._launcher_row, key, value)

    def _row(self, history: History) -> "MlflowRun":
        record = history.record
        if record["id"] in self._rows:
            known = self.client.get_run(self._rows[record["id"]])
            if known.info.lifecycle_stage != "deleted" or not self._find(record["id"]):  # or else it has been replaced
                return known
        row = self._find(record["id"])
        if row is None:
            if self._launcher_row and self.adopt_launcher_row:
                self.client.set_tag(self._launcher_row, ID_TAG, record["id"])
                made = self._launcher_row
            else:
                started, tags = _start_of(history), {ID_TAG: record["id"]}
                made = self.client.create_run(self.default_experiment(), started, tags, record["name"]).info.run_id
            row = self._find(record["id"]) or self.client.get_run(made)
            if row.info.run_id != made:  # another process made one at the same moment
                self.client.delete_tag(made, ID_TAG) if made == self._launcher_row else self.client.delete_run(made)
        self._fold_away_launcher_rows(row)
        self._boards_behind.add(row.info.experiment_id)
        self._rows[record["id"]], self.experiment_id = row.info.run_id, row.info.experiment_id
        return self.client.get_run(self._rows[record["id"]])

    def _find(self, run_id: str, deleted: bool = False) -> "MlflowRun | None":
        from mlflow.entities import ViewType

        if not re.fullmatch("[0-9a-f]+", run_id):
            raise ValueError(f"{run_id!r} is not a run's id")
        experiments = [experiment.experiment_id for experiment in self.client.search_experiments()]
        rows = self.client.search_runs(
            experiments, f"tags.`{ID_TAG}` = '{run_id}'", ViewType.DELETED_ONLY if deleted else ViewType.ACTIVE_ONLY
        )
        return min(rows, key=lambda row: (-len(row.data.metrics), row.info.run_id), default=None)

    def default_experiment(self) -> str:
        if name := os.environ.get("MLFLOW_EXPERIMENT_NAME"):
            experiment = self.client.get_experiment_by_name(name)
            return str(experiment.experiment_id if experiment else self.client.create_experiment(name))
        return os.environ.get("MLFLOW_EXPERIMENT_ID", "0")


def _start_of(history: History) -> int:
    """When the bill began, so that the Duration of an unbroken run is its wall_s."""
    since = history.attempts[0].info["billing"]["since"] if history.attempts else 0
    return int((since or history.record["created"]) * 1000)
