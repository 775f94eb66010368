"""Conversations packed whole into padded rows, in the same store as pretraining's."""

import json
import logging
import random
import tempfile
from array import array
from bisect import bisect_right, insort
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache as once
from itertools import islice
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from nanochat.config import home, user_path
from nanochat.data import holdout, rows
from nanochat.data.cache import Cache, Progress, entry_name
from nanochat.data.chat import sets
from nanochat.data.chat.cleaning import Conversation
from nanochat.data.chat.sources import MIXTURE, ChatSource, OwnSource
from nanochat.data.holdout import (
    BY_CONTENT,
    BY_POSITION,
    HELD_OUT_ONE_IN,
    MOST_CONVERSATIONS,
    PUBLISHED,
    TRAIN,
    ChatKeys,
    Trained,
)
from nanochat.data.packing import BUFFER_DOCUMENTS, Document, Row, on_all_cores
from nanochat.data.prepare import Data, one_process_at_a_time
from nanochat.data.readers.tables import GROUP_DOCUMENTS
from nanochat.data.readers.text_file import Notes
from nanochat.data.rows import NOT_A_TARGET
from nanochat.errors import UserError
from nanochat.store.storage import LocalStore, fingerprint, json_bytes
from nanochat.text.conversation import render
from nanochat.text.tokenizer import Tokenizer

TALLY, KEYS = "tally.json", "keys.bin"
_NOTES = {
    "cut": "were cut to fit a row",
    "no reply": "were skipped: they have no reply to train on",
    "long prompt": "were skipped: no reply begins within a row",
    "malformed": "were skipped: their rows cannot be used",
}

Numbers: TypeAlias = "array[int]"  # of conversations in the spool
Marked = tuple[Conversation | None, int]  # with the side that its author gave it

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ChatData(Data):
    tally: dict[str, int]

    def describe(self) -> dict[str, Any]:
        counts = {f"conversations_{name.replace(' ', '_')}": self.tally.get(name, 0) for name in _NOTES}
        padding = 1 - self.train.source_tokens / self.train.tokens.size
        return {
            "conversations": self.train.documents,
            **counts,
            "rows": len(self.train.tokens),
            "padding": round(padding, 4),
            **self.identity(),
        }


def prepare_chat(
    source: ChatSource,
    tokenizer: Tokenizer,
    context: int,
    cache: Cache,
    progress: Progress,
    by_position: bool = False,
    seen: Sequence[str] = (),
) -> ChatData:
    """`seen` names the texts that the run's ancestors have trained on."""
    rule = PUBLISHED if not isinstance(source, OwnSource) else BY_POSITION if by_position else BY_CONTENT
    trained, notes = Trained(cache.store), Notes()
    known = [name for name in seen if rule == BY_CONTENT and trained.has(name)]
    entry = _entry(source, tokenizer, context, [rule, known] if rule == BY_CONTENT else [])
    with one_process_at_a_time(), tempfile.TemporaryFile(dir=home()) as file:
        spool = _Spool(file, tokenizer, context + 1, progress)
        splits = once(lambda: _splits(source, spool, notes, rule, trained.keys(known)))

        def split(name: str, seed: int) -> tuple[rows.Rows, dict[str, Any]]:
            def write(folder: Path) -> None:
                numbers = splits()[name]
                LocalStore(folder).write(TALLY, json_bytes({**spool.tally, "notes": notes.messages()}))
                LocalStore(folder).write(KEYS, np.unique(spool.keys[numbers]).astype("<u8").tobytes())
                spool.pack(numbers, seed, folder)

            def read(folder: Path) -> tuple[rows.Rows, dict[str, Any]]:
                return rows.open_rows(folder, None, cache.attempt), json.loads((folder / TALLY).read_bytes())

            versions = [f"{each}/{name}" for each in cache.versions(entry)]
            recorded = cache.get_recorded(versions, read, lambda found: found[0].sha256)
            return recorded or cache.get(f"{entry}/{name}", read, write)

        (train, counts), (validation, _) = split("train", source.settings.seed), split("validation", 0)
        name, keys = f"{rows_identity(source, train.sha256)}-{rule}", train.path.with_name(KEYS)
        if rule != PUBLISHED and keys.exists() and not trained.has(name):
            trained.keep(name, np.fromfile(keys, "<u8"))
    for note in counts.pop("notes", []):
        log.warning("%s", note)
    for name, note in _NOTES.items():
        if counts.get(name):
            log.warning("%s of %s conversations %s.", f"{counts[name]:,}", f"{counts['read']:,}", note)
    return ChatData(tokenizer, train, validation, counts, rule=rule)


