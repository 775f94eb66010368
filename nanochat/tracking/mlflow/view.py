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
from nanochat.store.history import History
from nanochat.store.storage import Store, fingerprint, locked
from nanochat.tracking.mlflow import fields, metrics, sweeps
from nanochat.tracking.mlflow.after_launcher import DELETE, fix_status_after_exit
from nanochat.tracking.mlflow.board import ONE_CLICK, board_path, update_board
from nanochat.tracking.mlflow.row import PARENT_TAG, Row, rows_tagged

if TYPE_CHECKING:
    from mlflow import MlflowClient

ID_TAG = "nanochat.id"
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
        self._rows: dict[str, str] = {}  # each row's id, by its run's
        self.experiment_id: str | None = None
        self._boards_behind: set[str] = set()
        self.sweeps_behind: set[sweeps.SweepKey] = set()  # a run has changed since their comparison was logged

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
        """All but the artifacts. Returns the row's id."""
        row, tags = self.row_of(history), fields.tags_of(history)
        status = tags["status"]
        repriced = "cost_usd" in row.latest and any(row.tags.get(key) != tags.get(key) for key in fields.PRICE_TAGS)
        if status != "running":  # a live run keeps its row, and may yet regain the steps that it lost
            row = self._true_row(row, history, repriced)
        elif repriced:
            tags = {key: value for key, value in tags.items() if key not in fields.PRICE_TAGS}
        tags |= row.note_tags(fields.description_of(history))
        if "status" not in row.tags:  # only at first, so that a name given in MLflow stays
            tags["mlflow.runName"] = history.record["name"]
        base_id = history.record["experiment"].get("base_id")
        if base_id and PARENT_TAG not in row.tags and (base := self._find(base_id)):
            tags[PARENT_TAG] = base.id
        if sweep := sweeps.find_sweep(history, row.info.experiment_id):
            tags |= sweeps.nesting_tags(row, sweep)
            if not status == row.tags.get("status") == "running":  # steps change no comparison
                self.sweeps_behind.add(sweep)
        if row.log(params=fields.params_of(history), tags=tags):
            self._boards_behind.add(row.info.experiment_id)
        metrics.sync_series(row, history)
        logs = history.attempts or history.evaluations
        ending = fields.mlflow_status(status), int((last_heard(logs[-1]) if logs else history.record["created"]) * 1000)
        if (row.info.status, row.info.end_time) != ending:  # while it runs too, for its Duration
            self.client.set_terminated(row.id, *ending)
        metrics.sync_scores(row, history)
        if not row.datasets and (datasets := fields.datasets_of(history)):
            self.client.log_inputs(row.id, datasets)
        if status != "running" and row.models:
            metrics.sync_models(self.client, self.client.get_run(row.id))
        return row.id

    def _true_row(self, row: Row, history: History, repriced: bool) -> Row:
        """This row, or a new one if it shows what no further point can put right."""
        if not history.attempts or row.id == self._launcher_row:  # which `mlflow run` still needs
            return row
        series = {point.name: point for point in new_points(history, {})}
        shown, kept = row.latest.get("val_bpb"), series.get("val_bpb")
        lost = shown and not (kept and (kept.step > shown.step or (kept.step, kept.value) == (shown.step, shown.value)))
        begun_late = row.info.start_time == int(history.record["created"] * 1000) != _start_of(history)
        if repriced or begun_late or lost:
            started = _start_of(history) if begun_late else row.info.start_time
            row = row.replace(ID_TAG, started, without={*series, *TOTALS, "val_bpb", COST_AT_EVAL, *fields.PRICE_TAGS})
            self._rows[history.record["id"]] = row.id
        return row

    def forget(self, run_id: str) -> None:
        """Ends the row of a run that has left the store. One that never trained was a mistake, and goes too."""
        if (row := self._find(run_id)) and row.info.status == "RUNNING":
            row.log(tags={"status": "interrupted"})
            self.client.set_terminated(row.id, "KILLED", row.info.end_time)
            if "loss" not in row.latest:
                self.client.delete_run(row.id)

    def update_boards(self) -> None:
        """The saved view of each experiment in which a sync has changed a run's settings."""
        for experiment in list(self._boards_behind):
            update_board(self.client, experiment)
            self._boards_behind.discard(experiment)

    def log_sweep(self, store: Store, sweep: sweeps.SweepKey) -> None:
        sweeps.log_sweep(self.client, store, sweep)
        self.sweeps_behind.discard(sweep)

    def was_deleted(self, history: History) -> bool:
        """Whether the user has deleted the run's row, and so would not thank a sync for a new one."""
        run_id = history.record["id"]
        return self._find(run_id, in_bin=True) is not None and self._find(run_id) is None

    def release_launcher_row(self) -> None:
        """Call last. Removes the row that `mlflow run` made if it stands for no run, and else guards its status."""
        if self._launcher_row:
            row = self._read(self._launcher_row)
            if ID_TAG not in row.tags and not row.latest:
                fix_status_after_exit(row.id, DELETE)
            elif row.info.status == "KILLED":
                fix_status_after_exit(row.id, "KILLED")

    def row_of(self, history: History) -> Row:
        """Makes it, if the run has none."""
        run_id = history.record["id"]
        if run_id in self._rows:
            known = self._read(self._rows[run_id])
            if known.info.lifecycle_stage != "deleted" or not self._find(run_id):  # or else it has been replaced
                return known
        row = self._find(run_id) or self._new_row(history)
        # A resume's spare row hides under the run's own while it lasts. Those that a kill left behind go now.
        for spare in row.pointed_to_by(SPARE_TAG):
            if spare.info.status != "RUNNING":
                self.client.delete_run(spare.id)
        if self._launcher_row and self._launcher_row != row.id:
            tags = {SPARE_TAG: row.id, PARENT_TAG: row.id, "mlflow.runName": "(launcher)"}
            self._read(self._launcher_row).log(tags=tags)
        self._boards_behind.add(row.info.experiment_id)
        self._rows[run_id], self.experiment_id = row.id, row.info.experiment_id
        return self._read(row.id)  # a search leaves out its models

    def _new_row(self, history: History) -> Row:
        run_id, name = history.record["id"], history.record["name"]
        if self._launcher_row and self.adopt_launcher_row:
            self.client.set_tag(made := self._launcher_row, ID_TAG, run_id)
        else:
            made = self.client.create_run(
                self.default_experiment(), _start_of(history), {ID_TAG: run_id}, name
            ).info.run_id
        row = self._find(run_id) or self._read(made)
        if row.id != made:  # another process made one at the same moment
            self.client.delete_tag(made, ID_TAG) if made == self._launcher_row else self.client.delete_run(made)
        return row

    def _read(self, row_id: str) -> Row:
        return Row(self.client, self.client.get_run(row_id))

    def _find(self, run_id: str, in_bin: bool = False) -> Row | None:
        if not re.fullmatch("[0-9a-f]+", run_id):
            raise ValueError(f"{run_id!r} is not a run's id")
        rows = rows_tagged(self.client, self.experiments(), ID_TAG, run_id, in_bin)
        return min(rows, key=lambda row: (-len(row.latest), row.id), default=None)

    def experiments(self) -> list[str]:
        return [experiment.experiment_id for experiment in self.client.search_experiments()]

    def default_experiment(self) -> str:
        if name := os.environ.get("MLFLOW_EXPERIMENT_NAME"):
            experiment = self.client.get_experiment_by_name(name)
            return str(experiment.experiment_id if experiment else self.client.create_experiment(name))
        return os.environ.get("MLFLOW_EXPERIMENT_ID", "0")


def _start_of(history: History) -> int:
    """When the bill began, so that the Duration of an unbroken run is its wall_s."""
    since = history.attempts[0].info["billing"]["since"] if history.attempts else 0
    return int((since or history.record["created"]) * 1000)
