"""Makes the tokenizer and the rows that a run needs, once, cached under a fingerprint of all that shaped them."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from nanochat.config import Experiment, home
from nanochat.data import corpus, packing, rows
from nanochat.data.cache import MANIFEST, Cache, Progress, entry_name, no_progress, read_manifest, write_manifest
from nanochat.data.corpus import CorpusSplit
from nanochat.data.holdout import BY_CONTENT, Split, Trained
from nanochat.data.readers.tables import GROUP_DOCUMENTS
from nanochat.data.rows import Rows
from nanochat.data.shards import Shards
from nanochat.data.sources import Source, is_local
from nanochat.data.unseen import Unseen, trained_keys
from nanochat.errors import UserError
from nanochat.plan import Plan
from nanochat.store.storage import LocalStore, Store, fingerprint, locked
from nanochat.text import tokenizer as bpe
from nanochat.text.tokenizer import Encoder, Tokenizer

USEFUL_EPOCHS = 4  # repeats are nearly as good as new text up to here (Muennighoff et al., 2023)
SAMPLE_TOKENS = 2**22  # for sizes that would otherwise take a pass over everything

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Data:
    tokenizer: Tokenizer
    train: Rows
    validation: Rows
    _: KW_ONLY
    packing: str = "crop"
    rule: str = BY_CONTENT  # of the split
    survey: dict[str, Any] = field(default_factory=dict)  # of a user's corpus

    def identity(self) -> dict[str, str]:
        return {
            "tokenizer_sha256": self.tokenizer.sha256,
            "rows_sha256": self.train.sha256,
            "val_rows_sha256": self.validation.sha256,
            "split": self.rule,
        }

    def describe(self) -> dict[str, Any]:
        train, survey = self.train, self.survey
        sizes = self.tokenizer.token_bytes().astype(np.int32)[train.sample(SAMPLE_TOKENS)]
        epochs = train.documents / train.corpus_documents
        if survey and self.packing == "keep":  # there may be one document, or a few of unlike lengths
            epochs = float(sizes.mean()) * train.tokens.size / survey["train_bytes"]
        read = {
            "corpus_documents": survey.get("documents"),
            "empty_documents": survey.get("empty_documents"),
            "train_bytes": survey.get("train_bytes"),
            "held_out_bytes": survey.get("validation_bytes"),
        }
        return {
            **(read if survey else {}),
            "packing": self.packing,
            "documents": train.documents,
            "tokens": train.source_tokens,
            "packed_tokens": train.tokens.size,
            "dropped_tokens": train.source_tokens - train.tokens.size,
            "bytes_per_token": round(int(sizes.sum()) / max(int(np.count_nonzero(sizes)), 1), 3),
            "rows": len(train.tokens),
            "val_rows": len(self.validation.tokens),
            "repeated_documents": train.repeated_documents,
            "epochs": float(f"{epochs:.3g}") if epochs < 1 else round(epochs, 3),
            **self.identity(),
        }


@dataclass(frozen=True)
class Prepared:
    """How much of a run's data a store has."""

    tokenizer: bool = False
    train: bool = False
    whole: bool = False  # so that no text is read
    rows_bytes: int = 0


