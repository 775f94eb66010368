"""The files that a path, folder, glob or S3 address stands for."""

import fnmatch
import glob
import logging
import os
import re
import shlex
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Protocol

from nanochat.config import home, user_path
from nanochat.data.readers import ARROW, RECORD_FORMATS, TEXT, Reading, format_of, read_records
from nanochat.data.readers.columns import TextColumn
from nanochat.data.readers.text_file import Notes
from nanochat.errors import StoreUnavailable, UserError
from nanochat.store.run import ATTEMPTS
from nanochat.store.storage import LocalStore, file_sha256, fingerprint, locked, retry

PATIENCE_S = 60
DOWNLOADS_AT_ONCE = 8
REMEMBER_HASH_FROM_BYTES = 2**20
_WILDCARD = re.compile(r"[*?[]")
_HIDDEN = re.compile(r"(^|/)(\.|~\$|__MACOSX/|_SUCCESS$)")
_ABOUT_THE_DATA = re.compile(
    r"(?i)(readme|licen[cs]e|copying|citation|changelog)(\.(md|txt|rst|cff))?|attribution\.\w+|dataset_infos?\.json"
)
_DATASETS_OWN = re.compile(r"(state|dataset_info|dataset_dict)\.json|cache-\w+\.arrow")  # beside its tables

log = logging.getLogger(__name__)


class Bucket(Protocol):
    def objects(self, prefix: str) -> dict[str, tuple[int, str]]:
        """The size and ETag of each key that starts so."""

    def download(self, key: str, path: Path) -> None: ...


OpenBucket = Callable[[str], Bucket]  # given its name


@dataclass(frozen=True)
class File:
    name: str  # its path or address
    size: int
    path: Path  # where it is once fetched

    def identity(self) -> str:
        """Its content's hash. A large file's is remembered until the file is touched."""
        try:
            if self.size < REMEMBER_HASH_FROM_BYTES:
                return file_sha256(self.path)
            status, known = self.path.stat(), LocalStore(home() / "file-hashes")
            key = fingerprint(self.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            if not (known.root / key).exists():
                with locked(home() / "file-hashes.lock"):  # a run's processes all ask at once
                    if not (known.root / key).exists():
                        known.write(key, file_sha256(self.path).encode())
            return known.read(key).decode()
        except PermissionError as error:
            raise UserError(f"{error.filename} cannot be opened ({error.strerror}). Mend its permissions.") from error

    def fetch(self) -> None:
        """It is here already."""


@dataclass(frozen=True)
class S3File(File):
    bucket: Bucket
    key: str
    etag: str

    def identity(self) -> str:
        return fingerprint(self.size, self.etag)

    def fetch(self) -> None:
        if not self.path.exists():
            unchecked = self.path.with_suffix(f".{os.getpid()}")
            retry(lambda: self.bucket.download(self.key, unchecked), PATIENCE_S)
            if retry(lambda: self.bucket.objects(self.key), PATIENCE_S).get(self.key) != (self.size, self.etag):
                unchecked.unlink()
                raise UserError(f"{self.name} changed while it was being read. Run the command again.")
            unchecked.replace(self.path)


@dataclass(frozen=True)
class Listing:
    location: str  # means the same from any working directory
    files: list[File]


def list_files(location: str, flag: str, reading: Reading, open_bucket: OpenBucket | None) -> Listing:
    """In name order. Every file with a known ending counts, except a folder's README and the like."""
    if "://" in location:
        found, is_folder = _in_s3(location, flag, open_bucket)
    else:
        location, found, is_folder = _on_disk(location, flag, reading)
    found = {name: found[name] for name in sorted(found) if not _is_datasets_own(name, found)}
    unread = (None,) if reading.column.takes_text_files else (None, TEXT)
    if not (files := {name: file for name, file in found.items() if format_of(name) not in unread}):
        shown = f", only {some_of(list(found))}" if found else ""
        known = ".txt, .md, " * reading.column.takes_text_files + RECORD_FORMATS
        raise UserError(f"{flag} {location} has no file of a known format{shown}. Use {known}.")
    if is_folder:
        files = {name: file for name, file in files.items() if not _ABOUT_THE_DATA.fullmatch(name)} or files
        if reading.column.takes_text_files and reading.literal:
            files = _without_side_files(files, reading)
        elif reading.column.takes_text_files:
            _refuse_mixed(list(files.values()), flag, location)
    if left_out := [name for name in found if name not in files]:
        level = logging.INFO if all(map(_ABOUT_THE_DATA.fullmatch, left_out)) else logging.WARNING
        log.log(level, "Left out of %s, as not a data file of a known format: %s.", location, some_of(left_out))
    return Listing(location, list(files.values()))


def some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:10]) + (f" and {len(names) - 10:,} more" if len(names) > 10 else "")


