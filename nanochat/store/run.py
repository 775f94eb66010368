"""A run is a folder in a store: its settings, one journal per attempt, and checkpoints."""

import json
import logging
import re
import uuid
from collections import defaultdict
from dataclasses import asdict
from typing import Any, TypeVar

from nanochat.config import Execution
from nanochat.errors import UserError, require_format
from nanochat.stop import clock
from nanochat.store.history import AttemptLog, History
from nanochat.store.journal import Line, in_order, parse_events, storable
from nanochat.store.records import AttemptInfo, Billing, Price, Repricing, RunRecord, checked, sealed, unsealed
from nanochat.store.storage import Store, json_bytes, retry

RUNS, MODELS = "runs", "models"  # a store's folders: runs trained here, and other models that were evaluated
ATTEMPTS, EVALUATIONS = "attempts", "evaluations"  # a run's folders of journals
REMOVED = "removed-"  # the start of a file's name, which `rm` leaves to say what it took
PATIENCE_S = 20
FORMAT = 1  # of run.json, attempt.json and the journal's events

_TO_MEND = "Restore it. Each checkpoint's meta.json has a copy of run.json, under `record`."

T = TypeVar("T")
log = logging.getLogger(__name__)


class DamagedRecord(UserError):
    """A JSON file of a run that is not what was written."""


