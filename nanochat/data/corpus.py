"""A user's text, read into a working copy and split for validation.

Rows are a function of everything here. A change that moves any passage would keep stored runs from resuming.
"""

import logging
import shutil
import zlib
from array import array
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from nanochat.config import home
from nanochat.data import holdout, piles
from nanochat.data.cache import MANIFEST, Cache, Progress, entry_name, read_manifest, write_manifest
from nanochat.data.copies import Known, RunningKey, key_of
from nanochat.data.documents import Documents
from nanochat.data.holdout import BY_CONTENT, HELD_OUT_ONE_IN, HELD_OUT_SHARES, Split, all_held_out
from nanochat.data.passages import break_before, passages, passages_in
from nanochat.data.piles import TRAIN, VALIDATION
from nanochat.data.readers.text_file import Notes
from nanochat.errors import UserError
from nanochat.store.storage import file_sha256, fingerprint

FORMAT = 1
SHORT_DOCUMENT_BYTES = 16

Numbered = Iterator[tuple[int, str]]  # passages, each after its document's number
Assigned = Iterator[tuple[str, str]]  # passages, each after its split

log = logging.getLogger(__name__)


@dataclass
class Corpus:
    name: str
    content: str  # a fingerprint of the files
    read: Callable[[Notes, bool], Documents]  # literally, if it is split by position
    size: int  # in bytes, roughly
    most_chars: int | None
    holds_out: bool
    held: Split | None = None  # the validation text, where that comes from elsewhere
    by_position: bool = False
    summary: dict[str, Any] = field(default_factory=dict, init=False)  # once fetched

    def __post_init__(self) -> None:
        self.size = min(self.size, self.most_chars or self.size)
        rule = [] if self.by_position else [BY_CONTENT, self.held and self.held.identity]
        self.identity = fingerprint(self.content, self.most_chars, self.holds_out, *rule)

    @property
    def folder(self) -> Path:
        return home() / self._entry

    @property
    def _entry(self) -> str:
        if self.by_position:  # only stored runs and their branches use it, and they want the text as it was read then
            return f"corpora/{self.identity}"
        return entry_name("corpora", self.identity, "nanochat.data.sources")  # which gives it `read`

    def fetch(self, progress: Progress) -> None:
        if not self.summary:
            self.summary = Cache().get(self._entry, _verified, lambda _: self._write(progress))
            report_reading(self.name, self.summary)

    def _write(self, progress: Progress) -> None:
        if self.held:
            self.held.fetch(progress)
        first = _Pass(self, progress)
        summary = first.deal(first.by_hash())  # which is right for most text, so that is read only once
        if (chars := sum(first.sizes)) < HELD_OUT_ONE_IN:
            raise UserError(
                f"{self.name} has {'next to ' if chars else ''}no text. Add documents, or check the column."
            )
        if not self.by_position and (self.holds_out or self.held):
            summary = self._by_content(first, progress) or summary
            summary |= self._cut_out_copies()
        elif self.holds_out and not HELD_OUT_SHARES[0] <= summary["validation_chars"] / chars <= HELD_OUT_SHARES[1]:
            second = _Pass(self, progress)
            summary = second.deal(second.but_the_end(second.passages(), chars))
        hashes = {path.name: file_sha256(path) for path in self.folder.iterdir()}
        write_manifest(self.folder, FORMAT, summary=summary, sha256=hashes)

    def _by_content(self, first: "_Pass", progress: Progress) -> dict[str, Any] | None:
        """Deal again, if the whole text puts any document on another side than its own hash did."""
        hashes, keys, sizes, said = map(np.asarray, (first.hashes, first.keys, first.sizes, first.said))
        sides, single = holdout.sides_of_documents(self.name, hashes, keys, sizes, said, self.holds_out)
        if not single.any() and np.array_equal(sides, (hashes % HELD_OUT_ONE_IN == 0) * self.holds_out):
            return None
        second = _Pass(self, progress)
        return second.deal(second.by_side(sides, single, first)) | {"marked": int((sides == holdout.TEST).sum())}

    def _cut_out_copies(self) -> dict[str, int]:
        own = map(piles.texts_in, self.folder.glob(f"{VALIDATION}-*"))
        sizes = piles.cut_out(self.folder, Known.held_out(passages_in(self.held.groups() if self.held else own)))
        if not sizes["train_bytes"]:
            raise all_held_out(self.name)
        return sizes


