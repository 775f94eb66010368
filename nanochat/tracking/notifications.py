"""Tells a URL how a run has ended, through Apprise. The URL is a secret, so it comes from the environment."""

import logging
import os
import re
import threading
import time

from nanochat.errors import UserError
from nanochat.results.summary import summarize
from nanochat.results.tables import dollars, duration, figure
from nanochat.store.history import History
from nanochat.store.journal import redact

VARIABLE = "NANOCHAT_NOTIFY_URL"
PATIENCE_S = 3.0

log = logging.getLogger(__name__)


class Notifier:
    def __init__(self, enabled: bool = True) -> None:
        self._sending: list[tuple[threading.Thread, float]] = []
        self.has_told_the_end, self._services = False, None
        if enabled and (urls := os.environ.get(VARIABLE, "").split()):
            import apprise

            logging.getLogger("apprise").disabled = True  # its messages quote the URL
            self._services = apprise.Apprise()
            if not all(self._services.add(url) or self._services.add(re.sub("^http", "json", url)) for url in urls):
                raise UserError(f"{VARIABLE} is not a URL that Apprise knows. Use one like ntfys://ntfy.sh/TOPIC.")

    def tell(self, name: str, status: str, detail: str) -> None:
        """Returns at once."""

        def send() -> None:
            if self._services and not self._services.notify(redact(detail), f"nanochat: {name} {status}"):
                log.warning("The notification was not delivered. Check %s.", VARIABLE)

        if self._services:
            self._sending.append((threading.Thread(target=send, daemon=True), time.monotonic() + PATIENCE_S))
            self._sending[-1][0].start()

    def tell_the_end(self, history: History) -> None:
        """Of the history's last attempt."""
        self.has_told_the_end = True
        if self._services:
            run = summarize(history)
            ending = run["attempts"][-1]
            detail = (
                f"Step {run['step']:,} of {run['num_iterations']:,}, val_bpb {figure(run['val_bpb'], '.4f')}, "
                f"time {duration(run['wall_s'])}, cost {dollars(run['cost_usd'])}. {ending['reason'] or ''}"
            )
            self.tell(run["name"], ending["status"], detail.strip())

    def close(self) -> None:
        for thread, deadline in self._sending:
            thread.join(max(deadline - time.monotonic(), 0))
