"""A user's text, read once into a working copy: cut into passages, split for validation, and ready to shuffle.

Rows are a function of everything here. A change that moves any passage would keep stored runs from resuming.
"""

import json
import logging
import shutil
import zlib
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from nanochat.config import home
from nanochat.data import holdout
from nanochat.data.cache import MANIFEST, Cache, Progress, entry_name
from nanochat.data.copies import Known, RunningKey, among, key_of, sparse_keys
from nanochat.data.documents import Documents, Text
from nanochat.data.holdout import BY_CONTENT, HELD_OUT_ONE_IN, HELD_OUT_SHARES
from nanochat.data.readers.tables import GROUP_DOCUMENTS
from nanochat.data.readers.text_file import Notes
from nanochat.errors import UserError, require_format
from nanochat.store.storage import LocalStore, file_sha256, fingerprint, json_bytes

FORMAT = 1
TRAIN, VALIDATION = "train", "validation"
PASSAGE_CHARS = 2**16
PILES = 256  # only one is in memory at a time
SHORT_DOCUMENT_BYTES = 16
_END = b"\xff"  # of a passage; UTF-8 never has this byte
_FLUSH_BYTES = 2**23

_SPLITS = {holdout.TRAIN: TRAIN, holdout.VALIDATION: VALIDATION}

Passages = Iterator[tuple[int, str]]  # each after its side, or after its document's number

log = logging.getLogger(__name__)


class Split(Protocol):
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


