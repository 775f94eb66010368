"""From `--data` and `--val-data` to a training split and a validation split."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import PurePosixPath

from nanochat.config import AUTO, Experiment
from nanochat.data import streamed
from nanochat.data.builtin import builtin_shards
from nanochat.data.corpus import Corpus, CorpusSplit
from nanochat.data.documents import Documents, documents_of, read_documents
from nanochat.data.files import File, OpenBucket, is_shard, list_files, some_of, unchanged
from nanochat.data.holdout import BY_CONTENT, BY_POSITION, PUBLISHED, Split, is_published
from nanochat.data.marks import by_name
from nanochat.data.piles import TRAIN, VALIDATION
from nanochat.data.readers import Reading, format_of
from nanochat.data.readers.columns import TextColumn
from nanochat.data.readers.text_file import Notes
from nanochat.data.shards import NAMED_SETS, SHARD_CHARS, TOKENIZER_SHARDS, Shards, shard_name, shards_for
from nanochat.errors import UserError
from nanochat.store.storage import fingerprint

BUILTIN = "builtin"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    description: str
    train: Split
    validation: Split
    data: str  # the two flags, in a form that means the same from anywhere and at any time
    val_data: str | None = None
    usual_packing: str = "crop"
    rule: str = BY_CONTENT
    literal: Callable[[], "Source"] | None = field(default=None, compare=False)  # the same, with no mark heeded

    @cached_property
    def identity(self) -> str:
        """Of the text, whichever rule splits it."""
        return fingerprint(self.train.by_position().identity, self.validation.by_position().identity)

    @property
    def trained(self) -> str:
        """Under this name the store has the keys of the training text."""
        return f"{self.identity}-{self.rule}"

    def must_avoid(self, trained: Sequence[str]) -> list[str]:
        """Of the texts that ancestors have trained on. This text's own split stands, and so does upstream's."""
        apart = PUBLISHED if self.rule == PUBLISHED else self.trained
        return [name for name in trained if not name.endswith(apart)]

    def by_position(self) -> "Source":
        """As the runs that were split by position have it. They trained on files of any name."""
        if self.literal:
            return self.literal()
        return replace(self, train=self.train.by_position(), validation=self.validation.by_position(), rule=BY_POSITION)

    def packing(self, experiment: Experiment) -> str:
        return self.usual_packing if experiment.packing == "auto" else experiment.packing

    def settle(self, experiment: Experiment) -> Experiment:
        """The experiment as it is recorded, with one spelling for each choice."""
        packing = "auto" if experiment.packing == self.usual_packing else experiment.packing
        return replace(experiment, data=self.data, val_data=self.val_data, packing=packing)


def find_source(
    experiment: Experiment, tokens: int, open_bucket: OpenBucket | None = None, by_position: bool = False
) -> Source:
    """Check the settings and list what they name, for a run of so many tokens. The text is not read yet.

    `by_position` is for a stored run that was split so.
    """
    data, shards = experiment.data, experiment.num_data_shards
    reading = Reading(TextColumn(experiment.text_column), experiment.encoding, by_position)
    given = experiment.val_data
    val_data, held, val_files = find_validation(given, reading, open_bucket) if given else (None, None, [])
    held_name = val_data

    if data in NAMED_SETS:
        source = _named(data, shards, tokens)
    elif data == BUILTIN:
        source = _of_shards(builtin_shards(), BUILTIN, shards, Reading(), True)
    elif data.startswith(streamed.PREFIX):
        stream = streamed.find_stream(data, "--data", reading.column)
        shards = shards_for(tokens) if shards == AUTO else shards
        source = _of_corpus(_streamed(stream, shards, not held), f"up to {shards * SHARD_CHARS:,} characters")
    else:
        listing, taken = list_files(data, "--data", reading, open_bucket), {_address(file) for file in val_files}
        files, marked = (listing.files, []) if by_position else by_name(listing.files, listing.location)
        if not (files := [file for file in files if _address(file) not in taken]):
            raise UserError("--val-data takes all the files of --data. Give it other text, or leave it out.")
        if marked and not held:
            held_name, held = some_of([file.name for file in marked]), _all_of(marked, listing.location, reading)
        source = _of_files(files, listing.location, shards, reading, not held)

    source = _validating_on(held, held_name, replace(source, val_data=val_data))
    if by_position:
        return source.by_position()
    return replace(source, literal=partial(find_source, experiment, tokens, open_bucket, True))


def _validating_on(held: Split | None, name: str | None, source: Source) -> Source:
    """Unless the split is upstream's, the training text is to lose its copies of the validation text."""
    train, published, own_last = source.train, is_published(source.data, source.val_data), not held
    if own_last and isinstance(source.validation, Shards):
        held, name = source.validation, PurePosixPath(source.validation.files[0].name).name
        published = published or name in {shard_name(each.validation_shard) for each in NAMED_SETS.values()}
        name += "" if published else ", so val_bpb compares only with runs on that shard"
    if held and not published:
        if isinstance(train, CorpusSplit):
            train = CorpusSplit(replace(train.corpus, held=held), TRAIN)
        elif isinstance(train, Shards):
            train = replace(train, held=held, own_last=own_last)
    description = f"{source.description}, validating on {name or 'a part of it'}"
    rule = PUBLISHED if published else BY_CONTENT
    return replace(source, description=description, train=train, validation=held or source.validation, rule=rule)


