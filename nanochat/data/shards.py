"""Parquet shards in upstream's layout, read in place and in order."""

import logging
import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property

from nanochat.config import home
from nanochat.data.cache import Progress
from nanochat.data.copies import Known
from nanochat.data.download import download_all
from nanochat.data.files import File, fetched
from nanochat.data.holdout import TRAIN, Split, all_held_out
from nanochat.data.marks import side_of
from nanochat.data.passages import passages_in, without
from nanochat.data.readers.columns import TextColumn
from nanochat.data.readers.tables import count_rows, read_table
from nanochat.errors import UserError
from nanochat.store.storage import fingerprint

SHARD_BYTES, SHARD_CHARS = 100_000_000, 250_000_000
TOKENS_PER_SHARD = 41_300_000  # what survives cropping: the d12 recipe takes 28 shards for 1.156B tokens
TOKENIZER_SHARDS = 10  # hold the 2B characters that the tokenizer trains on

log = logging.getLogger(__name__)


def shard_name(index: int) -> str:
    return f"shard_{index:05d}.parquet"


def shards_for(tokens: int) -> int:
    return max(math.ceil(tokens / TOKENS_PER_SHARD), 1)


@dataclass(frozen=True)
class Shards:
    files: list[File]
    column: TextColumn
    _: KW_ONLY
    held: Split | None = None  # the validation text, of which these give no copy
    own_last: bool = False  # it is the folder's last shard

    @cached_property
    def identity(self) -> str:
        return fingerprint(self._content(), self.held.identity, self.own_last) if self.held else self._content()

    def _content(self) -> str:
        return fingerprint([file.identity() for file in self.files], *filter(None, [self.column.given]))

    @cached_property
    def _held_out(self) -> Known:
        texts = passages_in(self.held.groups() if self.held else [])
        # Crawled documents share stock paragraphs. Cutting those would keep any folder from giving upstream's rows.
        return Known.whole(texts) if self.own_last else Known.held_out(texts)

    def by_position(self) -> "Shards":
        return replace(self, held=None) if self.held else self

    def missing_bytes(self) -> int:
        return sum(file.size for file in self.files if not file.path.exists())

    def fetch(self, progress: Progress) -> None:
        self._download(progress)
        if self.held:
            self.held.fetch(progress)
            if not any(map(any, self.groups())):
                raise all_held_out(self.files[0].name)

    def _download(self, progress: Progress) -> None:
        for done, file in enumerate(fetched(self.files), 1):
            next(read_table(file.path, file.name, self.column), None)  # a bad shard is refused before any is packed
            progress("check shards", done, len(self.files))
        if not any(map(any, self.by_position().groups())):
            raise UserError(f"{', '.join(file.name for file in self.files[:3])} has no text. Add documents to it.")

    def documents(self) -> int:
        return sum(count_rows(file.path, file.name) for file in self.files)

    def groups(self, epoch: int = 0) -> Iterator[list[str]]:
        for file in self.files:
            for group in read_table(file.path, file.name, self.column):
                present = [(at, row) for at, row in group if next(iter(row.values())) is not None]  # the text is first
                if len(present) < len(group):
                    log.warning("%s has rows with null text, which are skipped.", file.name)
                if self.held:
                    present = [(at, row) for at, row in present if side_of(row) == TRAIN]
                texts = [text for _, text in self.column.texts(iter(present), file.name)]
                yield without(self._held_out, texts) if self.held else texts


@dataclass(frozen=True)
class NamedShards(Shards):
    repo: str
    indices: list[int]

    def _content(self) -> str:
        return fingerprint(self.repo, self.indices)

    def _download(self, progress: Progress) -> None:
        download_all(self.repo, [file.path for file in self.files], progress)


@dataclass(frozen=True)
class NamedSet:
    name: str
    repo: str
    validation_shard: int  # the last
    licence: str

    def shards(self, indices: list[int]) -> NamedShards:
        paths = (home() / "downloads" / self.name / shard_name(index) for index in indices)
        return NamedShards([File(str(path), SHARD_BYTES, path) for path in paths], TextColumn(), self.repo, indices)


NAMED_SETS = {
    each.name: each
    for each in (
        NamedSet("climbmix", "karpathy/climbmix-400b-shuffle", 6542, "CC BY-NC 4.0, for non-commercial use only"),
        NamedSet("fineweb-edu", "karpathy/fineweb-edu-100b-shuffle", 1822, "ODC-By"),
    )
}
