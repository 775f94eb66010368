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
from typing import IO, Any

import numpy as np

from nanochat.config import home, user_path
from nanochat.data import chat_sets, rows
from nanochat.data.cache import Cache
from nanochat.data.chat_sources import MIXTURE, ChatSource, OwnSource
from nanochat.data.corpus import HELD_OUT_ONE_IN
from nanochat.data.loader import NOT_A_TARGET
from nanochat.data.packing import BUFFER_DOCUMENTS, Document, Row, on_all_cores
from nanochat.data.prepare import Data, one_process_at_a_time
from nanochat.data.progress import Progress
from nanochat.data.readers.tables import GROUP_DOCUMENTS
from nanochat.data.readers.text_file import Notes
from nanochat.errors import UserError
from nanochat.store.storage import LocalStore, fingerprint, json_bytes
from nanochat.text.conversation import Message, render
from nanochat.text.tokenizer import Tokenizer

MOST_HELD_OUT = 2000
TALLY = "tally.json"
_NOTES = {
    "cut": "were cut to fit a row",
    "no reply": "were skipped: they have no reply to train on",
    "long prompt": "were skipped: no reply begins within a row",
    "malformed": "were skipped: their rows cannot be used",
}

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


def prepare_chat(source: ChatSource, tokenizer: Tokenizer, context: int, cache: Cache, progress: Progress) -> ChatData:
    entry, notes = _entry(source, tokenizer, context, cache), Notes()
    with one_process_at_a_time(), tempfile.TemporaryFile(dir=home()) as file:
        spool = _Spool(file, tokenizer, context + 1, progress)
        splits = once(lambda: _splits(source, spool, notes))

        def split(name: str, seed: int) -> tuple[rows.Rows, dict[str, Any]]:
            def write(folder: Path) -> None:
                numbers = splits()[name]
                LocalStore(folder).write(TALLY, json_bytes({**spool.tally, "notes": notes.messages()}))
                spool.pack(numbers, seed, folder)

            def read(folder: Path) -> tuple[rows.Rows, dict[str, Any]]:
                return rows.open_rows(folder, None, cache.attempt), json.loads((folder / TALLY).read_bytes())

            return cache.get([f"{entry}/{name}"], read, f"{entry}/{name}", write)

        (train, counts), (validation, _) = split("train", source.settings.seed), split("validation", 0)
    for note in counts.pop("notes", []):
        log.warning("%s", note)
    for name, note in _NOTES.items():
        if counts.get(name):
            log.warning("%s of %s conversations %s.", f"{counts[name]:,}", f"{counts['read']:,}", note)
    return ChatData(tokenizer, train, validation, counts)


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

    def add(self, conversations: Iterator[list[Message] | None], name: str, size: int) -> "array[int]":
        """The numbers of those that can be trained on. `size` is about how many bytes they are read from."""
        first, sizes, done = len(self._lengths), self._tokenizer.token_bytes(), 0
        groups = iter(lambda: list(islice(conversations, GROUP_DOCUMENTS)), [])
        with closing(on_all_cores(self._tokenize, self._tokenizer, groups)) as tokenized:
            for tokens, lengths, tally in tokenized:
                self._starts.extend((self._file.tell() + tokens.itemsize * (np.cumsum(lengths) - lengths)).tolist())
                self._lengths.extend(lengths.tolist())
                self._file.write(tokens.data)
                self.tally.update(tally)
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

    def _tokenize(
        self, tokenizer: Tokenizer, group: list[list[Message] | None]
    ) -> tuple[np.ndarray, np.ndarray, Counter[str]]:
        ids, trained, lengths, tally = array("I"), bytearray(), [], Counter(read=len(group))
        for messages in group:
            own, is_target = render(tokenizer, messages) if messages else ([], [])
            if not any(kept := is_target[: self._row_length]):
                tally["long prompt" if any(is_target) else "no reply" if messages else "malformed"] += 1
                continue
            tally["cut"] += len(own) > self._row_length
            ids.fromlist(own[: self._row_length])
            trained.extend(kept)
            lengths.append(len(kept))
        tokens = np.frombuffer(ids, np.uint32)
        return np.where(np.frombuffer(trained, bool), tokens, tokens | NOT_A_TARGET), np.array(lengths, int), tally


def _splits(source: ChatSource, spool: _Spool, notes: Notes) -> dict[str, Sequence[int]]:
    train, validation, tally = array("I"), array("I"), spool.tally
    if isinstance(source, OwnSource):
        train = spool.add((messages for _, messages in source.conversations(notes)), "conversations", source.size)
        random.Random(0).shuffle(train)  # whatever the seed, the same are held out
        held_out = min(max(len(train) // HELD_OUT_ONE_IN, 1), MOST_HELD_OUT)
        train, validation = train[held_out:], train[:held_out]
    else:
        sets = [(name, split, 0) for name, split in chat_sets.MIXTURE_VALIDATION] + list(chat_sets.MIXTURE)
        found = [chat_sets.set_files(name, split, source.settings.chat_sets) for name, split, _ in sets]  # all, first
        for (name, _, times), files in zip(sets, found, strict=True):
            conversations = islice(chat_sets.set_conversations(name, files), None if times else MOST_HELD_OUT)
            numbers = spool.add(conversations, name[0], sum(file.size for file in files))
            (train if times else validation).extend(numbers * max(times, 1))
    if not (train and validation):
        skipped = "".join(f"; {tally[name]} {note}" for name, note in _NOTES.items() if tally[name] and name != "cut")
        raise UserError(
            f"Fewer than two of the {tally['read']} conversations in {source.location} can be trained on{skipped}. "
            "Add more."
        )
    random.Random(source.settings.seed).shuffle(train)
    return {"train": train, "validation": validation}


def _entry(source: ChatSource, tokenizer: Tokenizer, context: int, cache: Cache) -> str:
    """The first release's entry for a file is used only if that release read the file rightly."""
    settings, copies = source.settings, None
    if settings.chat_sets and source.location == MIXTURE:
        copies = sorted((path.name, path.stat().st_size) for path in user_path(settings.chat_sets).rglob("*.parquet"))
    shaped_by = rows.FORMAT, source.identity, settings.encoding or copies, tokenizer.sha256, context, settings.seed
    first = f"chat-rows/{fingerprint(*shaped_by)}"
    if not isinstance(source, OwnSource) or (cache.names(first) and source.has_only_the_first_forms()):
        return first
    return f"chat-rows/{fingerprint(*shaped_by, settings.skip_bad_rows)}"
