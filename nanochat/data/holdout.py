"""What is held out is never trained on: the rule that gives each document or conversation its side."""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from nanochat.errors import UserError
from nanochat.store.run import PATIENCE_S
from nanochat.store.storage import Store, retry

TRAIN, VALIDATION, TEST = range(3)  # test data is left out
HELD_OUT_ONE_IN = 20
HELD_OUT_SHARES = 0.01, 0.2  # outside these, the items are too few or too alike for one hash in 20 to serve

# How a run was split. BY_POSITION, which can train on what it holds out, is only for the runs that began with it.
BY_CONTENT, BY_POSITION, PUBLISHED = "content", "position", "published"
_PUBLISHED_SETS = ("climbmix", "fineweb-edu", "builtin", "mixture")


def is_published(data: str, val_data: str | None) -> bool:
    return data in _PUBLISHED_SETS and val_data in (None, data)


def split_rule(experiment: Mapping[str, Any], data: Mapping[str, Any]) -> str:
    """Of a stored run, given what its journal or a checkpoint says of its data."""
    if "split" in data or "rows_sha256" not in data:
        return str(data.get("split", BY_CONTENT))
    return PUBLISHED if is_published(experiment["data"], experiment.get("val_data")) else BY_POSITION


def sides(
    name: str, hashes: np.ndarray, sizes: np.ndarray, said: np.ndarray, holds_out: bool = True, most: float = math.inf
) -> np.ndarray:
    """Each item's side. `said` is the one that its author gave it, or TRAIN. Items with one hash fall together."""
    if not (said == TRAIN).any():
        if len(np.unique(said)) > 1:
            raise UserError(f"{name} has only validation and test data, so there is nothing to train on. Add some.")
        said = np.full_like(said, TRAIN)  # the user has named this very split
    if not holds_out or (said == VALIDATION).any():
        return said if holds_out else np.where(said == TRAIN, TRAIN, TEST)
    free = said == TRAIN
    held, total = free & (hashes % HELD_OUT_ONE_IN == 0), int(sizes[free].sum())
    least, most = min(HELD_OUT_SHARES[0] * total, most / 2), min(HELD_OUT_SHARES[1] * total, most)
    if not least <= sizes[held].sum() <= most:
        held = free & np.isin(hashes, _first_hashes(hashes[free], sizes[free], least, most))
    return np.where(held, VALIDATION, said)


def _first_hashes(hashes: np.ndarray, sizes: np.ndarray, least: float, most: float) -> np.ndarray:
    """About a twentieth. Those that one in 20 would hold out come first, so that more data moves few across."""
    hashes, groups = np.unique(hashes, return_inverse=True)
    sizes, total = np.bincount(groups, sizes), sizes.sum()
    taken, size = np.zeros(len(hashes), bool), 0
    for index in np.argsort(hashes % HELD_OUT_ONE_IN, kind="stable"):
        if size < total / HELD_OUT_ONE_IN and size + sizes[index] <= most:
            taken[index], size = True, size + sizes[index]
    if size < least and sizes[smallest := np.where(taken, np.inf, sizes).argmin()] <= total / 2:
        taken[smallest] = True
    return hashes[taken]


class Trained:
    """The keys of the text that runs have trained on. They outlast those runs, for the sake of their descendants."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def has(self, name: str) -> bool:
        return "keys.bin" in self._files(name)

    def may_have_seen(self, name: str, validation: str) -> bool:
        """Whether that text is known, and was not kept clear of this one when it was split."""
        files = self._files(name)
        return "keys.bin" in files and f"without-{validation}" not in files

    def keep(self, name: str, keys: np.ndarray, without: str | None = None) -> None:
        data = np.unique(keys).astype("<u8").tobytes()
        if without:
            retry(lambda: self._store.write(f"trained/{name}/without-{without}", b""), PATIENCE_S)
        retry(lambda: self._store.write(f"trained/{name}/keys.bin", data), PATIENCE_S)

    def copy(self, name: str, other: "Trained") -> None:
        """From another store."""
        for file in sorted(other._files(name), key=lambda file: file == "keys.bin"):
            data = retry(partial(other._store.read, key := f"trained/{name}/{file}"), PATIENCE_S)
            retry(partial(self._store.write, key, data), PATIENCE_S)

    def _files(self, name: str) -> dict[str, int]:
        return retry(lambda: self._store.sizes(f"trained/{name}"), PATIENCE_S)

    def keys(self, names: Iterable[str]) -> np.ndarray:
        def read() -> bytes:
            return b"".join(self._store.read(f"trained/{name}/keys.bin") for name in names)

        return np.unique(np.frombuffer(retry(read, PATIENCE_S), "<u8"))
