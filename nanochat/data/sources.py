"""What `--data` names, as parquet shards with a `text` column."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from nanochat.config import AUTO, home, user_path
from nanochat.data.builtin import builtin_folder
from nanochat.errors import UserError
from nanochat.progress import Progress
from nanochat.storage import LocalStore, file_sha256, fingerprint

GROUP_DOCUMENTS = 128
TOKENS_PER_SHARD = 41_300_000  # what survives cropping: the d12 recipe takes 28 shards for 1.156B tokens
TOKENIZER_SHARDS = 10  # hold the 2B characters that the tokenizer trains on

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HubDataset:
    repo: str
    validation_shard: int  # the last
    licence: str


HUB_DATASETS = {
    "climbmix": HubDataset("karpathy/climbmix-400b-shuffle", 6542, "CC BY-NC 4.0, for non-commercial use only"),
    "fineweb-edu": HubDataset("karpathy/fineweb-edu-100b-shuffle", 1822, "ODC-By"),
}
NAMED_DATA = (*HUB_DATASETS, "builtin")


@dataclass(frozen=True)
class Split:
    paths: list[Path]
    identity: str  # changes when the text does; known without downloading
    repo: str | None = None

    def fetch(self, progress: Progress) -> None:
        if self.repo:
            from nanochat.data.download import download_all

            download_all(self.repo, self.paths, progress)

    def documents(self) -> int:
        return sum(pq.read_metadata(path).num_rows for path in self.paths)

    def groups(self) -> Iterator[list[str]]:
        """One pass over the documents, in groups that never span a row group."""
        for path in self.paths:
            with _open_shard(path) as shard:
                for row_group in range(shard.num_row_groups):
                    for batch in shard.iter_batches(GROUP_DOCUMENTS, [row_group], ["text"], use_threads=False):
                        texts = batch.column(0)
                        if texts.null_count:
                            log.warning("%s has rows with null text, which are skipped.", path)
                        yield texts.drop_null().to_pylist()


@dataclass(frozen=True)
class Source:
    description: str
    train: Split
    validation: Split

    @property
    def identity(self) -> str:
        return fingerprint(self.train.identity, self.validation.identity)


def find_source(data: str, num_shards: int, tokens: int) -> Source:
    """Check `--data` and list its shards. Nothing is downloaded."""
    if data in HUB_DATASETS:
        return _hub_source(data, num_shards, tokens)
    folder = builtin_folder() if data == "builtin" else user_path(data)
    if not data or not folder.is_dir():
        raise UserError(f"--data {data!r} is not a folder. Use {', '.join(NAMED_DATA)}, or a folder of parquet shards.")
    paths = sorted(path for path in folder.glob("*.parquet") if not path.name.startswith("."))
    if len(paths) < 2:
        raise UserError(
            f"{folder} has {len(paths)} parquet file(s). It needs at least two, because the last is held out "
            "for validation: split the text over more files."
        )
    train = paths[:-1] if num_shards == AUTO else paths[:-1][:num_shards]
    description = f"{data}: {len(train)} of {len(paths) - 1} training shards, validating on {paths[-1].name}"
    return Source(description, _local_split(train, "training"), _local_split(paths[-1:], "validation"))


def _hub_source(name: str, num_shards: int, tokens: int) -> Source:
    dataset = HUB_DATASETS[name]
    if num_shards > dataset.validation_shard:
        raise UserError(f"{name} has {dataset.validation_shard} training shards. Lower --num-data-shards.")
    if num_shards == AUTO:
        num_shards = min(max(math.ceil(tokens / TOKENS_PER_SHARD), TOKENIZER_SHARDS), dataset.validation_shard)

    def split(indices: range | list[int]) -> Split:
        paths = [home() / "downloads" / name / f"shard_{index:05d}.parquet" for index in indices]
        return Split(paths, fingerprint(dataset.repo, list(indices)), dataset.repo)

    description = f"{name}: {num_shards} training shards, licensed {dataset.licence}"
    return Source(description, split(range(num_shards)), split([dataset.validation_shard]))


def _local_split(paths: list[Path], purpose: str) -> Split:
    for path in paths:
        with _open_shard(path) as shard:
            schema = shard.schema_arrow
        kind = schema.field("text").type if "text" in schema.names else None
        if (kind.value_type if isinstance(kind, pa.DictionaryType) else kind) not in (
            pa.string(),
            pa.large_string(),
            pa.string_view(),
        ):
            found = ", ".join(f"{column.name} ({column.type})" for column in schema)
            raise UserError(f"{path} needs a column of strings named `text`, and has: {found}. Rename or convert one.")
    split = Split(paths, fingerprint([_content_hash(path) for path in paths]))
    if not any(any(group) for group in split.groups()):
        raise UserError(f"The {purpose} split ({', '.join(map(str, paths[:3]))}) has no text. Add documents to it.")
    return split


def _content_hash(path: Path) -> str:
    """Remembered until the file is touched, so that a large folder is read only once."""
    status, known = path.stat(), LocalStore(home() / "file-hashes")
    key = fingerprint(str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    try:
        return known.read(key).decode()
    except FileNotFoundError:
        sha256 = file_sha256(path)
        known.write(key, sha256.encode())
        return sha256


@contextmanager
def _open_shard(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as shard:
            yield shard
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} cannot be read as parquet ({error}). Replace or remove it.") from error