def fetched(files: Sequence[File]) -> Iterator[File]:
    """Each once it is on this disk, with the next few on their way."""
    pool, ahead = ThreadPoolExecutor(DOWNLOADS_AT_ONCE), deque[Future[None]]()
    try:
        for index, file in enumerate(files):
            ahead.extend(pool.submit(each.fetch) for each in files[index + len(ahead) : index + DOWNLOADS_AT_ONCE])
            ahead.popleft().result()
            yield file
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def unchanged(files: Sequence[File], identities: Sequence[str]) -> Iterator[File]:
    """As `fetched`, and each is checked once it has been read."""
    for file, identity in zip(fetched(files), identities, strict=True):
        yield file
        if file.identity() != identity:
            raise UserError(f"{file.name} changed while it was being read. Run the command again.")


def _is_datasets_own(name: str, found: dict[str, File]) -> bool:
    path, marks = PurePosixPath(name), ("dataset_info.json", "dataset_dict.json")
    return bool(_DATASETS_OWN.fullmatch(path.name)) and any(str(path.with_name(mark)) in found for mark in marks)


def _refuse_mixed(files: list[File], flag: str, folder: str) -> None:
    """Text files beside tables may be data or notes on it, and a file beside shards would change the whole split."""
    kinds = {(format_of(file.name) == TEXT, is_shard(file)): file for file in sorted(files, key=lambda file: file.size)}
    if len(kinds) > 1:
        names = [PurePosixPath(file.name).name for file in kinds.values()]
        largest = max(kinds.values(), key=lambda file: file.size)
        within = f"{glob.escape(folder.rstrip('/'))}/**/"
        pattern = "shard_*.parquet" if is_shard(largest) else f"*{PurePosixPath(largest.name).suffix}"
        raise UserError(
            f"{flag} {folder} holds files of different kinds, such as {' and '.join(names)}. Choose among them with "
            f"a glob, such as {shlex.quote(within + pattern)}, or take all with {shlex.quote(within + '*')}."
        )


def _without_side_files(files: dict[str, File], reading: Reading) -> dict[str, File]:
    """The runs that were split by position left out notes beside tables, small tables of labels, and Arrow copies."""
    sizes, largest = Counter[str | None](), max(file.size for file in files.values())
    for name, file in files.items():
        sizes[format_of(name)] += file.size

    def counts(file: File) -> bool:
        if (kind := format_of(file.name)) == TEXT:
            return 20 * sizes[TEXT] >= sizes.total()
        if file.size >= 2**24 or (kind == sizes.most_common(1)[0][0] and 20 * file.size >= largest):
            return True
        file.fetch()
        try:
            records = read_records(file.path, file.name, reading, Notes())
            return any(len(text) > 16 for _, text in TextColumn(reading.column.given).texts(records, file.name))
        except UserError:
            return False

    files = {name: file for name, file in files.items() if counts(file)}
    return {name: file for name, file in files.items() if format_of(name) != ARROW} or files


def files_under(folder: Path) -> dict[str, File]:
    """All that are not hidden, by their path within it."""
    return {each.relative_to(folder).as_posix(): local_file(each) for each in _walk(folder, set())}