class Run:
    def __init__(self, store: Store, name: str, area: str = RUNS) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._=+-]{0,127}", name):
            raise UserError(
                f"{name!r} cannot name a run. Use up to 128 letters, digits and . _ = + -, "
                "starting with a letter or digit."
            )
        self.store, self.name, self.area, self.folder = store, name, area, f"{area}/{name}"
        self._segments: dict[str, tuple[int, list[Line]]] = {}  # each with the size at which it was read
        self._infos: dict[str, AttemptInfo] = {}

    def create(self, **settings: Any) -> bool:
        """Record a new run's settings. False if the run exists already."""
        record = {"format": FORMAT, "name": self.name, "id": uuid.uuid4().hex, "created": clock.now(), **settings}
        return self._create(f"{self.folder}/run.json", json_bytes(sealed(record)))

    def restore(self, record: RunRecord) -> None:
        self.store.write(f"{self.folder}/run.json", json_bytes(sealed(record)))

    def claim_attempt(self, kind: str = ATTEMPTS, /, **info: Any) -> int:
        """Take the next attempt number, which no other process can then get."""
        claim = json_bytes(sealed({"format": FORMAT, "id": uuid.uuid4().hex, **storable(info)}))
        taken = retry(lambda: self.store.folders(f"{self.folder}/{kind}"), PATIENCE_S)
        number = 1 + max((int(name) for name in taken if name.isdigit()), default=0)
        while not self._create(f"{self.attempt_folder(number, kind)}/attempt.json", claim):
            number += 1
        return number

    def has_attempt(self, number: int) -> bool:
        try:
            self.store.read(f"{self.attempt_folder(number)}/attempt.json")
        except FileNotFoundError:
            return False
        return True

    def attempt_folder(self, number: int, kind: str = ATTEMPTS) -> str:
        return f"{self.folder}/{kind}/{number:04d}"

    def read(self) -> History | None:
        """The run as it stands, or None if there is none. Reading again fetches only what has grown."""
        return retry(self._read, PATIENCE_S)

    def history(self) -> History:
        """Of a run that must exist. Damage is reported."""
        if history := self.read():
            for damage in history.damage:
                log.warning("In %s, %s.", self.name, damage)
            return history
        raise UserError(f"There is no run named {self.name!r} in {self.store.uri}. `nanochat runs` lists them.")

    def reprice(self, prices: dict[int, Price]) -> None:
        """Journals never change, so a correction is a file of its own, and later ones take precedence."""
        correction, number = json_bytes(sealed({"format": FORMAT, "time": clock.now(), "attempts": prices})), 1
        while not self._create(f"{self.folder}/prices/{number:04d}.json", correction):
            number += 1

    def _create(self, key: str, data: bytes) -> bool:
        return retry(lambda: self.store.create(key, data), PATIENCE_S)

    def _read(self) -> History | None:
        sizes, damage = dict(sorted(self.store.sizes(self.folder).items())), list[str]()
        repriced: dict[int, Price] = {}
        try:
            record = self._read_json(f"{self.folder}/run.json", RunRecord)
        except FileNotFoundError:
            if not sizes:
                return None
            raise DamagedRecord(f"{self.store.uri}/{self.folder}/run.json is missing. {_TO_MEND}") from None
        for name in (name for name in sizes if name.startswith("prices/")):
            try:
                prices = self._read_json(f"{self.folder}/{name}", Repricing)["attempts"]
                repriced |= {int(number): price for number, price in prices.items()}
            except (DamagedRecord, ValueError):
                damage.append(f"{name} is damaged, so its prices are not used")
        logs = [self._read_logs(kind, sizes, damage) for kind in (ATTEMPTS, EVALUATIONS)]
        removed = next((what for what in ("checkpoints", "optimizer") if f"{REMOVED}{what}.json" in sizes), None)
        return History(record, logs[0], logs[1], repriced, damage, removed)

    def _read_logs(self, kind: str, sizes: dict[str, int], damage: list[str]) -> list[AttemptLog]:
        folders, logs = defaultdict[int, dict[str, int]](dict), []
        for name, size in sizes.items():
            if match := re.fullmatch(rf"{kind}/(\d+)/(.+)", name):
                folders[int(match[1])][match[2]] = size
        for number, files in sorted(folders.items()):
            folder, where = self.attempt_folder(number, kind), f"{kind}/{number:04d}"
            events, lost = in_order(self._read_journal(folder, files), self.folder)
            if lost:
                damage.append(f"{lost:,} line(s) of the journal in {where} are damaged or missing")
            try:
                self._infos[folder] = self._infos.get(folder) or self._read_json(f"{folder}/attempt.json", AttemptInfo)
            except (DamagedRecord, FileNotFoundError):
                damage.append(f"{where}/attempt.json is damaged or missing, so that attempt's price is unknown")
            errors = [self.store.read(f"{folder}/{name}") for name in files if re.fullmatch(r"rank\d+\.txt", name)]
            info = self._infos.get(folder) or _unknown_attempt(events[0]["time"] if events else 0.0)
            logs.append(AttemptLog(number, info, events, [error.decode(errors="replace") for error in errors]))
        return logs

    def _read_journal(self, folder: str, files: dict[str, int]) -> list[Line]:
        lines = []
        for name in filter(re.compile(r"journal-\d+\.jsonl").fullmatch, files):
            if self._segments.get(key := f"{folder}/{name}", (None,))[0] != files[name]:
                self._segments[key] = files[name], parse_events(self.store.read(key))
            lines += self._segments[key][1]
        return lines

    def _read_json(self, key: str, record: type[T]) -> T:
        where = f"{self.store.uri}/{key}"
        try:
            value = dict(json.loads(self.store.read(key)))
            if type(value.get("format")) is not int:
                raise ValueError("it has no format")
            require_format(value["format"], FORMAT, where)
            return checked(unsealed(value), record)
        except (ValueError, TypeError, RecursionError) as error:
            raise DamagedRecord(f"{where} is damaged ({error}). {_TO_MEND}") from error


def _unknown_attempt(started: float) -> AttemptInfo:
    billing: Any = dict.fromkeys(Billing.__required_keys__) | {"nodes": 1, "price_per_gb": 0.0, "since": started}
    return {
        "started": started,
        "execution": asdict(Execution()),
        "code": {"version": "unknown", "sha256": "unknown"},
        "process": {"host": "unknown", "pid": 0, "pid_space": None},
        "billing": billing,
    }


def run_names(store: Store, area: str = RUNS) -> list[str]:
    return store.folders(area)
