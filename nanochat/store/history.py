"""All that is known of a run. Every view is computed from this."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from nanochat.store.records import AttemptInfo, Event, Price, RunRecord


@dataclass
class AttemptLog:
    """One process's work on a run: what it declared at the start, and its journal, which may still be growing."""

    number: int
    info: AttemptInfo
    events: list[Event]
    rank_errors: list[str] = field(default_factory=list)  # the tracebacks of ranks other than the leader

    def __post_init__(self) -> None:
        self._by_type, self._indexed, self._indexing = defaultdict[str, list[Event]](list), 0, threading.Lock()

    def of(self, kind: str) -> list[Event]:
        """Its events of one type, at a cost that follows what is new since the last call."""
        with self._indexing:
            for event in self.events[self._indexed :]:
                self._by_type[event["type"]].append(event)
                self._indexed += 1
            return self._by_type[kind]

    def last(self, kind: str) -> Event | None:
        return events[-1] if (events := self.of(kind)) else None

    @property
    def was_refused(self) -> bool:
        """It ended in a message to the user before its first step. Every other failure leaves a traceback."""
        end = self.last("end") or Event()
        is_bare = end.get("status") == "failed" and "traceback" not in end and not self.of("step")
        return is_bare and "training_sha256" in self.info["code"]  # the first release kept no tracebacks


@dataclass(frozen=True)
class History:
    record: RunRecord
    attempts: list[AttemptLog]
    evaluations: list[AttemptLog]  # by `nanochat eval`; they change neither status nor cost
    repriced: dict[int, Price]  # by attempt: what replaces its own billing
    damage: list[str] = field(default_factory=list)  # what was passed over in reading
    removed: str | None = None  # by `nanochat rm`: checkpoints or optimizer

    def results(self, kind: str) -> Iterator[Event]:
        """From training and from later evaluations."""
        return (event for log in self.attempts + self.evaluations for event in log.of(kind))

    def events(self, kind: str) -> Iterator[Event]:
        return (event for attempt in self.attempts for event in attempt.of(kind))

    def standing(self) -> list[AttemptLog]:
        """The attempts that say where the run stands. A refusal changes nothing."""
        return [each for each in self.attempts if not each.was_refused] or self.attempts

    def latest(self, *kinds: str) -> Event:
        """The last event of these kinds in training, and of the first kind that its attempt has; empty if none."""
        events = (attempt.last(kind) for attempt in reversed(self.standing()) for kind in kinds)
        return next(filter(None, events), Event())

    def saved(self) -> Event:
        return self.latest("checkpoint", "resume")

    def last_to_save(self) -> AttemptLog:
        """The attempt whose code made the newest weights; or else the last."""
        return next((each for each in reversed(self.attempts) if each.last("checkpoint")), self.attempts[-1])

    def kept_every(self) -> set[int]:
        """A checkpoint that one attempt was told to keep is kept by those that follow."""
        return {every for each in self.attempts if (every := each.info["execution"].get("keep_every", 0)) > 0}

    def keeps(self, step: int) -> bool:
        return any(step % every == 0 for every in self.kept_every())

    @property
    def first_step(self) -> int:
        return int(self.record["experiment"].get("first_step", 0))

    @property
    def finished(self) -> bool:
        return any(event["status"] == "finished" for event in self.events("end"))