def _on_disk(location: str, flag: str, reading: Reading) -> tuple[str, dict[str, File], bool]:
    path = user_path(location)
    if location and path.is_dir():
        return str(path), files_under(path), True
    if location and path.exists():
        return str(path), {path.name: local_file(path)}, False
    pattern = str(Path(glob.escape(str(Path.cwd())), Path(location).expanduser()))
    matches = map(Path, glob.glob(pattern, recursive=True) if _WILDCARD.search(location) else [])  # noqa: PTH207
    paths = [each for each in matches if not each.is_dir() and not _HIDDEN.search(each.name)]
    if not paths:
        raise UserError(
            f"{flag} {location!r} matches no file (looked for {path}). Give a file, a folder, a quoted glob, "
            f"s3://BUCKET/PREFIX, hf:ID, {reading.column.named_sets}."
        )
    return pattern, {str(each): local_file(each) for each in paths}, False


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    seen.add(folder.resolve())  # links may form a loop
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise UserError(f"{folder} cannot be listed ({error.strerror}). Mend its permissions, or move it.") from error
    for entry in entries:
        if not entry.is_dir():
            yield from [] if _HIDDEN.search(entry.name) else [entry]
        elif not _HIDDEN.search(f"{entry.name}/") and entry.resolve() not in seen and not _is_our_output(entry):
            yield from _walk(entry, seen)


def _is_our_output(folder: Path) -> bool:
    """Or else a run's own report would change its text."""
    is_run = (folder / ATTEMPTS / "0001").is_dir()
    is_report = {each.name for each in folder.glob("[!.]*")} == {"report.md", "curves.png"}
    return folder == home() or folder.name in ("mlruns", "mlartifacts") or is_run or is_report


def local_file(path: Path) -> File:
    if path.is_file():
        return File(str(path), path.stat().st_size, path)
    if format_of(path.name):
        raise UserError(f"{path} is a broken link, a pipe or a device. Put a file in its place, or remove it.")
    return File(str(path), 0, path)


def _in_s3(location: str, flag: str, open_bucket: OpenBucket | None) -> tuple[dict[str, File], bool]:
    if not (address := re.fullmatch(r"s3://([\w.-]+)/?(.*)", location)) or not open_bucket:
        raise UserError(f"{flag} {location} is not an address like s3://BUCKET/PREFIX. Download it, and give its path.")
    prefix = address[2]
    try:
        bucket = open_bucket(address[1])
        objects = retry(lambda: bucket.objects(_WILDCARD.split(prefix)[0]), PATIENCE_S)
    except StoreUnavailable:
        raise
    except OSError as error:
        raise UserError(f"{flag} {location} cannot be listed: {error}. Mend that, or give another.") from error

    keys, folder = [key for key in objects if not key.endswith("/")], f"{prefix.rstrip('/')}/".lstrip("/")
    inside = [key for key in keys if key.startswith(folder)]
    if prefix in keys:
        keys, inside = [prefix], []
    elif not inside and _WILDCARD.search(prefix):
        keys = [key for key in keys if "**" in prefix or key.count("/") == prefix.count("/")]
        keys = [key for key in keys if fnmatch.fnmatchcase(key, prefix.replace("**/", "*"))]
    if not keys:
        raise UserError(f"{flag} {location} matches no object. Check the bucket and the prefix.")
    start = len(folder) if inside else prefix.rfind("/", 0, len(_WILDCARD.split(prefix)[0])) + 1
    found, downloads = dict[str, File](), home() / "downloads/s3"
    for key in inside or keys:
        if key == prefix or not _HIDDEN.search(key[start:]):
            name, (size, etag) = f"s3://{address[1]}/{key}", objects[key]
            found[key[start:]] = S3File(name, size, downloads / fingerprint(name, etag), bucket, key, etag)
    return found, bool(inside)


def is_shard(file: File) -> bool:
    return fnmatch.fnmatchcase(PurePosixPath(file.name).name, "shard_*.parquet")