def rows_identity(source: ChatSource, sha256: str) -> str:
    return fingerprint(source.identity, sha256)


def pack_whole(numbers: Iterable[int], lengths: Sequence[int], row_length: int) -> Iterator[list[int]]:
    """Each row's conversations: the longest that fits, until none does. None may be longer than a row."""
    arriving, waiting, length = iter(numbers), list[int](), lengths.__getitem__
    while True:
        placed, room = [], row_length
        while True:
            for number in islice(arriving, BUFFER_DOCUMENTS - len(waiting)):
                insort(waiting, number, key=length)
            if not (fitting := bisect_right(waiting, room, key=length)):
                break
            placed.append(waiting.pop(fitting - 1))
            room -= length(placed[-1])
        if not placed:
            return
        yield placed


class _Spool:
    """Tokenized conversations, on disk. Memory holds only their numbers and lengths, to shuffle and pack by."""

    def __init__(self, file: IO[bytes], tokenizer: Tokenizer, row_length: int, progress: Progress) -> None:
        self._file, self._tokenizer, self._row_length, self._progress = file, tokenizer, row_length, progress
        self._starts, self._lengths, self.tally = array("Q"), array("I"), Counter[str]()
        self._keys, self.said = array("Q"), array("B")  # as in `Marked`

    @property
    def keys(self) -> np.ndarray:
        return np.asarray(self._keys).reshape(-1, len(ChatKeys._fields))

    def add(self, conversations: Iterator[Marked], name: str, size: int) -> Numbers:
        """The numbers of those that can be trained on. `size` is about how many bytes they are read from."""
        first, sizes, done = len(self._lengths), self._tokenizer.token_bytes(), 0
        groups = iter(lambda: list(islice(conversations, GROUP_DOCUMENTS)), [])
        with closing(on_all_cores(self._tokenize, self._tokenizer, groups)) as tokenized:
            for group in tokenized:
                for tokens, outcome, keys, side in group:
                    self.tally.update(["read", outcome])
                    if outcome in ("whole", "cut"):
                        self._starts.append(self._file.tell())
                        self._lengths.append(len(tokens))
                        self._keys.extend(keys)
                        self.said.append(side)
                        self._file.write(tokens.data)
                        done += int(sizes[tokens % NOT_A_TARGET].sum())
                self._progress(f"tokenize {name}, MB", done // 10**6, max(size, done) // 10**6 + 1)
        self._progress(f"tokenize {name}, MB", 1, 1)
        return array("I", range(first, len(self._lengths)))

    def pack(self, numbers: Sequence[int], seed: int, folder: Path) -> None:
        placed, ends = array("I"), array("I", [0])
        for row in pack_whole(numbers, self._lengths, self._row_length):
            placed.extend(row)
            ends.append(len(placed))
        random.Random(seed).shuffle(order := array("I", range(len(ends) - 1)))  # packing sorts by length
        packed = (self._row(placed[ends[index] : ends[index + 1]]) for index in order)
        rows.write_rows(folder, packed, len(order), 2**32, len(numbers), "pack conversations", self._progress)

    def _row(self, numbers: Iterable[int]) -> Row:
        tokens, documents, at = np.full(self._row_length, self._tokenizer.bos | NOT_A_TARGET, np.uint32), [], 0
        for number in numbers:
            length = self._lengths[number]
            self._file.seek(self._starts[number])
            tokens[at : at + length] = np.frombuffer(self._file.read(length * tokens.itemsize), np.uint32)
            documents.append(Document(tokens[at : (at := at + length)], length))
        return Row(tokens, documents)

    def _tokenize(self, tokenizer: Tokenizer, group: list[Marked]) -> list[tuple[np.ndarray, str, Sequence[int], int]]:
        """Each one's tokens, what becomes of it, its keys and its side."""
        tokenized, most = list[tuple[np.ndarray, str, Sequence[int], int]](), self._row_length
        for found, side in group:
            ids, is_target = render(tokenizer, found.messages, most) if found else ([], [])
            if any(is_target[:most]):
                outcome = "cut" if len(ids) > most else "whole"
            else:
                outcome = "long prompt" if any(is_target) else "no reply" if found else "malformed"
            tokens = np.array(ids[:most], np.uint32)
            tokens[~np.array(is_target[:most], bool)] |= NOT_A_TARGET
            tokenized.append((tokens, outcome, found.keys if found else (), side))
        return tokenized


def _splits(source: ChatSource, spool: _Spool, notes: Notes, rule: str, seen: np.ndarray) -> dict[str, Sequence[int]]:
    if isinstance(source, OwnSource):
        train, validation = _split_own(source, spool, notes, rule, seen)
    else:
        train, validation = _split_mixture(source.settings.chat_sets, spool)
    tally = spool.tally
    if not (train and validation):
        skipped = "".join(f"; {tally[name]} {note}" for name, note in _NOTES.items() if tally[name] and name != "cut")
        raise UserError(
            f"Fewer than two of the {tally['read']} conversations in {source.location} can be trained on{skipped}. "
            "Add more."
        )
    random.Random(source.settings.seed).shuffle(train)
    return {"train": train, "validation": validation}


def _split_own(source: OwnSource, spool: _Spool, notes: Notes, rule: str, seen: np.ndarray) -> tuple[Numbers, Numbers]:
    numbers = spool.add(((found, side) for _, found, side in source.with_sides(notes)), "conversations", source.size)
    if rule == BY_POSITION or len(numbers) < 2:
        random.Random(0).shuffle(numbers)
        held_out = min(max(len(numbers) // HELD_OUT_ONE_IN, 1), MOST_CONVERSATIONS)
        return numbers[held_out:], numbers[:held_out]
    train, validation = holdout.split_conversations(source.location, spool.keys, np.asarray(spool.said), seen)
    return array("I", train.tolist()), array("I", validation.tolist())


def _split_mixture(mirror: str | None, spool: _Spool) -> tuple[Numbers, Numbers]:
    train, validation = array("I"), array("I")
    parts = [(name, split, 0) for name, split in sets.MIXTURE_VALIDATION] + list(sets.MIXTURE)
    found = [sets.set_files(name, split, mirror) for name, split, _ in parts]  # all, before any is tokenized
    for (name, _, times), files in zip(parts, found, strict=True):
        conversations = islice(sets.set_conversations(name, files), None if times else MOST_CONVERSATIONS)
        marked = ((Conversation(each) if each else None, TRAIN) for each in conversations)
        numbers = spool.add(marked, name[0], sum(file.size for file in files))
        (train if times else validation).extend(numbers * max(times, 1))
    return train, validation


def _entry(source: ChatSource, tokenizer: Tokenizer, context: int, split: list[object]) -> str:
    settings, copies = source.settings, None
    if settings.chat_sets and source.location == MIXTURE:
        copies = sorted((path.name, path.stat().st_size) for path in user_path(settings.chat_sets).rglob("*.parquet"))
    shaped_by = rows.FORMAT, source.identity, settings.encoding or copies, tokenizer.sha256, context, settings.seed
    own = [settings.skip_bad_rows, *split] if isinstance(source, OwnSource) else []
    return entry_name("chat-rows", fingerprint(*shaped_by, *own), __name__)
