"""Uploads of prepared work, behind the training, for the machine that comes next."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from nanochat.device.context import RankContext
from nanochat.errors import Interrupted
from nanochat.store.storage import Worth
from nanochat.train.callbacks import Callback
from nanochat.train.resolve import Terms

if TYPE_CHECKING:
    from nanochat.train.trainer import Trainer

Share = Callable[[Worth], None]

log = logging.getLogger(__name__)


class Uploads(Callback):
    def __init__(self, terms: Terms, context: RankContext) -> None:
        self._saving, self._context = terms.saving, context
        self._threads: list[threading.Thread] = []
        self._waiting: list[tuple[str, Share]] = []

    def start(self, what: str, share: Share) -> None:
        saving = self._saving

        def upload() -> None:
            try:
                share(lambda size, seconds: saving.route.worth_sharing(size, seconds, saving.price_per_hour))
            except OSError as error:
                log.warning("The %s did not reach the store, so a new machine will make it again: %s", what, error)

        if self._context.ranks.leader:
            self._threads.append(threading.Thread(target=upload, daemon=True))
            self._threads[-1].start()

    def after_first_step(self, what: str, share: Share) -> None:
        self._waiting.append((what, share))

    def after_step(self, trainer: "Trainer") -> None:
        while self._waiting:
            self.start(*self._waiting.pop())

    def on_end(self, trainer: "Trainer") -> None:
        with suppress(Interrupted), self._context.stop.interruptible():  # the run is done, whatever becomes of these
            for thread in self._threads:
                thread.join()
