"""Prepared data on the local disk, shared through a remote store so that a new machine repeats no work."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from nanochat.config import home
from nanochat.store.storage import LocalStore, Store, Worth, retry

MANIFEST = "manifest.json"
PATIENCE_S = 60
ALWAYS_SHARED_BYTES = 2**21  # a tokenizer

T = TypeVar("T")
log = logging.getLogger(__name__)


class Cache:
    """Entries are folders, whole once they hold a manifest."""

    def __init__(self, store: Store | None = None, attempt: str = "") -> None:
        """An attempt's processes give the same `attempt`, and so trust each other's checks, but no earlier one."""
        self.attempt = attempt
        self.local, self.shared = LocalStore(home()), store if store and store.remote else None
        self.store = store or self.local
        self._used: dict[str, float] = {}  # with the seconds that making each took here
        self._damaged_in_shared: set[str] = set()

    def names(self, folder: str) -> set[str]:
        shared = self.shared
        return {*self.local.folders(folder), *(retry(lambda: shared.folders(folder), PATIENCE_S) if shared else ())}

    def get(self, candidates: list[str], read: Callable[[Path], T], new: str, write: Callable[[Path], None]) -> T:
        """Read the first candidate that verifies, local ones first; failing that, write the entry `new`."""
        for store in filter(None, (self.local, self.shared)):
            for entry in candidates:
                if store is not self.local:
                    retry(lambda: self._download(store, entry), PATIENCE_S)  # noqa: B023
                if (self.local.root / entry / MANIFEST).exists():
                    try:
                        value = read(self.local.root / entry)
                    except (OSError, ValueError, KeyError) as error:
                        log.warning("%s/%s is damaged (%s), so it is made again.", store.uri, entry, error)
                        if store is not self.local:
                            self._damaged_in_shared.add(entry)
                    else:
                        self._used.setdefault(entry, 0.0)
                        return value
                self.local.delete(entry)
        began = time.monotonic()
        write(self.local.root / new)
        self._used[new] = time.monotonic() - began
        return read(self.local.root / new)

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