class _Found:
    """A few bytes for each document that has been read."""

    def __init__(self) -> None:
        self.hashes, self.sizes, self.said = array("I"), array("Q"), array("B")
        self.keys = array("Q")  # of the whole document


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
            self.summary = Cache().get([self._entry], _verified, self._entry, lambda _: self._write(progress))
            report_reading(self.name, self.summary)

    def _write(self, progress: Progress) -> None:
        if self.held:
            self.held.fetch(progress)
        summary = self._deal(partial(self._at_first_sight, found := _Found()), found, progress)
        if (total := sum(found.sizes)) < HELD_OUT_ONE_IN:
            raise UserError(
                f"{self.name} has {'next to ' if total else ''}no text. Add documents, or check the column."
            )
        if not self.by_position and (self.holds_out or self.held):
            summary = self._drop_copies(self._by_content(summary, found, progress))
        elif self.holds_out and not HELD_OUT_SHARES[0] <= summary[f"{VALIDATION}_chars"] / total <= HELD_OUT_SHARES[1]:
            summary = self._deal(
                partial(_but_the_end, chars=total, divided=(keys := list[tuple[int, int]]())), _Found(), progress
            )
            summary["divided"] = keys
        hashes = {path.name: file_sha256(path) for path in self.folder.iterdir()}
        LocalStore(self.folder).write(MANIFEST, json_bytes({"format": FORMAT, "summary": summary, "sha256": hashes}))

    def _at_first_sight(self, found: _Found, texts: Passages) -> Passages:
        """Right for most text, which is then read only once."""
        for number, text in texts:
            code = zlib.crc32(text.encode()) if self.by_position else found.hashes[number]
            yield holdout.VALIDATION if self.holds_out and not code % HELD_OUT_ONE_IN else holdout.TRAIN, text

    def _by_content(self, dealt: dict[str, Any], found: _Found, progress: Progress) -> dict[str, Any]:
        hashes, sizes, said = map(np.asarray, (found.hashes, found.sizes, found.said))
        _, first, copies = np.unique(np.asarray(found.keys), return_index=True, return_inverse=True)
        np.minimum.at(least := hashes[first], copies, hashes)
        at_first_sight, hashes = (hashes % HELD_OUT_ONE_IN == 0) * self.holds_out, least[copies]  # retyped ones agree
        sides = holdout.sides(self.name, hashes, sizes, said, self.holds_out)
        single = np.zeros(len(sides), bool)  # one document that is all but the whole text, and its copies
        if self.holds_out and holdout.VALIDATION not in said[sides != holdout.TRAIN]:
            used = sizes * (sides != holdout.TEST)
            if used[sides == holdout.VALIDATION].sum() < HELD_OUT_SHARES[0] * used.sum():
                single = (hashes == hashes[used.argmax()]) & (sides != holdout.TEST)
        if not single.any() and np.array_equal(sides, at_first_sight):
            return dealt

        def assign(texts: Passages) -> Passages:
            for number, own in groupby(texts, itemgetter(0)):
                if single[number]:
                    if found.keys[number] not in done:  # another wrapping of it would end at another word
                        yield from _but_the_end(own, shortest, divided)
                    done.add(found.keys[number])
                elif sides[number] != holdout.TEST:
                    yield from ((int(sides[number]), text) for _, text in own)

        shortest, divided, done = int(sizes[single].min(initial=sizes.max())), list[tuple[int, int]](), set[int]()
        left_out = int((sides == holdout.TEST).sum())
        return self._deal(assign, _Found(), progress) | {"divided": divided, "marked": left_out}

    def _drop_copies(self, summary: dict[str, Any]) -> dict[str, Any]:
        """Take from the training piles whatever the validation text has too."""
        own = (_texts_in(pile) for pile in self.folder.glob(f"{VALIDATION}-*"))
        held, copies, gained = Known.held_out(passages_in(self.held.groups() if self.held else own)), 0, 0
        for pile in self.folder.glob(f"{TRAIN}-*"):
            remains = list(held.remains(texts := _texts_in(pile)))
            if (kept := list(chain.from_iterable(remains))) != texts:
                size = pile.stat().st_size - len(texts)
                size -= pile.write_bytes(b"".join(text.encode() + _END for text in kept)) - len(kept)
                summary[f"{TRAIN}_bytes"] -= size
                summary[f"{TRAIN}_chars"] -= sum(map(len, texts)) - sum(map(len, kept))
                copies += sum(pieces != [text] for pieces, text in zip(remains, texts, strict=True))
                gained += len(kept) - len(texts)
        if not summary[f"{TRAIN}_bytes"]:
            raise all_held_out(self.name)
        return summary | {"copies": copies, "passages_gained": gained}

    def _deal(self, assign: Callable[[Passages], Passages], found: _Found, progress: Progress) -> dict[str, Any]:
        """Spread the passages over the piles like cards, so that each pile samples the whole text."""
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        notes, waiting, waiting_bytes = Notes(), defaultdict[str, bytearray](bytearray), 0
        counts = {split: Counter(passages=0, bytes=0, chars=0) for split in (TRAIN, VALIDATION)}
        tally = Counter(documents=0, empty_documents=0)

        def flush() -> None:
            while waiting:
                pile, data = waiting.popitem()
                with (self.folder / pile).open("ab") as file:
                    file.write(data)

        megabytes = self.size // 10**6 + 1
        for side, text in assign(self._passages(found, tally, notes)):
            data, count = text.encode(), counts[split := _SPLITS[side]]
            waiting[f"{split}-{count['passages'] % PILES:03d}"] += data + _END
            count["passages"] += 1
            count["bytes"] += len(data)
            count["chars"] += len(text)
            if (waiting_bytes := waiting_bytes + len(data)) > _FLUSH_BYTES:
                flush()
                waiting_bytes = 0
                progress("read text, MB", min(counts[TRAIN]["bytes"] // 10**6, megabytes - 1), megabytes)
        flush()
        progress("read text, MB", megabytes, megabytes)
        sizes = {f"{split}_{name}": value for split, count in counts.items() for name, value in count.items()}
        return {**tally, **sizes, "notes": notes.messages()}

    def _passages(self, found: _Found, tally: Counter[str], notes: Notes) -> Passages:
        chars = 0
        with closing(self.read(notes, self.by_position)) as documents:
            for said, document in documents:
                passage, key = None, RunningKey()
                for index, passage in enumerate(passages(document)):
                    if self.most_chars and chars >= self.most_chars:
                        notes.add("Reading stopped at --num-data-shards", f"{chars:,} characters into {self.name}")
                        return
                    if index == 0:  # its first passage decides for a whole document, however long it grows
                        tally["documents"] += 1
                        found.hashes.append(zlib.crc32(passage.encode()))
                        found.sizes.append(0)
                        found.said.append(said)
                        found.keys.append(0)
                    chars += len(passage)
                    found.sizes[-1] += len(passage)
                    found.keys[-1] = key.after(passage)
                    yield len(found.sizes) - 1, passage
                tally["empty_documents"] += passage is None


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
        """In another order each epoch, and in the same whatever the run's seed."""
        order = np.random.RandomState(epoch)  # the one generator whose stream numpy never changes
        for pile in order.permutation(min(self.corpus.summary[f"{self.name}_passages"], PILES)):
            texts = _texts_in(self.corpus.folder / f"{self.name}-{pile:03d}")
            shuffled = order.permutation(len(texts)).tolist()
            for start in range(0, len(texts), GROUP_DOCUMENTS):
                yield [texts[index] for index in shuffled[start : start + GROUP_DOCUMENTS]]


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


def _texts_in(pile: Path) -> list[str]:
    return [text.decode() for text in pile.read_bytes().split(_END)[:-1]]


def passages_in(groups: Iterable[list[str]]) -> Iterator[str]:
    """A shard's documents are not yet cut, and must be known by the same keys as a file's."""
    return (passage for group in groups for text in group for passage in passages(text))


def without(known: Known, texts: list[str]) -> list[str]:
    """What remains of documents of any length. One that loses nothing stays as it is."""
    cut = [list(passages(text)) for text in texts]
    remains, kept = known.remains(chain.from_iterable(cut)), []
    for text, own in zip(texts, cut, strict=True):
        pieces = [piece for _ in own for piece in next(remains)]
        kept += [text] if pieces == own else pieces
    return kept


def _divided_in(split: Split) -> np.ndarray:
    """For each passage whose end is held out, its key and that of its end."""
    divided = split.corpus.summary.get("divided", []) if isinstance(split, CorpusSplit) else []
    return np.array(divided, np.uint64).reshape(-1, 2)


def trained_keys(split: Split) -> np.ndarray:
    """A passage of which only the start is trained on counts too, with a key that tells where it was cut."""
    whole, end = _divided_in(split).T
    return np.concatenate([sparse_keys(passages_in(split.groups())), whole, whole ^ end])


def trained_ends(split: Split, trained: np.ndarray) -> np.ndarray:
    """A held-out end may be too short to be known by its windows, so it goes by the passage that it was cut from."""
    whole, end = _divided_in(split).T
    return np.asarray(end[among(whole, trained) & ~among(whole ^ end, trained)])


def all_held_out(name: str) -> UserError:
    return UserError(f"All of {name} is also validation text, so there is nothing to train on. Give other --val-data.")


def passages(document: Text) -> Iterator[str]:
    """The document less any empty lines at its ends, in parts of bounded size. A blank one has none."""
    if isinstance(document, str):
        document = iter([document.replace("\r\n", "\n").replace("\r", "\n") if "\r" in document else document])
    rest, start = "", 0
    for chunk in document:
        rest = rest[start:] + chunk if rest else chunk.lstrip("\n")
        start = 0
        while len(rest) - start > PASSAGE_CHARS:
            end = _break_before(rest, start + PASSAGE_CHARS, PASSAGE_CHARS // 2)
            yield rest[start:end]
            start = end
    if (last := rest[start:].rstrip("\n")) and not last.isspace():
        yield last


def _break_before(text: str, end: int, within: int) -> int:
    """Between paragraphs, lines or words if it can be. A space belongs to the token that follows it."""
    for mark in ("\n\n", "\n", " "):
        if (position := text.rfind(mark, end - within, end)) >= 0:
            return position + len(mark.strip(" "))
    return end


def _but_the_end(texts: Passages, chars: int, divided: list[tuple[int, int]]) -> Passages:
    """Hold out the last twentieth of so many characters. `divided` gains the keys of a cut passage and its end."""
    left = chars - chars // HELD_OUT_ONE_IN
    for _, text in texts:
        cut = left
        if 0 < left < len(text):
            cut = _break_before(text, left, left // 100)
            divided.append((key_of(text), key_of(text[cut:])))
        yield from (each for each in ((holdout.TRAIN, text[:cut]), (holdout.VALIDATION, text[cut:])) if each[1])
        left = max(left - len(text), 0)


def _verified(folder: Path) -> dict[str, Any]:
    manifest = json.loads((folder / MANIFEST).read_bytes())
    require_format(manifest["format"], FORMAT, str(folder))
    if any(file_sha256(folder / name) != sha256 for name, sha256 in manifest["sha256"].items()):
        raise ValueError("a checksum is wrong")
    return dict(manifest["summary"])
