"""Ends a command that has stopped making progress, or that does not stop when it is asked to."""

import faulthandler
import math
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NoReturn

from costs.budget import Budget
from costs.ledger import dollars
from nanochat.config import AUTO, Execution
from nanochat.errors import EXIT_FAILED, EXIT_RESUMABLE, EXIT_STOPPED, BudgetReached
from nanochat.stop import Stop, clock
from nanochat.store.attempt import Attempt
from nanochat.store.records import Event
from nanochat.tracking.terminal import Terminal
from nanochat.train.callbacks import Callback

if TYPE_CHECKING:
    from nanochat.device.context import RankContext
    from nanochat.train.trainer import Trainer

# The longest time without progress: until the first step is done and after the last; between them; once asked to stop,
# unless a save is under way.
START_S, TRAINING_S, STOPPING_S = 900, 300, 30
OVER_BUDGET_S = 300  # for the last save, progress or not
TICK_S, LAST_WORDS_S, MOST_STALLS = 0.25, 10, 3


class Watchdog(Callback):
    """Progress is a micro-batch, a batch of evaluation, a move of a progress bar, or bytes to or from the store."""

    def __init__(self, execution: Execution, stop: Stop, terminal: Terminal, started: float) -> None:
        self._execution, self._stop, self._terminal, self._started = execution, stop, terminal, started
        self._leads = os.environ.get("RANK", "0") == "0"  # the other ranks wait for the first, and end when it does
        self._attempt: Attempt | None = None
        self._check_budget: Callable[[], None] = self._check_own_time
        self._usual_s, self._step_s = START_S, 0.0
        self.finished = False  # the run is safe in the store

    def watch(self, context: "RankContext", check_budget: Callable[[], None] = lambda: None) -> None:
        self._attempt, self._check_budget = context.on_leader(lambda attempt: attempt), check_budget

    def on_loss(self, trainer: "Trainer", step: int, loss: float, seconds: float) -> None:
        self._usual_s, self._step_s = TRAINING_S, seconds

    def on_end(self, trainer: "Trainer") -> None:
        self._usual_s = START_S

    @contextmanager
    def running(self) -> Iterator[None]:
        signals, wakeup = socket.socketpair()
        signals.settimeout(TICK_S)
        wakeup.setblocking(False)
        faulthandler.register(signal.SIGUSR1, 2)
        # A signal's number is written there at once, wherever the main thread is stuck.
        previous, self._stop.watched = signal.set_wakeup_fd(wakeup.fileno()), True
        (thread := threading.Thread(target=self._run, args=(signals,), daemon=True)).start()
        try:
            yield
        finally:
            signal.set_wakeup_fd(previous)
            self._stop.watched = False
            wakeup.close()
            thread.join()
            signals.close()
            faulthandler.cancel_dump_traceback_later()

    def _run(self, signals: socket.socket) -> None:
        ctrl_cs, at, beats, moved = 0, clock.now(), clock.beats, 0
        quiet_s = save_quiet_s = stopping_s = over_budget_s = 0.0
        while True:
            with suppress(TimeoutError):
                if not (heard := signals.recv(1)):
                    return
                if heard[0] in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                    self._stop.note(signal.Signals(heard[0]).name)
                if (ctrl_cs := ctrl_cs + (heard[0] == signal.SIGINT)) > 1:
                    self._end("a second Ctrl-C", patience_s=2)
            self._check_budget()
            passed_s, at = min(clock.now() - at, 2.0), clock.now()  # a process that was suspended has not stalled
            saving, transferred = (
                (self._attempt.keep_spare, self._attempt.run.store.transferred) if self._attempt else (None, 0)
            )
            quiet_s = quiet_s + passed_s if beats == clock.beats else 0.0
            save_quiet_s = save_quiet_s + passed_s if saving and moved == transferred else 0.0
            beats, moved = clock.beats, transferred
            stopping_s += passed_s if self._stop.reason else 0
            over_budget_s += passed_s if self._stop.over_budget else 0

            if max(quiet_s, save_quiet_s) > (limit_s := self._limit_s()):
                self._end(f"no progress{' in a save' * (quiet_s <= limit_s)} for {limit_s:.0f} s", stalled=True)
            stop_s = TRAINING_S if saving or not self._leads else STOPPING_S + self._step_s
            if min(quiet_s, stopping_s) > stop_s:
                self._end(f"{self._stop.reason}, and then no progress for {stop_s:.0f} s")
            if over_budget_s > OVER_BUDGET_S + self._step_s:
                self._end(f"the save took over {OVER_BUDGET_S} s")
            if limit_s < math.inf and not os.isatty(0):  # on a terminal, Ctrl-Z would set this off
                # For native code that is stuck while it holds Python's lock, so that not even this thread can run.
                faulthandler.dump_traceback_later(limit_s + STOPPING_S, exit=True, file=2)

    def _limit_s(self) -> float:
        given_s = self._execution.stall_seconds if self._leads else 0
        return self._usual_s if given_s == AUTO else given_s or math.inf

    def _check_own_time(self) -> None:
        """Until the store has said what was spent before."""
        execution, seconds = self._execution, clock.now() - self._started
        budget = Budget(execution.max_dollars, execution.max_hours)
        if passed := budget.passed(dollars(seconds, execution.price_per_hour), seconds):
            self._stop.request(passed, BudgetReached)

    def _end(self, reason: str, stalled: bool = False, patience_s: float = LAST_WORDS_S) -> NoReturn:
        """The main thread cannot be asked to, so this ends the process."""
        status, code, remedy = "interrupted", EXIT_RESUMABLE, "Run the same command to continue"
        if self.finished:
            code, remedy = 0, "The run had finished, and is in the store"
        elif over_budget := self._stop.over_budget:
            status, code, remedy = "stopped", EXIT_STOPPED, "Raise the limit and run the command again to continue"
            reason = reason if over_budget in reason else f"{over_budget}, and {reason}"
        elif stalled and self._attempt and self._attempt.stalls_in_a_row() + 1 >= MOST_STALLS:
            status, code, reason = "failed", EXIT_FAILED, f"{reason}, the last of {MOST_STALLS} stalls in a row"
            remedy = "Mend the cause, or raise --stall-seconds, and run the command again"
        message = f"Ended by the watchdog ({reason}). `nanochat show` prints where each thread was. {remedy}."
        ending: Event = {"status": status, "reason": reason, "traceback": _stacks(), "stalled": stalled}

        def tell_the_store() -> None:
            with suppress(OSError):
                if self._attempt:
                    self._attempt.abandon(ending)
                else:
                    self._terminal.complain(ending["traceback"])

        before, deadline = set(threading.enumerate()), clock.now() + patience_s
        threading.Thread(target=self._terminal.complain, args=(message, "yellow")).start()
        threading.Thread(target=tell_the_store).start()  # either may be stuck as well
        while (busy := set(threading.enumerate()) - before) and clock.now() < deadline:
            busy.pop().join(TICK_S)
        os._exit(code)


def _stacks() -> str:
    frames, threads = sys._current_frames(), threading.enumerate()
    others = (thread for thread in threads if thread.ident in frames and thread is not threading.current_thread())
    return "\n".join(f"{each.name}:\n{''.join(traceback.format_stack(frames[each.ident or 0], 25))}" for each in others)
