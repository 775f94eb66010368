"""Acts on a cloud's word that this VM is at risk, or is about to be taken."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from nanochat.cloud import known_cloud
from nanochat.config import Execution
from nanochat.errors import Interrupted, StoreUnavailable
from nanochat.stop import Stop
from nanochat.tracking.terminal import Terminal
from nanochat.train.callbacks import Callback

if TYPE_CHECKING:
    from nanochat.train.trainer import Trainer

POLL_S = 1.0
FAILURES_BEFORE_WARNING = 5

log = logging.getLogger(__name__)


class Notices(Callback):
    """A thread polls, since a notice must also end work that comes before the first step."""

    def __init__(self, execution: Execution, stop: Stop, terminal: Terminal) -> None:
        polls = os.environ.get("LOCAL_RANK", "0") == "0"  # one for each machine: Azure allows five requests a second
        self._cloud = known_cloud(execution.cloud) if polls else None
        self._wait_s, self._stop, self._terminal = execution.notice_wait_seconds, stop, terminal
        self._preempted = self._at_risk = self._has_saved = False
        self._ended = threading.Event()

    def after_step(self, trainer: "Trainer") -> None:
        if self._at_risk and not self._has_saved:
            self._has_saved = True
            trainer.save_soon()

    @contextmanager
    def watching(self) -> Iterator[None]:
        if self._cloud:
            threading.Thread(target=self._poll, daemon=True).start()
        try:
            yield
        except (Interrupted, StoreUnavailable):
            if self._preempted:
                self._wait_to_be_taken()
            raise
        finally:
            self._ended.set()

    def _poll(self) -> None:
        from nanochat.cloud import metadata_for

        metadata, failures = metadata_for(self._cloud), 0
        while metadata and not self._ended.is_set():
            try:
                notice, failures = metadata.poll(), 0
            except (OSError, ValueError, KeyError, TypeError) as error:
                notice, failures = None, failures + 1
                if failures == FAILURES_BEFORE_WARNING:
                    log.warning(
                        "Preemption notices cannot be read, so only periodic checkpoints protect the run: %s", error
                    )
            if notice == "preemption":
                self._preempted = True
                return self._stop.request(f"{self._cloud} preemption notice")  # on which `Trainer.fit` saves
            if notice == "risk" and not self._at_risk:
                self._at_risk = True
                log.warning("%s says that this VM is at risk: saving, and carrying on.", self._cloud)
            self._ended.wait(POLL_S)

    def _wait_to_be_taken(self) -> None:
        """SkyPilot recovers a job whose VM vanishes, and AWS refunds a first hour only if it is the one to end it."""
        self._stop.forget()  # so that a signal ends the wait
        with suppress(Interrupted), self._stop.interruptible():
            self._terminal.say(f"Waiting up to {self._wait_s:g} s for the VM to be taken.")
            time.sleep(self._wait_s)
