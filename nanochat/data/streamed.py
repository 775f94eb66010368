"""`hf:ID[@REVISION][:CONFIG[:SPLIT]]`: a data set of the Hugging Face hub, streamed from its start."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from nanochat.config import user_path
from nanochat.data import download
from nanochat.data.files import files_under
from nanochat.data.readers.columns import Columns, Records
from nanochat.data.readers.tables import decoded
from nanochat.errors import UserError
from nanochat.store.storage import fingerprint, retry

PREFIX = "hf:"
TIMEOUT_S = 30


@dataclass(frozen=True)
class Stream:
    repo: str  # or a folder laid out like one
    revision: str | None  # a commit, so that every machine reads the same text
    config: str
    split: str
    column: Columns

    @property
    def location(self) -> str:
        repo = f"{self.repo}@{self.revision}" if self.revision else self.repo
        return f"{PREFIX}{repo}:{self.config}:{self.split}".rstrip(":")

    @property
    def identity(self) -> str:
        files = {} if self.revision else files_under(user_path(self.repo))
        version = self.revision or {name: file.identity() for name, file in files.items()}
        return fingerprint(version, self.config, self.split or "train", self.column.given)

    def records(self) -> Records:
        import datasets

        datasets.disable_progress_bars()
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # it would call a host besides the hub
        with _explained(self.location, is_local=not self.revision):
            config, split = self.config or None, self.split or "train"
            rows = datasets.load_dataset(self.repo, config, split=split, revision=self.revision, streaming=True)
            for number, row in enumerate(rows, 1):
                if number == 1 and not any(map(self.column.wants, row)):  # or else all would be read to find out
                    strings = [name for name, value in row.items() if isinstance(value, str | None)]
                    raise self.column.missing(f"{self.location}, row 1", strings or list(row))
                yield f"row {number}", decoded(row)


def find_stream(location: str, flag: str, column: Columns) -> Stream:
    parts = re.fullmatch(r"([^:@]+)(?:@([^:]+))?(?::([^:]*))?(?::([^:]*))?", location.removeprefix(PREFIX))
    if not parts or location.startswith("hf://"):
        raise UserError(f"{flag} {location} must be hf:ID, hf:ID:CONFIG or hf:ID:CONFIG:SPLIT, as in hf:owner/name.")
    repo, revision, config, split = (part or "" for part in parts.groups())
    if any((user_path(repo) / name).exists() for name in ("state.json", "dataset_dict.json")):
        raise UserError(f"{flag} {location} was written by save_to_disk. Leave out hf:, and give only the folder.")
    if user_path(repo).is_dir():
        return Stream(str(user_path(repo)), None, config, split, column)
    if repo.startswith((".", "/", "~")) or user_path(repo).is_file():
        raise UserError(f"{flag} {location} names no folder. Check the path; for a single file, leave out hf:.")
    if not re.fullmatch("[0-9a-f]{40}", revision):
        from huggingface_hub import HfApi

        ask = _explained(location)(partial(HfApi().dataset_info, repo, revision=revision or None, timeout=TIMEOUT_S))
        revision = str(retry(ask, download.HUB_PATIENCE_S).sha)
    return Stream(repo, revision, config, split, column)


@contextmanager
def _explained(location: str, is_local: bool = False) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the library has no base class for its errors
        download.raise_if_busy(error)
        cause = " ".join(str(error).split())[:400] or type(error).__name__
        remedy = "its files, config and split" if is_local else "the name, config and split, the network, and HF_TOKEN"
        raise UserError(f"{location} cannot be read ({cause}). Check {remedy}.") from error
