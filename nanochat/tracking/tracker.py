"""MLflow's and W&B's part in a command. Once the URI is accepted, nothing here raises or waits without a limit."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nanochat.errors import UserError
from nanochat.store.history import History
from nanochat.store.run import Run
from nanochat.tracking.mlflow import artifacts
from nanochat.tracking.mlflow.view import MlflowView
from nanochat.tracking.terminal import Terminal
from nanochat.tracking.wandb_view import WandbView

INTERVAL_S = 5.0
LAST_SYNC_S = 30.0

log = logging.getLogger(__name__)


class Feed:
    """Keeps a view up to date from a thread of its own, where neither a failure nor a hang can reach training."""

    def __init__(self, sync: Callable[[bool], object], name: str) -> None:
        """`sync` is told whether it is called for the last time."""
        self._sync, self._name = sync, name
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._up_to_date = False

    def start(self) -> None:
        self._thread.start()

    def close(self) -> bool:
        """Sync once more, within a time limit. Returns whether the view has everything."""
        self._closing.set()
        if self._thread.ident is None:
            self.start()
        self._thread.join(LAST_SYNC_S)
        return self._up_to_date

    def _run(self) -> None:
        failing = False
        while True:
            last = self._closing.is_set()
            try:
                self._sync(last)
                failing = False
            except Exception as error:
                if not failing:
                    log.warning("%s cannot be updated; the journal keeps everything: %s", self._name, str(error)[:300])
                failing = True
            if last:
                self._up_to_date = not failing
                return
            self._closing.wait(INTERVAL_S)


class Tracker:
    def __init__(self, enabled: bool, terminal: Terminal, wandb: bool = False) -> None:
        self._wandb = WandbView() if wandb else None
        self._wandb_feed = Feed(self._sync_wandb, "W&B")
        self._terminal, self._feed, self._linked = terminal, Feed(self._sync, "MLflow"), False
        self._history: Callable[[], History] | None = None
        self._run: Run | None = None
        self._closed = False
        self.view = MlflowView(os.environ.get("MLFLOW_RUN_ID")) if enabled else None
        if self.view:
            self.view.check_uri()

    def launcher_name(self) -> str | None:
        try:
            return self.view.launcher_name() if self.view else None
        except Exception as error:
            raise UserError(f"The run's name cannot be read from MLflow ({error}). Pass -P run_name=NAME.") from error

    def follow(
        self, history: Callable[[], History] | None, run: Run | None = None, adopt_launcher_row: bool = True
    ) -> None:
        """Choose the run to show; None for none."""
        self._history, self._run = history, run
        if self.view:
            self.view.adopt_launcher_row = adopt_launcher_row

    def go_live(self) -> None:
        if self.view:
            self._feed.start()
        if self._wandb:
            self._wandb_feed.start()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        if self._wandb:
            self._wandb_feed.close()
        if not self.view:
            return
        if not self._feed.close() and self._history:
            log.warning("MLflow is behind. Once it answers, `nanochat sync` brings it up to date.")
        elif self._history:
            self._terminal.say(self.view.link_line())

    def upload_checkpoint(self, run: Run, history: History) -> None:
        """The store keeps the checkpoint either way, so a failure is only a warning."""
        try:
            if self.view:
                artifacts.log_checkpoint(self.view.row_of(history), run, history)
        except Exception as error:
            log.warning("The checkpoint was not logged to MLflow, but is in the store: %s", error)

    def _sync_wandb(self, last: bool) -> None:
        if self._wandb and self._history:
            self._wandb.sync(self._history(), last)

    def _sync(self, last: bool) -> None:
        assert self.view
        if history := self._history:
            self.view.sync(history())
            with _or_warn("saved view"):
                self.view.update_boards()
            if not (self._linked or last):
                self._linked = True
                self._terminal.say(self.view.link_line())
            with _or_warn("artifacts"):
                artifacts.log_results(row := self.view.row_of(history()), history())
                if last and self._run:
                    artifacts.log_files(row, self._run, history())
                    for sweep in list(self.view.sweeps_behind):
                        self.view.log_sweep(self._run.store, sweep)
        if last:
            self.view.release_launcher_row()


@contextmanager
def _or_warn(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("MLflow has the metrics, but took no %s; `nanochat sync` tries again: %s", what, error)
