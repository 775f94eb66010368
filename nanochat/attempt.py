"""One process's turn at a run: its claim, its journal and its heartbeat."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nanochat.errors import Interrupted, RunFailed, UserError
from nanochat.journal import Journal
from nanochat.run import AttemptLog, History, Run
from nanochat.stop import Stop

HEARTBEAT_S = 3.0

log = logging.getLogger(__name__)


class Superseded(RunFailed):
    """A newer attempt has taken the run over."""


class Attempt:
    def __init__(self, run: Run, stop: Stop, info: dict[str, Any]) -> None:
        self.run, self.stop, self._info = run, stop, info
        self.number = run.claim_attempt(**info)
        self.journal = Journal(run.store, run.attempt_folder(self.number))
        self.superseded = False
        earlier = run.history()
        self._record = earlier.record
        self._earlier = [attempt for attempt in earlier.attempts if attempt.number < self.number]

    def history(self) -> History:
        """The run up to this moment, from memory."""
        return History(self._record, [*self._earlier, AttemptLog(self.number, self._info, list(self.journal.events))])

    def flush(self) -> None:
        """Store the journal, and raise Superseded if this attempt is no longer the run's writer."""
        self.journal.flush()
        if self.superseded or self.run.has_attempt(self.number + 1):
            self.superseded = True
            self.stop.request("a newer attempt took over")
            raise Superseded(f"A newer attempt has taken over {self.run.name}, so this one has stopped.")

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keep the journal flowing to the store, and end it with how the block ended."""
        ended = threading.Event()
        heartbeat = threading.Thread(target=self._beat, args=(ended,), daemon=True)
        heartbeat.start()
        status, reason = "finished", None
        try:
            yield
        except (Interrupted, Superseded) as error:
            status, reason = "interrupted", str(error)
            raise
        except BaseException as error:
            status, reason = "failed", str(error) if isinstance(error, UserError | RunFailed) else repr(error)
            raise
        finally:
            ended.set()
            self.journal.append("end", status=status, reason=reason)
            try:
                self.journal.flush()
            except OSError as error:
                log.warning("The end of the journal was not stored: %s", error)

    def _beat(self, ended: threading.Event) -> None:
        failing = False
        while not ended.wait(HEARTBEAT_S):
            events = self.journal.events
            if not events or time.time() - events[-1]["time"] > HEARTBEAT_S / 2:
                self.journal.append("heartbeat")
            try:
                self.flush()
                failing = False
            except Superseded:
                return
            except OSError as error:
                if not failing:
                    log.warning("The journal cannot reach the store, and is kept until it can: %s", error)
                failing = True
