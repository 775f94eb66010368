"""Prepared data on the local disk, shared through a remote store so that a new machine repeats no work."""

import json
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from nanochat.config import home
from nanochat.errors import require_format
from nanochat.store.history import History
from nanochat.store.imports import reached_in
from nanochat.store.source import essence_sha256, own_source
from nanochat.store.storage import LocalStore, Store, Worth, json_bytes, retry

MANIFEST = "manifest.json"
PATIENCE_S = 60
ALWAYS_SHARED_BYTES = 2**21  # a tokenizer
_CODE_DIGITS = 8  # end an entry's name
# What these contribute to an entry is in its name by value, as a setting or a file's hash.
_NOT_MAKERS = (
    "nanochat/__init__.py",
    "nanochat/config.py",
    "nanochat/errors.py",
    "nanochat/plan.py",
    "nanochat/stop.py",
    "nanochat/store/",
)

Progress = Callable[[str, float, float], None]  # how long work reports: what, done, total
T = TypeVar("T")
log = logging.getLogger(__name__)


def no_progress(what: str, done: float, total: float) -> None:
    """For callers that show none."""


def entry_name(kind: str, inputs: str, maker: str) -> str:
    """After the fingerprint of its inputs, and the code of the module that makes it."""
    return f"{kind}/{inputs[:-_CODE_DIGITS]}{_code_of(maker)}"


@cache
def _code_of(module: str) -> str:
    """With all that it imports, so that a new file counts too."""
    files = {name: data for name, data in own_source().items() if not name.startswith(_NOT_MAKERS)}
    return essence_sha256(reached_in(files, [f"{module.replace('.', '/')}.py"]))[:_CODE_DIGITS]


def write_manifest(folder: Path, version: int, **fields: Any) -> None:
    LocalStore(folder).write(MANIFEST, json_bytes({"format": version, **fields}))


def read_manifest(folder: Path, version: int) -> dict[str, Any]:
    manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
    require_format(manifest["format"], version, str(folder))
    return manifest


def recorded_data(history: History) -> Mapping[str, Any]:
    """What a run's newest weights were trained on. One that has not saved starts afresh."""
    saved = [each for each in history.attempts if each.last("checkpoint") or each.last("resume")]
    return (saved[-1].last("data") if saved else None) or {}


class Cache:
    """Entries are folders, whole once they hold a manifest."""

    def __init__(self, store: Store | None = None, attempt: str = "", recorded: Mapping[str, Any] = {}) -> None:
        """An attempt's processes give the same `attempt`, and so trust each other's checks, but no earlier one.

        `recorded` is what a stored run says of its data, if that very data is wanted.
        """
        self.attempt, self._recorded = attempt, {value for key, value in recorded.items() if key.endswith("sha256")}
        self.local, self.shared = LocalStore(home()), store if store and store.remote else None
        self.store = store or self.local
        self._used: dict[str, float] = {}  # with the seconds that making each took here
        self._damaged_in_shared: set[str] = set()

    def names(self, folder: str) -> set[str]:
        shared = self.shared
        return {*self.local.folders(folder), *(retry(lambda: shared.folders(folder), PATIENCE_S) if shared else ())}

    def versions(self, entry: str) -> list[str]:
        """It, and where a run's recorded data is wanted, the entries that other code made of the same inputs."""
        kind = entry.partition("/")[0]
        others = {f"{kind}/{name}" for name in self.names(kind)} - {entry} if self._recorded else ()
        return [entry, *sorted(other for other in others if other.startswith(entry[:-_CODE_DIGITS]))]

    def get_recorded(self, candidates: list[str], read: Callable[[Path], T], sha256: Callable[[T], str]) -> T | None:
        for entry, value in self._whole(candidates, read) if self._recorded else ():
            if sha256(value) in self._recorded:
                self._used.setdefault(entry, 0.0)
                return value
        return None

    def get(
        self, new: str, read: Callable[[Path], T], write: Callable[[Path], None], candidates: list[str] | None = None
    ) -> T:
        """Read the first candidate that verifies, by default `new`; failing that, write `new`."""
        for entry, value in self._whole([new] if candidates is None else candidates, read):
            self._used.setdefault(entry, 0.0)
            return value
        began = time.monotonic()
        write(self.local.root / new)
        self._used[new] = time.monotonic() - began
        return read(self.local.root / new)

    def _whole(self, candidates: list[str], read: Callable[[Path], T]) -> Iterator[tuple[str, T]]:
        """Those that verify, local ones first. The others are deleted."""
        for store in filter(None, (self.local, self.shared)):
            for entry in candidates:
                if store is not self.local and not (self.local.root / entry / MANIFEST).exists():
                    retry(lambda: self._download(store, entry), PATIENCE_S)  # noqa: B023
                if (self.local.root / entry / MANIFEST).exists():
                    try:
                        value = read(self.local.root / entry)
                    except (OSError, ValueError, KeyError) as error:
                        log.warning("%s/%s is damaged (%s), so it is made again.", store.uri, entry, error)
                        if store is not self.local:
                            self._damaged_in_shared.add(entry)
                    else:
                        yield entry, value
                        continue
                self.local.delete(entry)

    def share(self, worth: Worth = lambda size, seconds: True) -> None:
        """Give the shared store the entries in use that it lacks."""
        if shared := self.shared:
            retry(lambda: self._upload(shared, worth), PATIENCE_S)

    def _download(self, store: Store, entry: str) -> None:
        if MANIFEST in (sizes := store.sizes(entry)):
            log.info("Fetching %s/%s (%.0f MB).", store.uri, entry, sum(sizes.values()) / 1e6)
            for name in _manifest_last(sizes):
                store.download(f"{entry}/{name}", self.local.root / entry / name)

    def _upload(self, store: Store, worth: Worth) -> None:
        while self._damaged_in_shared:
            store.delete(self._damaged_in_shared.pop())
        for entry, seconds in self._used.items():
            if MANIFEST in store.sizes(entry):
                continue
            size = sum((sizes := self.local.sizes(entry)).values())
            if size > ALWAYS_SHARED_BYTES and not worth(size, seconds):
                log.info("%s (%.0f MB) is not uploaded, since making it again costs less.", entry, size / 1e6)
                continue
            for name in _manifest_last(sizes):
                store.upload(f"{entry}/{name}", self.local.root / entry / name)
            store.abandon_uploads(entry)


def _manifest_last(sizes: dict[str, int]) -> list[str]:
    return sorted((name for name in sizes if "/" not in name), key=lambda name: name == MANIFEST)
