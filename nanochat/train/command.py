"""What a long command has from its first moment, before torch has loaded: all that can ask it to stop."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from nanochat.config import Execution
from nanochat.device.processes import stop_with_launcher
from nanochat.stop import Stop
from nanochat.tracking.terminal import Terminal
from nanochat.train.callbacks.notices import Notices
from nanochat.train.callbacks.watchdog import Watchdog


@dataclass(frozen=True)
class Command:
    execution: Execution  # as it was given
    started: float
    terminal: Terminal
    stop: Stop
    notices: Notices
    watchdog: Watchdog


@contextmanager
def stoppable(execution: Execution, started: float, terminal: Terminal, stop: Stop) -> Iterator[Command]:
    notices, watchdog = Notices(execution, stop, terminal), Watchdog(execution, stop, terminal, started)
    stop_with_launcher(stop)
    with stop.on_signals(), notices.watching(), watchdog.running():
        yield Command(execution, started, terminal, stop, notices, watchdog)