def find_validation(location: str, reading: Reading, open_bucket: OpenBucket | None) -> tuple[str, Split, list[File]]:
    """What `--val-data` names: its settled spelling, all of its text, and its files."""
    if location in NAMED_SETS:
        return location, _named(location, 1, 0).validation, []
    if location == BUILTIN:
        return location, Shards(builtin_shards()[-1:], TextColumn()), []
    if location.startswith(streamed.PREFIX):
        stream = streamed.find_stream(location, "--val-data", reading.column)
        return stream.location, CorpusSplit(_streamed(stream, 1, False), TRAIN), []
    listing = list_files(location, "--val-data", reading, open_bucket)
    return listing.location, _all_of(listing.files, listing.location, reading), listing.files


def _all_of(files: list[File], location: str, reading: Reading) -> Split:
    if all(map(is_shard, files)):
        return Shards(files, TextColumn(reading.column.given))
    return CorpusSplit(_read_from(files, location, AUTO, reading, False), TRAIN)


def is_local(location: str) -> bool:
    return location not in NAMED_SETS and not location.startswith((streamed.PREFIX, "s3://"))


def _named(name: str, shards: int, tokens: int) -> Source:
    named = NAMED_SETS[name]
    if shards > named.validation_shard:
        raise UserError(f"{name} has {named.validation_shard} training shards. Lower --num-data-shards.")
    if shards == AUTO:
        shards = min(max(shards_for(tokens), TOKENIZER_SHARDS), named.validation_shard)
    description = f"{name} ({named.licence}): {shards} training shards"
    return Source(description, named.shards(list(range(shards))), named.shards([named.validation_shard]), name)


def _of_files(files: list[File], location: str, shards: int, reading: Reading, holds_out: bool) -> Source:
    all_shards = all(map(is_shard, files))
    if all_shards and len(files) > holds_out:
        return _of_shards(files, location, shards, reading, holds_out)
    if all_shards:
        _warn_of_missing_shards(shards, len(files), location)
    source = _of_corpus(_read_from(files, location, shards, reading, holds_out), f"{len(files):,} file(s)")
    return replace(source, usual_packing="crop") if all_shards else source


def _warn_of_missing_shards(wanted: int, present: int, location: str) -> None:
    if wanted > present:
        message = "--num-data-shards is %d, but %s has only %d to train on. Add shards, or lower it."
        log.warning(message, wanted, location, present)


def _of_shards(files: list[File], location: str, shards: int, reading: Reading, holds_out: bool) -> Source:
    available = files[:-1] if holds_out else files
    train = available if shards == AUTO else available[:shards]
    _warn_of_missing_shards(shards, len(available), location)
    description = f"{location}: {len(train)} of {len(available)} training shards"
    column = TextColumn(reading.column.given)
    return Source(description, Shards(train, column), Shards(files[-1:], column), location)


def _of_corpus(corpus: Corpus, extent: str) -> Source:
    splits = CorpusSplit(corpus, TRAIN), CorpusSplit(corpus, VALIDATION)
    return Source(f"{corpus.name}: {extent}", *splits, corpus.name, usual_packing="keep")


def _read_from(files: list[File], location: str, shards: int, reading: Reading, holds_out: bool) -> Corpus:
    contents = [(format_of(file.name), file.identity()) for file in files]
    read, size = partial(_documents, files, [each for _, each in contents], reading), sum(file.size for file in files)
    most_chars = None if shards == AUTO else shards * SHARD_CHARS
    identity = fingerprint(contents, reading.column.given, *filter(None, [reading.encoding]))
    return Corpus(location, identity, read, size, most_chars, holds_out)


def _documents(files: list[File], identities: list[str], reading: Reading, notes: Notes, literal: bool) -> Documents:
    reading = replace(reading, literal=literal)
    for file in unchanged(files, identities):
        document = None
        for side, document in read_documents(file.path, file.name, reading, notes):
            yield side, document
        if document is None:
            notes.add("No documents", file.name)


def _streamed(stream: streamed.Stream, shards: int, holds_out: bool) -> Corpus:
    def read(notes: Notes, literal: bool) -> Documents:
        return documents_of(stream.records(), stream.location, Reading(stream.column, literal=literal), notes)

    chars = shards * SHARD_CHARS
    return Corpus(stream.location, stream.identity, read, chars, chars, holds_out)


def _address(file: File) -> str:
    return file.name if "://" in file.name else str(file.path.resolve())
