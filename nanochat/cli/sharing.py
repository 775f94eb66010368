"""Uploads of prepared work, behind the training, for the machine that comes next."""

import logging
import threading
from collections.abc import Callable

log = logging.getLogger(__name__)


class Sharing:
    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []

    def start(self, what: str, share: Callable[[], None]) -> None:
        def try_to_share() -> None:
            try:
                share()
            except OSError as error:
                log.warning("The %s did not reach the store, so a new machine will make it again: %s", what, error)

        self._threads.append(threading.Thread(target=try_to_share, daemon=True))
        self._threads[-1].start()

    def wait(self) -> None:
        for thread in self._threads:
            thread.join()