def prepare(
    source: Source,
    experiment: Experiment,
    plan: Plan,
    progress: Progress = no_progress,
    cache: Cache | None = None,
    tokenizer: Tokenizer | None = None,
    seen: Sequence[str] = (),
) -> Data:
    """`seen` names the texts that the run's ancestors have trained on."""
    cache, context, how = cache or Cache(), experiment.max_seq_len, source.packing(experiment)
    with one_process_at_a_time():  # throughout, so that only one of them checks the text
        tokenizer, survey = tokenizer or _tokenizer(cache, source, experiment.vocab_size, progress), {}
        if isinstance(source.train, CorpusSplit):
            survey = _survey(cache, source.train, tokenizer, progress)
            _check_size(survey["train_tokens"], context, plan)
            keep_trained(source, Trained(cache.store), progress)  # now, since the files may change before a branch
            if not source.train.corpus.summary:  # the text itself was not read
                corpus.report_reading(source.data, survey)
        count, seen = experiment.eval_tokens // context, source.must_avoid(seen)
        validation = _validation(source.validation, tokenizer, context, count, progress, cache, seen)
        train = _rows(cache, source.train, tokenizer, context, plan.tokens // context, how, progress)
    if train.repeated_documents and not (survey and how == "keep"):
        log.warning(
            "This run repeats data: %s of its %s documents are from a later pass over the %s there are. "
            "To avoid that, add data (--num-data-shards), use --packing keep, or shorten the run.",
            *(f"{count:,}" for count in (train.repeated_documents, train.documents, train.corpus_documents)),
        )
    return Data(tokenizer, train, validation, packing=how, rule=source.rule, survey=survey)


def _check_size(tokens: int, context: int, plan: Plan) -> None:
    """`tokens` is about how many the training text has."""
    if tokens < plan.total_batch_size:
        rows = 1 << max((tokens // context // 8).bit_length() - 1, 0)
        smaller = f"--total-batch-size {rows * context} --num-iterations {USEFUL_EPOCHS * tokens // (rows * context)}"
        raise UserError(
            f"The training text has about {tokens:,} tokens, less than one step of {plan.total_batch_size:,}. "
            f"Add text, or use {smaller if tokens >= context else 'a shorter --max-seq-len and --total-batch-size'}; "
            "--preset main is a small model to start from."
        )
    if plan.tokens > USEFUL_EPOCHS * tokens:
        log.warning(
            "The training text has about %s tokens, so this run makes some %s epochs and may learn it by heart. "
            "Add text, or use --num-iterations %d for %d epochs.",
            *(f"{tokens:,}", f"{plan.tokens / tokens:,.0f}"),
            *(USEFUL_EPOCHS * tokens // plan.total_batch_size, USEFUL_EPOCHS),
        )


def keep_trained(source: Source, trained: Trained, progress: Progress) -> None:
    if not trained.has(source.trained):
        source.train.fetch(progress)
        is_cleared = source.rule == BY_CONTENT and not (isinstance(source.train, Shards) and source.train.own_last)
        cleared_of = source.validation.identity if is_cleared else None
        trained.keep(source.trained, trained_keys(source.train), cleared_of)


def prepare_validation(
    split: Split, tokenizer: Encoder, context: int, count: int, progress: Progress, cache: Cache, seen: Sequence[str]
) -> Rows:
    with one_process_at_a_time():
        return _validation(split, tokenizer, context, count, progress, cache, seen)


def _validation(
    split: Split, tokenizer: Encoder, context: int, count: int, progress: Progress, cache: Cache, seen: Sequence[str]
) -> Rows:
    how, trained = _held_out(split), Trained(cache.store)
    if known := [name for name in seen if trained.may_have_seen(name, split.identity)]:
        split = Unseen(split, trained, known)
    return _rows(cache, split, tokenizer, context, count, how, progress, "pack validation")


def _held_out(split: Split) -> str:
    """How it is packed. Never as `--packing` says, so that runs which differ in that are scored on the same rows."""
    return "once" if isinstance(split, CorpusSplit) else "crop"


def find_prepared(
    store: Store, source: Source, experiment: Experiment, plan: Plan, tokenizer: Tokenizer | None
) -> Prepared:
    """What `prepare` would take from this store. Nothing large is read, so damage shows only later."""
    manifest, context = f"{_tokenizer_entry(source.train, experiment.vocab_size)}/{MANIFEST}", experiment.max_seq_len
    try:
        sha256 = tokenizer.sha256 if tokenizer else json.loads(store.read(manifest))["sha256"]
    except (FileNotFoundError, ValueError, KeyError):
        return Prepared()

    def size(split: Split, how: str, tokens: int) -> int:
        family = _rows_family(split, sha256, context, how)
        found = map(store.sizes, _long_enough(family, store.folders(family), tokens // context))
        return next((sum(sizes.values()) for sizes in found if MANIFEST in sizes), 0)

    train = size(source.train, source.packing(experiment), plan.tokens)
    validation = size(source.validation, _held_out(source.validation), experiment.eval_tokens)
    surveyed = not isinstance(source.train, CorpusSplit) or (
        store.sizes(_survey_entry(source.train, sha256)) and Trained(store).has(source.trained)
    )
    return Prepared(True, bool(train), bool(train and validation and surveyed), train + validation)


def check_local_text(source: Source) -> None:
    """Raise what is wrong with text that needs no download."""
    with one_process_at_a_time():
        for split, location in ((source.train, source.data), (source.validation, source.val_data or source.data)):
            if is_local(location):
                split.fetch(no_progress)


def _tokenizer(cache: Cache, source: Source, vocab_size: int, progress: Progress) -> Tokenizer:
    split, most = source.train, bpe.TRAINING_CHARS_PER_DOCUMENT
    entry = _tokenizer_entry(split, vocab_size)

    def documents() -> Iterator[str]:
        total, seen, chars = split.documents(), 0, 0
        for group in split.groups():
            seen += len(group)
            if isinstance(split, CorpusSplit):  # of a book, the recipe's cut would leave only the first pages
                group = [text[start : start + most] for text in group for start in range(0, len(text), most)]
            yield from group
            chars += sum(min(len(text), most) for text in group)
            progress("train tokenizer", min(100 * max(seen / total, chars / bpe.TRAINING_CHARS), 99), 100)

    def write(folder: Path) -> None:
        bpe.require_trainer()  # before any download
        source.validation.fetch(progress)  # its mistakes should not wait for the tokenizer
        split.fetch(progress)
        tokenizer = Tokenizer.train(documents(), vocab_size)
        progress("train tokenizer", 100, 100)
        LocalStore(folder).write("tokenizer.json", tokenizer.to_json())
        write_manifest(folder, bpe.FORMAT, sha256=tokenizer.sha256)

    def read(folder: Path) -> Tokenizer:
        tokenizer = Tokenizer.from_json((folder / "tokenizer.json").read_bytes())
        if tokenizer.sha256 != read_manifest(folder, bpe.FORMAT)["sha256"]:
            raise ValueError("its checksum is wrong")
        return tokenizer

    recorded = cache.get_recorded(cache.versions(entry), read, attrgetter("sha256"))
    return recorded or cache.get(entry, read, write)


def _survey(cache: Cache, split: CorpusSplit, tokenizer: Tokenizer, progress: Progress) -> dict[str, Any]:
    """Shared with the rows, so that a new machine can report on a corpus without reading it."""
    entry = _survey_entry(split, tokenizer.sha256)

    def write(folder: Path) -> None:
        split.fetch(progress)
        tokens = size = 0
        for text in (text for group in split.groups() for text in group):
            tokens, size = tokens + len(tokenizer.encode_to_array(text)) + 1, size + len(text.encode())
            if tokens > SAMPLE_TOKENS // 4:
                break
        survey = split.corpus.summary | {"train_tokens": tokens * split.corpus.summary["train_bytes"] // size}
        write_manifest(folder, corpus.FORMAT, survey=survey, fingerprint=fingerprint(survey))

    def read(folder: Path) -> dict[str, Any]:
        manifest = read_manifest(folder, corpus.FORMAT)
        if fingerprint(manifest["survey"]) != manifest["fingerprint"]:
            raise ValueError("its checksum is wrong")
        return dict(manifest["survey"])

    return cache.get(entry, read, write, cache.versions(entry))


def _rows(
    cache: Cache,
    split: Split,
    tokenizer: Encoder,
    context: int,
    count: int,
    how: str,  # crop; keep; or once, which is keep for at most one epoch
    progress: Progress,
    what: str = "pack rows",
) -> Rows:
    family = _rows_family(split, tokenizer.sha256, context, how)

    def write(folder: Path) -> None:
        split.fetch(progress)
        epochs, most_tokens, length = 1 if how == "once" else None, context if how == "crop" else None, context + 1
        with closing(packing.tokenize(split.groups, tokenizer, epochs, most_tokens)) as groups:
            if how == "crop":
                packed = packing.pack_crop(groups, length)
            else:
                packed = packing.shuffled(packing.pack_keep(groups, length), length)
            rows.write_rows(folder, packed, count, tokenizer.vocab_size, split.documents(), what, progress)

    read = partial(rows.open_rows, count=count, attempt=cache.attempt)
    versions = [_long_enough(each, cache.names(each), count) for each in cache.versions(family)]
    recorded = cache.get_recorded(list(chain(*versions)), read, attrgetter("sha256"))
    return recorded or cache.get(f"{family}/{count}", read, write, versions[0])


def _tokenizer_entry(split: Split, vocab_size: int) -> str:
    recipe = (bpe.FORMAT, bpe.SPLIT_PATTERN, bpe.SPECIAL_TOKENS, bpe.TRAINING_CHARS, bpe.TRAINING_CHARS_PER_DOCUMENT)
    return entry_name("tokenizers", fingerprint(split.identity, vocab_size, recipe), __name__)


def _survey_entry(split: Split, tokenizer_sha256: str) -> str:
    return entry_name("surveys", fingerprint(split.identity, tokenizer_sha256), __name__)


def _rows_family(split: Split, tokenizer_sha256: str, context: int, how: str) -> str:
    recipe = (rows.FORMAT, how, packing.BUFFER_DOCUMENTS, GROUP_DOCUMENTS)
    return entry_name("rows", fingerprint(split.identity, tokenizer_sha256, context, recipe), __name__)


def _long_enough(family: str, names: Iterable[str], count: int) -> list[str]:
    """Shortest first."""
    return [f"{family}/{size}" for size in sorted(map(int, filter(str.isdigit, names))) if size >= count]


@contextmanager
def one_process_at_a_time() -> Iterator[None]:
    with locked(lock := home() / "prepare.lock", wait=False) as is_free:
        if not is_free:
            log.info("Waiting for another process that is preparing data.")
    with locked(lock):
        yield
