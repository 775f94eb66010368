"""A run is a folder in a store: its settings, one journal per attempt, and checkpoints."""

import json
import re
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nanochat.errors import UserError, require_format
from nanochat.journal import Event, parse_events
from nanochat.storage import Store, json_bytes

FORMAT = 1  # of run.json, attempt.json and the journal's events


@dataclass(frozen=True)
class AttemptLog:
    """One process's work on a run: what it declared at the start, and its journal."""

    number: int
    info: dict[str, Any]
    events: list[Event]

    def last(self, kind: str) -> Event | None:
        return next((event for event in reversed(self.events) if event["type"] == kind), None)


@dataclass(frozen=True)
class History:
    """All that is known of a run. Every view is computed from this."""

    record: dict[str, Any]
    attempts: list[AttemptLog]

    def events(self, kind: str) -> Iterator[Event]:
        return (event for attempt in self.attempts for event in attempt.events if event["type"] == kind)

    def last(self, kind: str) -> Event | None:
        return next((event for attempt in reversed(self.attempts) if (event := attempt.last(kind))), None)

    @property
    def finished(self) -> bool:
        return any(event["status"] == "finished" for event in self.events("end"))


class Run:
    def __init__(self, store: Store, name: str) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._=+-]{0,127}", name):
            raise UserError(
                f"{name!r} cannot name a run. Use up to 128 letters, digits and . _ = + -, "
                "starting with a letter or digit."
            )
        self.store, self.name, self.folder = store, name, f"runs/{name}"
        self._segments: dict[str, tuple[int, list[Event]]] = {}
        self._attempt_infos: dict[int, dict[str, Any]] = {}

    def create(self, **settings: Any) -> bool:
        """Record a new run's settings. False if the run exists already."""
        record = {"format": FORMAT, "name": self.name, "id": uuid.uuid4().hex, "created": time.time(), **settings}
        return self.store.create(f"{self.folder}/run.json", json_bytes(record))

    def claim_attempt(self, **info: Any) -> int:
        """Take the next attempt number, which no other process can then get."""
        claim = json_bytes({"format": FORMAT, "id": uuid.uuid4().hex, **info})
        number = self.latest_attempt() + 1
        while not self.store.create(f"{self.attempt_folder(number)}/attempt.json", claim):
            number += 1
        return number

    def latest_attempt(self) -> int:
        return max((int(name) for name in self.store.folders(f"{self.folder}/attempts") if name.isdigit()), default=0)

    def has_attempt(self, number: int) -> bool:
        try:
            self.store.read(f"{self.attempt_folder(number)}/attempt.json")
        except FileNotFoundError:
            return False
        return True

    def attempt_folder(self, number: int) -> str:
        return f"{self.folder}/attempts/{number:04d}"

    def read(self) -> History | None:
        """The run as it stands, or None if there is none. Reading again fetches only what has grown."""
        try:
            record = self._read_json(f"{self.folder}/run.json")
        except FileNotFoundError:
            return None
        attempts: dict[int, AttemptLog] = {}
        for name, size in sorted(self.store.sizes(f"{self.folder}/attempts").items()):
            key = f"{self.folder}/attempts/{name}"
            if match := re.fullmatch(r"(\d+)/attempt\.json", name):
                number = int(match[1])
                if number not in self._attempt_infos:
                    self._attempt_infos[number] = self._read_json(key)
                attempts[number] = AttemptLog(number, self._attempt_infos[number], [])
            elif (match := re.fullmatch(r"(\d+)/journal-\d+\.jsonl", name)) and int(match[1]) in attempts:
                if key not in self._segments or self._segments[key][0] != size:
                    self._segments[key] = size, parse_events(self.store.read(key))
                attempts[int(match[1])].events.extend(self._segments[key][1])
        return History(record, [attempts[number] for number in sorted(attempts)])

    def history(self) -> History:
        if history := self.read():
            return history
        raise UserError(f"There is no run named {self.name!r} in {self.store.uri}. `nanochat runs` lists them.")

    def _read_json(self, key: str) -> dict[str, Any]:
        where = f"{self.store.uri}/{key}"
        try:
            value = dict(json.loads(self.store.read(key)))
        except (ValueError, TypeError) as error:
            raise UserError(f"{where} is damaged ({error}). Restore it, or use another run name.") from error
        require_format(value.get("format"), FORMAT, where)
        return value


def run_names(store: Store) -> list[str]:
    return store.folders("runs")
