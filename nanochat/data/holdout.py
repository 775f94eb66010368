"""What is held out is never trained on: the rule that gives each document or conversation its side."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from nanochat.data.cache import Progress
from nanochat.data.copies import among
from nanochat.errors import UserError
from nanochat.store.run import PATIENCE_S
from nanochat.store.storage import Store, retry

TRAIN, VALIDATION, TEST = range(3)  # test data is left out
HELD_OUT_ONE_IN = 20
HELD_OUT_SHARES = 0.01, 0.2  # outside these, the items are too few or too alike for one hash in 20 to serve
MOST_CONVERSATIONS = 2000  # that are held out
MOST_SHARING = 5  # a text that more conversations share is a stock phrase: a greeting, a system text or a reply

# How a run was split. BY_POSITION, which can train on what it holds out, is only for the runs that began with it.
BY_CONTENT, BY_POSITION, PUBLISHED = "content", "position", "published"
_PUBLISHED_SETS = ("climbmix", "fineweb-edu", "builtin", "mixture")

log = logging.getLogger(__name__)


class Split(Protocol):
    """The training text, or the validation text."""

    @property
    def identity(self) -> str:
        """Changes when the documents do. It is known without downloading."""

    def by_position(self) -> "Split":
        """As the runs that were split by position have it."""

    def missing_bytes(self) -> int:
        """About how much more of the disk `fetch` takes."""

    def fetch(self, progress: Progress) -> None:
        """Comes before the next two."""

    def documents(self) -> int: ...

    def groups(self, epoch: int = 0) -> Iterator[list[str]]:
        """One pass over the documents."""


class ChatKeys(NamedTuple):
    """The hashes that a conversation is known by."""

    first: int = 0  # prompt
    first_two: int = 0
    all_but_last: int = 0
    prompts: int = 0
    system: int = 0
    prompts_and_system: int = 0
    reply: int = 0  # the longest


def all_held_out(name: str) -> UserError:
    return UserError(f"All of {name} is also validation text, so there is nothing to train on. Give other --val-data.")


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


def sides_of_documents(
    name: str, hashes: np.ndarray, keys: np.ndarray, sizes: np.ndarray, said: np.ndarray, holds_out: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Each one's side, and whether it is (a copy of) a single document that is all but the whole text."""
    _, first, copies = np.unique(keys, return_index=True, return_inverse=True)
    np.minimum.at(least := hashes[first], copies, hashes)
    hashes = least[copies]  # so that retyped copies agree
    given = sides(name, hashes, sizes, said, holds_out)
    used = sizes * (given != TEST)
    is_too_little = used[given == VALIDATION].sum() < HELD_OUT_SHARES[0] * used.sum()
    if holds_out and is_too_little and VALIDATION not in said[given != TRAIN]:
        return given, (hashes == hashes[used.argmax()]) & (given != TEST)
    return given, np.zeros(len(given), bool)


def split_conversations(
    name: str, keys: np.ndarray, said: np.ndarray, seen: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The numbers to train and to validate on. Conversations that open with one prompt fall on one side."""
    columns = dict(zip(ChatKeys._fields, keys.T, strict=True))
    keys, replies = _deciding(columns), columns["reply"]
    given = sides(name, keys, np.ones(len(keys), int), said, most=MOST_CONVERSATIONS)
    held, is_seen = given == VALIDATION, among(keys, seen) | (among(replies, seen) & ~_is_stock(replies, keys))
    train, validation = (given == TRAIN) & ~np.isin(keys, keys[held]), held & ~is_seen
    if not (train.any() and held.any()):
        raise UserError(
            f"{name} needs different prompts to train and to validate on, since conversations that open alike fall "
            "on one side. Add some that open otherwise."
        )
    if not validation.any():
        raise UserError(
            f"An ancestor of this run has trained on every conversation that {name} would hold out. "
            "Put new conversations beside it, in a file named validation.jsonl, and give --data the folder."
        )
    if marked := int((given == TEST).sum()):
        log.info("%s conversations are left out, since their split marks them as test data.", f"{marked:,}")
    if copies := int((given == TRAIN).sum() - train.sum()):
        log.info("%s conversations are left out, since one for validation has the same prompt.", f"{copies:,}")
    return np.flatnonzero(train), np.flatnonzero(validation)


def _deciding(keys: dict[str, np.ndarray]) -> np.ndarray:
    """The key of each conversation's shortest opening that is no greeting."""
    whole = np.where(_is_stock(keys["system"], keys["first"]), keys["prompts"], keys["prompts_and_system"])
    ends = ~np.isin(keys["prompts"], keys["all_but_last"])  # a log may hold a chat once for each of its turns
    deciding = whole
    for opening in (keys["first_two"], keys["first"]):
        deciding = np.where(_is_stock(opening, whole, ends), deciding, opening)
    return deciding


def _is_stock(keys: np.ndarray, others: np.ndarray, counted: np.ndarray | slice = slice(None)) -> np.ndarray:
    """Which keys come with many different others."""
    pairs = np.unique(np.column_stack([keys, others])[counted], axis=0)
    found, counts = np.unique(pairs[:, 0], return_counts=True)
    return among(keys, found[counts > MOST_SHARING])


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
