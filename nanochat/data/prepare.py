"""Makes the tokenizer and the rows that a run needs, once, cached under a fingerprint of all that shaped them."""

import fcntl
import json
import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanochat import tokenizer as bpe
from nanochat.config import Experiment, home
from nanochat.data import packing, rows
from nanochat.data.cache import MANIFEST, Cache
from nanochat.data.rows import Rows
from nanochat.data.sources import GROUP_DOCUMENTS, Source, Split
from nanochat.plan import Plan
from nanochat.progress import Progress, no_progress
from nanochat.storage import LocalStore, fingerprint, json_bytes
from nanochat.tokenizer import Encoder, Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Data:
    tokenizer: Tokenizer
    train: Rows
    validation: Rows

    def identity(self) -> dict[str, str]:
        return {
            "tokenizer_sha256": self.tokenizer.sha256,
            "rows_sha256": self.train.sha256,
            "val_rows_sha256": self.validation.sha256,
        }

    def describe(self) -> dict[str, Any]:
        train = self.train
        return {
            "documents": train.documents,
            "tokens": train.source_tokens,
            "packed_tokens": train.tokens.size,
            "dropped_tokens": train.source_tokens - train.tokens.size,
            "rows": len(train.tokens),
            "val_rows": len(self.validation.tokens),
            "repeated_documents": train.repeated_documents,
            "epochs": round(train.documents / train.corpus_documents, 3),
            **self.identity(),
        }


def prepare(
    source: Source, experiment: Experiment, plan: Plan, progress: Progress = no_progress, cache: Cache | None = None
) -> Data:
    cache, context = cache or Cache(LocalStore(home())), experiment.max_seq_len
    with one_process_at_a_time():
        tokenizer = _tokenizer(cache, source.train, experiment.vocab_size, progress)
        train = _rows(cache, source.train, tokenizer, context, plan.tokens // context, "pack rows", progress)
    validation = prepare_validation(source, tokenizer, context, experiment.eval_tokens // context, progress, cache)
    if train.repeated_documents:
        log.warning(
            "This run repeats data: %s of its %s documents are from a later pass over the %s there are. "
            "To avoid that, add data (--num-data-shards) or shorten the run.",
            *(f"{count:,}" for count in (train.repeated_documents, train.documents, train.corpus_documents)),
        )
    return Data(tokenizer, train, validation)


def prepare_validation(
    source: Source, tokenizer: Encoder, context: int, count: int, progress: Progress, cache: Cache
) -> Rows:
    with one_process_at_a_time():
        return _rows(cache, source.validation, tokenizer, context, count, "pack validation", progress)


def _tokenizer(cache: Cache, split: Split, vocab_size: int, progress: Progress) -> Tokenizer:
    recipe = (bpe.FORMAT, bpe.SPLIT_PATTERN, bpe.SPECIAL_TOKENS, bpe.TRAINING_CHARS, bpe.TRAINING_CHARS_PER_DOCUMENT)
    entry = f"tokenizers/{fingerprint(split.identity, vocab_size, recipe)}"

    def documents() -> Iterator[str]:
        total, seen, chars = split.documents(), 0, 0
        for group in split.groups():
            yield from group
            seen += len(group)
            chars += sum(min(len(text), bpe.TRAINING_CHARS_PER_DOCUMENT) for text in group)
            progress("train tokenizer", min(100 * max(seen / total, chars / bpe.TRAINING_CHARS), 99), 100)

    def write(folder: Path) -> None:
        split.fetch(progress)
        tokenizer = Tokenizer.train(documents(), vocab_size)
        progress("train tokenizer", 100, 100)
        LocalStore(folder).write("tokenizer.json", tokenizer.to_json())
        LocalStore(folder).write(MANIFEST, json_bytes({"format": bpe.FORMAT, "sha256": tokenizer.sha256}))

    def read(folder: Path) -> Tokenizer:
        tokenizer = Tokenizer.from_json((folder / "tokenizer.json").read_bytes())
        if tokenizer.sha256 != json.loads((folder / MANIFEST).read_bytes())["sha256"]:
            raise ValueError("its checksum is wrong")
        return tokenizer

    return cache.get([entry], read, entry, write)


def _rows(
    cache: Cache, split: Split, tokenizer: Encoder, context: int, count: int, what: str, progress: Progress
) -> Rows:
    recipe = (rows.FORMAT, "crop", packing.BUFFER_DOCUMENTS, GROUP_DOCUMENTS)
    family = f"rows/{fingerprint(split.identity, tokenizer.sha256, context, recipe)}"
    long_enough = sorted(int(name) for name in cache.names(family) if name.isdigit() and int(name) >= count)

    def write(folder: Path) -> None:
        split.fetch(progress)
        with closing(packing.tokenize_forever(split.groups, tokenizer, context + 1)) as groups:
            packed = packing.pack_crop(groups, context + 1)
            rows.write_rows(folder, packed, count, tokenizer.vocab_size, split.documents(), what, progress)

    candidates = [f"{family}/{size}" for size in long_enough]
    return cache.get(candidates, lambda folder: rows.open_rows(folder, count), f"{family}/{count}", write)


@contextmanager
def one_process_at_a_time() -> Iterator[None]:
    lock = home() / "prepare.lock"
    lock.parent.mkdir(parents=True, exist_ok=True)
    with lock.open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.info("Waiting for another process that is preparing data.")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield
