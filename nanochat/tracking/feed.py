"""Keeps a view up to date from a thread of its own, where neither a failure nor a hang can reach training."""

import logging
import threading
from collections.abc import Callable

INTERVAL_S = 5.0
LAST_SYNC_S = 30.0

log = logging.getLogger(__name__)


class Feed:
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
