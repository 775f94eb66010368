"""One process's turn at a run: its claim, its journal and its heartbeat."""

import logging
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from itertools import takewhile
from typing import Any

from nanochat.config import NEVER, Execution, home
from nanochat.errors import BudgetReached, Interrupted, RunFailed, Stopped, StoreUnavailable, UserError
from nanochat.stop import Stop, clock
from nanochat.store.history import AttemptLog, History
from nanochat.store.journal import RECOVERED, Journal, format_events, parse_events, storable
from nanochat.store.provenance import code_version, is_known_dead, this_process
from nanochat.store.records import AttemptInfo, Event, checked
from nanochat.store.requests import STOP_COMMAND, asked_to_stop, this_job
from nanochat.store.run import ATTEMPTS, Run
from nanochat.store.storage import LocalStore, retry

HEARTBEAT_S = 3.0
END_PATIENCE_S = 60
BEATS_UNTIL_DEAD = 3
MOST_TRACEBACK_CHARS = 20_000
TAKEN_OVER = "A newer attempt has taken over {}, so this one has stopped."

log = logging.getLogger(__name__)


class Superseded(RunFailed):
    """A newer attempt has taken the run over."""


class Attempt:
    def __init__(self, run: Run, stop: Stop, info: AttemptInfo, kind: str = ATTEMPTS) -> None:
        """Of the attempts at training, only the latest may write. Evaluations can run beside anything."""
        self.run, self.stop, self._kind = run, stop, kind
        self.number = run.claim_attempt(kind, **info)
        self._folder = run.attempt_folder(self.number, kind)
        self.journal = Journal(run.store, self._folder)
        self.superseded, self._transferred = False, 0
        self._before = run.history()
        self._earlier: list[AttemptLog] = [each for each in getattr(self._before, kind) if each.number < self.number]
        self._log = AttemptLog(self.number, storable(info), self.journal.events)
        self.spare = spare_store(self._before.record["id"])
        self._ending = threading.Lock()
        self.keep_spare: Callable[[], None] | None = None  # while a checkpoint is on its way: puts it on the disk
        self.store_away_since: float | None = None  # by the monotonic clock

    def history(self) -> History:
        """The run up to this moment, from memory."""
        logs: Any = {self._kind: [*self._earlier, self._log]}
        return replace(self._before, **logs)

    def flush(self) -> None:
        """Store the journal, and raise Superseded if this attempt is no longer the run's writer."""
        self.journal.flush()
        if self._kind == ATTEMPTS and not self.superseded and self.run.has_attempt(self.number + 1):
            self.superseded = True
            self.stop.request("a newer attempt took over")
        self.check_is_writer()

    def check_is_writer(self) -> None:
        if self.superseded:
            raise Superseded(TAKEN_OVER.format(self.run.name))

    def check_progress(self, limit: int) -> None:
        """Fail if the last `limit` attempts were all cut short with nothing new saved. A failure restarts the count."""
        stalled, reached = 0, 0
        for attempt in self._earlier:
            saved = [event["step"] for event in attempt.of("checkpoint") + attempt.of("resume")]
            failed = (attempt.last("end") or {}).get("status") in ("failed", "stopped")
            stalled = 0 if failed or max(saved, default=0) > reached or attempt.last("core_task") else stalled + 1
            reached = max([reached, *saved])
        if limit != NEVER and stalled >= limit:
            raise RunFailed(
                f"{stalled} attempts in a row got no further than step {reached}, so {self.run.name} fails rather "
                "than bill for ever. See `nanochat show`; try another region or a lower --save-minutes, "
                "and launch again to resume."
            )

    def stalls_in_a_row(self) -> int:
        """How many attempts just before this one stalled. A failure restarts the count."""
        ends = (attempt.last("end") or Event() for attempt in reversed(self._earlier))
        return len(list(takewhile(lambda end: end.get("stalled") and end["status"] == "interrupted", ends)))

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keep the journal flowing to the store, and end it with how the block ended."""
        ended = threading.Event()
        threading.Thread(target=self._beat, args=(ended,), daemon=True).start()
        ending: Event = {"status": "finished", "reason": None}
        try:
            yield
        except BaseException as error:
            outcome = self._outcome(error)
            ending = {"status": "failed", "reason": str(outcome)}
            if isinstance(outcome, Interrupted | Superseded | StoreUnavailable):
                ending["status"] = "stopped" if isinstance(outcome, Stopped) else "interrupted"
            elif not isinstance(outcome, UserError | RunFailed):
                ending["reason"] = repr(outcome)
            if not isinstance(error, Interrupted | Superseded | StoreUnavailable | UserError):
                ending["traceback"] = "".join(traceback.format_exception(error))[-MOST_TRACEBACK_CHARS:]
            if outcome is error:
                raise
            raise outcome from error
        finally:
            ended.set()
            self._end(ending)
            finished = ending["status"] == "finished"
            try:
                retry(self.journal.flush, END_PATIENCE_S if finished else 0, lambda: self.stop.in_a_hurry)
            except OSError as error:
                self._keep_spare_journal()
                if finished:  # not until the store says so
                    raise
                log.warning("The end of the journal was not stored: %s", error)

    def abandon(self, ending: Event) -> None:
        """End the journal from another thread, since the main one is stuck. A store that is stuck too never returns."""
        self._end(ending)
        self._keep_spare_journal()
        if keep_spare := self.keep_spare:
            threading.Thread(target=keep_spare).start()
        # Not a flush, since one may be what is stuck.
        self.run.store.write(f"{self._folder}/{RECOVERED}", self.journal.unstored())

    def _outcome(self, error: BaseException) -> BaseException:
        """What the command ends with, given what was raised."""
        if isinstance(error, Interrupted | StoreUnavailable):
            if self.superseded:  # not resumable: a relaunch would take the run back
                return Superseded(TAKEN_OVER.format(self.run.name))
            return BudgetReached(self.stop.over_budget) if self.stop.over_budget else error
        from_a_child = type(error).__module__.startswith(("torch._dynamo", "torch._inductor", "subprocess"))
        if from_a_child and (self.stop.reason or "").startswith("SIG"):  # the signal has hit the compiler too
            return Interrupted(self.stop.reason)
        return error

    def _end(self, ending: Event) -> None:
        with self._ending:
            if not self._log.last("end"):
                self._note_transfers()
                self.journal.append("end", **ending)

    def _keep_spare_journal(self) -> None:
        if self.run.store.remote and self._kind == ATTEMPTS:
            with suppress(OSError):
                self.spare.write(f"{self._folder}/{RECOVERED}", self.journal.unstored())

    def _note_transfers(self) -> None:
        if (transferred := self.run.store.transferred) != self._transferred:
            self._transferred = transferred
            self.journal.append("transfer", bytes=transferred, fetched=self.run.store.fetched)

    def _beat(self, ended: threading.Event) -> None:
        while not ended.wait(HEARTBEAT_S):
            self._note_transfers()
            events = self.journal.events
            if not events or clock.now() - events[-1]["time"] > HEARTBEAT_S / 2:
                self.journal.append("heartbeat")
            try:
                self.flush()
                self.store_away_since = None
                if self._kind == ATTEMPTS and asked_to_stop(self.run, self.number):
                    self.stop.request(STOP_COMMAND, Stopped)
            except Superseded:
                return
            except OSError as error:
                if not self.store_away_since:
                    log.warning("The journal cannot reach the store, and is kept until it can: %s", error)
                self.store_away_since = self.store_away_since or time.monotonic()
                self._keep_spare_journal()


def refuse_if_alive(run: Run, history: History) -> None:
    """An attempt without an end is alive if its journal grows. Its times prove nothing, since clocks differ."""
    if not history.attempts:
        return
    deadline = time.monotonic() + BEATS_UNTIL_DEAD * HEARTBEAT_S
    seen = latest = history.attempts[-1]
    while not (latest.last("end") or is_known_dead(process := latest.info["process"])) and time.monotonic() < deadline:
        if (latest.number, len(latest.events)) != (seen.number, len(seen.events)):
            busy = f"{run.name} is being trained by process {process['pid']} on {process['host']}"
            if this_job() and latest.info.get("job") == this_job():  # its last VM is still going down
                raise Interrupted(busy)
            raise UserError(
                f"{busy}, so it is left alone. `nanochat show {run.name} --follow` watches it, and "
                f"`nanochat stop {run.name}` makes it save and stop. For another run, give another --run-name."
            )
        time.sleep(HEARTBEAT_S / 6)
        latest = ((run.read() or history).attempts or [seen])[-1]


def spare_store(run_id: str) -> LocalStore:
    """What a remote store would not take is kept on this machine's disk, which helps only if the disk survives."""
    return LocalStore(home() / "spare" / run_id)


def recover_journals(run: Run, history: History) -> bool:
    """Store the ends of journals that earlier attempts could not, so that their cost counts. True if there were any."""
    spare, recovered = spare_store(history.record["id"]), False
    for attempt in history.attempts:
        key = f"{run.attempt_folder(attempt.number)}/{RECOVERED}"
        lines = spare.read(key) if (spare.root / key).exists() else b""
        # The first release kept the whole journal inside a spare checkpoint.
        for path in spare.root.glob(f"{run.folder}/checkpoints/attempt{attempt.number:04d}-*/journal.jsonl"):
            events = [event for _, event in parse_events(path.read_bytes()) if event]
            lines = format_events(events[len(attempt.events) :], len(attempt.events))
        if lines:
            run.store.write(key, lines)
            spare.remove(key)
            recovered = True
    return recovered


def attempt_info(started: float, execution: Execution, **more: Any) -> AttemptInfo:
    """What an attempt declares as it starts."""
    about = {"started": started, "execution": asdict(execution), "code": code_version(), "process": this_process()}
    return checked(about | {"job": this_job()} | more, AttemptInfo)
