"""What a sweep or a search has set out to train, and which worker has taken which run. Both are kept in the store."""

from dataclasses import dataclass
from typing import Any

import msgspec

from nanochat.errors import UserError
from nanochat.results.sweeps import SWEEPS
from nanochat.store.records import Process, Settings
from nanochat.store.run import PATIENCE_S
from nanochat.store.storage import Store, retry


@dataclass(frozen=True)
class Item:
    """One run."""

    name: str
    settings: Settings  # that tell it from the others
    flags: list[str]  # after the plan's
    code: str  # the hash of its source, if that is not the plan's
    commit: str
    flops: float


@dataclass(frozen=True)
class Search:
    space: dict[str, dict[str, Any]]  # for each setting: `choices`, or `low`, `high` and `log`
    preset: str | None
    given: Settings  # over the preset's
    trials: int
    seed: int  # that all trials share
    fresh_seeds: list[int]

    @property
    def run_count(self) -> int:
        return self.trials + 2 * len(self.fresh_seeds)


@dataclass(frozen=True)
class Plan:
    """One command's work. Running the command again makes a new one, under the same name."""

    name: str
    id: str
    flags: list[str]  # of every run
    items: list[Item]  # of a search, only its first trial
    code: str
    workers: int
    max_dollars: float | None  # of all the runs, over all commands
    max_dollars_per_run: float | None
    search: Search | None = None

    def write(self, store: Store) -> None:
        retry(lambda: store.write(_key(self.name, self.id), msgspec.json.encode(self)), PATIENCE_S)

    @classmethod
    def read(cls, store: Store, name: str, id: str) -> "Plan":
        try:
            return msgspec.json.decode(retry(lambda: store.read(_key(name, id)), PATIENCE_S), type=cls)
        except (FileNotFoundError, ValueError) as error:
            raise UserError(f"The plan of {name} cannot be read ({error}). Run its `sweep` or `tune` again.") from error


@dataclass(frozen=True)
class Claim:
    """A worker's word that it has taken a run; or, with an `outcome`, that it has let go of it."""

    item: Item
    plan: str
    worker: int
    process: Process
    time: float
    attempts: int  # that the run had by then
    step: int  # that it had saved by then
    max_dollars: float | None  # the run's share of the budget
    outcome: str = ""  # finished, paused, stopped, pruned or failed
    reason: str = ""


class Claims:
    """One numbered list for all workers. A conditional write lets only one of them add the next entry."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._folder, self._seen = store, f"{SWEEPS}/{name}/claims", list[Claim]()

    def read(self) -> list[Claim]:
        while True:
            try:
                data = retry(lambda: self._store.read(self._next_key()), PATIENCE_S)
                self._seen.append(msgspec.json.decode(data, type=Claim))
            except FileNotFoundError:
                return list(self._seen)
            except ValueError as error:
                raise UserError(f"{self._store.uri}/{self._next_key()} is damaged. Delete its folder.") from error

    def append(self, claim: Claim) -> bool:
        """False if another worker has added one since `read`."""
        return retry(lambda: self._store.create(self._next_key(), msgspec.json.encode(claim)), PATIENCE_S)

    def _next_key(self) -> str:
        return f"{self._folder}/{len(self._seen):06d}.json"


def _key(name: str, id: str) -> str:
    return f"{SWEEPS}/{name}/plans/{id}.json"