class _Pass:
    """One reading of the text into piles. It keeps a few bytes for each document."""

    def __init__(self, corpus: Corpus, progress: Progress) -> None:
        self._corpus, self._progress, self._notes, self._empty = corpus, progress, Notes(), 0
        self.hashes, self.keys = array("I"), array("Q")  # of the first passage, and of the whole
        self.sizes, self.said = array("Q"), array("B")  # in characters; the side that its author gave it
        self._divided: list[tuple[int, int]] = []  # the keys of each passage whose end is held out, and of that end

    def deal(self, assigned: Assigned) -> dict[str, Any]:
        folder, megabytes = self._corpus.folder, self._corpus.size // 10**6 + 1
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        sizes = piles.deal(
            folder, assigned, lambda done: self._progress("read text, MB", min(done // 10**6, megabytes - 1), megabytes)
        )
        self._progress("read text, MB", megabytes, megabytes)
        read = {"documents": len(self.sizes), "empty_documents": self._empty, "notes": self._notes.messages()}
        return read | sizes | {"divided": self._divided}

    def passages(self) -> Numbered:
        corpus, chars = self._corpus, 0
        with closing(corpus.read(self._notes, corpus.by_position)) as documents:
            for said, document in documents:
                passage, key = None, RunningKey()
                for index, passage in enumerate(passages(document)):
                    if corpus.most_chars and chars >= corpus.most_chars:
                        where = f"{chars:,} characters into {corpus.name}"
                        self._notes.add("Reading stopped at --num-data-shards", where)
                        return
                    if index == 0:  # its first passage decides for a whole document, however long it grows
                        self.hashes.append(zlib.crc32(passage.encode()))
                        self.sizes.append(0)
                        self.said.append(said)
                        self.keys.append(0)
                    chars += len(passage)
                    self.sizes[-1] += len(passage)
                    self.keys[-1] = key.after(passage)
                    yield len(self.sizes) - 1, passage
                self._empty += passage is None

    def by_hash(self) -> Assigned:
        for number, text in self.passages():
            code = zlib.crc32(text.encode()) if self._corpus.by_position else self.hashes[number]
            yield VALIDATION if self._corpus.holds_out and not code % HELD_OUT_ONE_IN else TRAIN, text

    def by_side(self, sides: np.ndarray, single: np.ndarray, first: "_Pass") -> Assigned:
        """As `holdout.sides_of_documents` has decided, from the first pass."""
        shortest, done = min((first.sizes[number] for number in np.flatnonzero(single)), default=0), set[int]()
        for number, own in groupby(self.passages(), itemgetter(0)):
            if single[number]:
                if first.keys[number] not in done:  # another wrapping of it would end at another word
                    yield from self.but_the_end(own, shortest)
                done.add(first.keys[number])
            elif sides[number] != holdout.TEST:
                yield from ((TRAIN if sides[number] == holdout.TRAIN else VALIDATION, text) for _, text in own)

    def but_the_end(self, texts: Numbered, chars: int) -> Assigned:
        """Hold out the last twentieth of so many characters."""
        left = chars - chars // HELD_OUT_ONE_IN
        for _, text in texts:
            cut = left
            if 0 < left < len(text):
                cut = break_before(text, left, left // 100)
                self._divided.append((key_of(text), key_of(text[cut:])))
            yield from (each for each in ((TRAIN, text[:cut]), (VALIDATION, text[cut:])) if each[1])
            left = max(left - len(text), 0)


@dataclass(frozen=True)
class CorpusSplit:
    corpus: Corpus
    name: str

    @property
    def identity(self) -> str:
        return fingerprint(self.corpus.identity, self.name)

    def by_position(self) -> "CorpusSplit":
        return replace(self, corpus=replace(self.corpus, held=None, by_position=True))

    def missing_bytes(self) -> int:
        return 0 if self.name == VALIDATION or (self.corpus.folder / MANIFEST).exists() else self.corpus.size

    def fetch(self, progress: Progress) -> None:
        self.corpus.fetch(progress)

    def documents(self) -> int:
        change = self.corpus.summary.get("passages_gained", 0) if self.name == TRAIN else 0
        return int(self.corpus.summary[f"{self.name}_passages"] + change)

    def groups(self, epoch: int = 0) -> Iterator[list[str]]:
        return piles.shuffled(self.corpus.folder, self.name, self.corpus.summary[f"{self.name}_passages"], epoch)


def report_reading(name: str, summary: dict[str, Any]) -> None:
    for note in summary["notes"]:
        log.warning("%s", note)
    documents, empty = summary["documents"], summary["empty_documents"]
    if empty:
        log.warning(
            "Skipped as null or empty: %s of the %s documents in %s.", f"{empty:,}", f"{documents + empty:,}", name
        )
    if marked := summary.get("marked"):
        log.info("%s documents of %s are left out, since their split marks them as held out.", f"{marked:,}", name)
    if copies := summary.get("copies"):
        log.info("%s documents of %s lose the text that the validation text has too.", f"{copies:,}", name)
    if (mean := (summary["train_bytes"] + summary["validation_bytes"]) / documents) < SHORT_DOCUMENT_BYTES:
        log.warning("The documents in %s have %.0f bytes each. If the column is wrong, give --text-column.", name, mean)


def _verified(folder: Path) -> dict[str, Any]:
    manifest = read_manifest(folder, FORMAT)
    if any(file_sha256(folder / name) != sha256 for name, sha256 in manifest["sha256"].items()):
        raise ValueError("a checksum is wrong")
    return dict(manifest["summary"])
