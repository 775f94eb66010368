"""Validation text, less what a model or its ancestors have trained on."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from nanochat.data.cache import Progress
from nanochat.data.copies import Known, among, sparse_keys
from nanochat.data.corpus import CorpusSplit
from nanochat.data.holdout import Split, Trained
from nanochat.data.passages import passages_in, without
from nanochat.errors import UserError
from nanochat.store.storage import fingerprint


def trained_keys(split: Split) -> np.ndarray:
    """A passage of which only the start is trained on counts too, with a key that tells where it was cut."""
    whole, end = _divided_in(split)
    return np.concatenate([sparse_keys(passages_in(split.groups())), whole, whole ^ end])


class Unseen:
    """A `Split`. `names` are those of the texts that were trained on."""

    def __init__(self, split: Split, trained: Trained, names: list[str]) -> None:
        self._split, self._trained, self._names = split, trained, names
        self.identity = fingerprint(split.identity, names)
        self.by_position, self.missing_bytes, self.documents = split.by_position, split.missing_bytes, split.documents

    def fetch(self, progress: Progress) -> None:
        self._split.fetch(progress)
        if not any(map(any, self.groups())):
            raise UserError(
                "This model or an ancestor has trained on all of the validation text. Give other text as --val-data."
            )

    def groups(self, epoch: int = 0) -> Iterator[list[str]]:
        return (without(self._known, group) for group in self._split.groups(epoch))

    @cached_property
    def _known(self) -> Known:
        texts, (whole, end) = [self._trained.keys([name]) for name in self._names], _divided_in(self._split)
        # A held-out end may be too short to be known by its windows, so it goes by the passage that it was cut from.
        ends = [end[among(whole, keys) & ~among(whole ^ end, keys)] for keys in texts]
        return Known.trained_on(np.unique(np.concatenate(texts + ends)))


def _divided_in(split: Split) -> np.ndarray:
    """The keys of the passages whose ends are held out, and those of the ends."""
    divided = split.corpus.summary.get("divided", []) if isinstance(split, CorpusSplit) else []
    return np.array(divided, np.uint64).reshape(-1, 2).T
