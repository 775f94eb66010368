"""Requests to stop, from signals or from a thread that watches something, and the clock that such threads read."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from nanochat.errors import BudgetReached, Interrupted

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Clock:
    """Unix time that never jumps, so that a change of date alters no bill; and the watchdog's signs of progress."""

    def __init__(self) -> None:
        self.beats = 0
        self.start()

    def start(self) -> float:
        """Set it from the wall clock, before anything is timed."""
        self._offset = time.time() - time.monotonic()
        return self.now()

    def now(self) -> float:
        return self._offset + time.monotonic()

    def beat(self, *_: object) -> None:
        """Takes any arguments, so that it can stand in for any callback."""
        self.beats += 1


clock = Clock()


class Stop:
    """The first request wins. Later ones change nothing, because launchers repeat signals during the save."""

    def __init__(self) -> None:
        self.reason: str | None = None
        self._kind = Interrupted
        self.over_budget: str | None = None  # also if another request came first
        self.in_a_hurry = False  # a store that is away is not waited for
        self.watched = False  # by a watchdog, which then acts on a second Ctrl-C
        self._interruptible = self._had_ctrl_c = False

    def request(self, reason: str, kind: type[Interrupted] = Interrupted) -> None:
        if kind is BudgetReached:
            self.over_budget, self.in_a_hurry = self.over_budget or reason, True
        if self.reason is None:
            self._kind, self.reason = kind, reason
            if self._interruptible:  # only a signal wakes the main thread, where `_handle` then raises
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def note(self, signal_name: str) -> None:
        """A signal that the main thread may be too stuck to handle."""
        self.reason = self.reason or signal_name

    def forget(self) -> None:
        """Once a request has been carried out."""
        self.reason = None

    def check(self) -> None:
        if self.reason is not None:
            raise self._kind(self.reason)

    @contextmanager
    def on_signals(self) -> Iterator[None]:
        """Turn signals into requests. One that is ignored, as under nohup, stays ignored."""
        wanted = [n for n in _SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
        previous = {number: signal.signal(number, self._handle) for number in wanted}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """For work with nothing to save: a request raises Interrupted wherever the main thread is."""
        self._interruptible = True
        try:
            self.check()
            yield
        finally:
            self._interruptible = False

    def with_parent(self, name: str) -> None:
        """Stop when the parent process dies, for launchers that do not pass signals on."""

        def watch(parent: int) -> None:
            while os.getppid() == parent:
                time.sleep(0.5)
            self.request(f"{name} ended")

        threading.Thread(target=watch, args=(os.getppid(),), daemon=True).start()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self._had_ctrl_c and not self.watched:
            raise KeyboardInterrupt
        self._had_ctrl_c = self._had_ctrl_c or number == signal.SIGINT
        at_once, self._interruptible = self._interruptible, False
        self.request(signal.Signals(number).name)
        if at_once:
            self.check()
