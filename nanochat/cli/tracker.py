"""MLflow's part in a command. Once the URI is accepted, nothing here raises or waits without a limit."""

import logging
import os
from collections.abc import Callable

from nanochat.checkpoint import Checkpoint
from nanochat.errors import UserError
from nanochat.run import History, Run
from nanochat.tracking.console import Terminal
from nanochat.tracking.feed import Feed
from nanochat.tracking.mlflow_view import MlflowView
from nanochat.tracking.summary import summarize

log = logging.getLogger(__name__)


class Tracker:
    def __init__(self, enabled: bool, terminal: Terminal) -> None:
        self._terminal, self._feed, self._linked = terminal, Feed(self._sync), False
        self._history: Callable[[], History] | None = None
        self.view = MlflowView(os.environ.get("MLFLOW_RUN_ID")) if enabled else None
        if self.view:
            self.view.check_uri()

    def launcher_name(self) -> str | None:
        try:
            return self.view.launcher_name() if self.view else None
        except Exception as error:
            raise UserError(f"The run's name cannot be read from MLflow ({error}). Pass -P run_name=NAME.") from error

    def follow(self, history: Callable[[], History] | None) -> None:
        """Choose the run to show; None for none."""
        self._history = history

    def go_live(self) -> None:
        if self.view:
            self._feed.start()

    def close(self) -> None:
        if not self.view:
            return
        if not self._feed.close() and self._history:
            log.warning("MLflow is behind. Once it answers, run the same command again to bring it up to date.")
        elif self._history:
            self._print_link()

    def upload_checkpoint(self, run: Run) -> None:
        """As an artifact. The store keeps the checkpoint either way, so a failure is only a warning."""
        if not self.view:
            return
        try:
            history = run.history()
            row_id, final = self.view.sync(history), Checkpoint(run.store, summarize(history)["checkpoint"])
            if "nanochat.checkpoint" not in self.view.client.get_run(row_id).data.tags:
                for name in [*final.files(), "manifest.json"]:
                    with run.store.as_file(f"{final.folder}/{name}") as path:
                        self.view.client.log_artifact(row_id, str(path), "checkpoint")
                self.view.client.set_tag(row_id, "nanochat.checkpoint", "checkpoint")
        except Exception as error:
            log.warning("The checkpoint was not logged to MLflow, but is in the store: %s", error)

    def _sync(self, last: bool) -> None:
        assert self.view
        if history := self._history:
            self.view.sync(history())
            if not (self._linked or last):
                self._linked = True
                self._print_link()
        if last:
            self.view.release_launcher_row()

    def _print_link(self) -> None:
        assert self.view
        serve = (
            ""
            if self.view.uri.startswith("http")
            else f"  (serve it: make ui, or mlflow ui --backend-store-uri {self.view.uri})"
        )
        self._terminal.say(f"MLflow     {self.view.link()}{serve}")
