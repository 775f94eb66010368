"""All of a command's views of a journal: the terminal, MLflow, W&B and notifications. None can fail or stall a run."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nanochat.config import Execution
from nanochat.store.attempt import Attempt
from nanochat.store.history import History
from nanochat.store.journal import Journal
from nanochat.store.records import Event
from nanochat.store.run import Run
from nanochat.tracking.notifications import Notifier
from nanochat.tracking.system import sampling
from nanochat.tracking.terminal import Terminal
from nanochat.tracking.tracker import Tracker


class Views:
    def __init__(self, execution: Execution, terminal: Terminal, enabled: bool) -> None:
        self.terminal, self._name, self._notifier = terminal, execution.run_name or "a run", Notifier(enabled)
        self._tracker = Tracker(enabled and execution.tracking, terminal, enabled and execution.wandb)
        self._history: Callable[[], History] | None = None
        self.mlflow, self.launcher_name = self._tracker.view, self._tracker.launcher_name
        self.close_mlflow, self.upload_checkpoint = self._tracker.close, self._tracker.upload_checkpoint

    def __enter__(self) -> "Views":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error and not self._notifier.has_told_the_end:
            self._notifier.tell(self._name, "did not start", str(error) or repr(error))
        self._tracker.close()
        self._notifier.close()

    def history(self) -> History:
        """From memory, so that it needs no store."""
        assert self._history
        return self._history()

    def show_finished(self, run: Run, history: History) -> None:
        self.terminal.say(f"{run.name} has already finished. For a new run, give another --run-name.", "bold")
        self._history = lambda: history
        self._tracker.follow(self._history, run)

    @contextmanager
    def following(self, attempt: Attempt) -> Iterator[None]:
        """Runs the attempt's journal, and shows it."""

        def on_event(event: Event) -> None:
            self.terminal.on_event(event)
            if event["type"] == "data":  # until then a mistake may free the run's name, and MLflow should not know it
                self._tracker.go_live()
            elif event["type"] == "end":
                self._notifier.tell_the_end(attempt.history())

        self._history = attempt.history
        attempt.journal.listeners.append(on_event)
        if any(not earlier.last("end") for earlier in attempt.history().attempts[-2:-1]):
            detail = f"Attempt {attempt.number} now resumes it."
            self._notifier.tell(attempt.run.name, "was preempted or killed", detail)
        self._tracker.follow(attempt.history, attempt.run)
        try:
            with (
                attempt.running(),
                _warnings_into(attempt.journal),
                self.terminal.showing_progress(),
                sampling(attempt),
            ):
                yield
        finally:
            if attempt.superseded:
                self.forget()

    def forget(self) -> None:
        self._tracker.follow(None)


@contextmanager
def _warnings_into(journal: Journal) -> Iterator[None]:
    class Recorder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.getMessage() not in seen:
                seen.add(record.getMessage())
                journal.append("warning", message=record.getMessage())

    recorder, seen = Recorder(logging.WARNING), set[str]()
    logging.getLogger("nanochat").addHandler(recorder)
    try:
        yield
    finally:
        logging.getLogger("nanochat").removeHandler(recorder)
