"""A store maps keys such as `runs/NAME/run.json` to bytes. This is the interface, and the one on a local disk."""

import fcntl
import hashlib
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Protocol, TypeVar

from nanochat.errors import StoreUnavailable
from nanochat.stop import clock

T = TypeVar("T")
Worth = Callable[[float, float], bool]  # whether to upload so many bytes, which take so many seconds to make again
_TEMPORARY = re.compile(r"\..+\.[0-9a-f]{32}")  # as `atomic_path` names them


class Store(Protocol):
    """A missing key raises FileNotFoundError, and any other trouble another OSError. The defaults suit a disk."""

    uri: str
    remote: bool = False  # whether it outlives this machine
    trusted: bool = False  # it has worked, so a bucket's refusal counts as trouble that may pass
    transferred: int = 0  # bytes of large values sent and fetched over the network so far
    fetched: int = 0  # the part of those that was fetched

    def read(self, key: str) -> bytes: ...

    def write(self, key: str, data: bytes | memoryview, check: Callable[[], None] = ...) -> None:
        """Replace the key's value, durably and all at once. `check` is called along the way, and may raise."""

    def create(self, key: str, data: bytes) -> bool:
        """Write only if the key is absent. Of several callers with different data, exactly one gets True."""

    def extend(self, key: str, data: bytes) -> None:
        """Write a value that begins with the key's last one. An earlier call can never undo a later one."""
        self.write(key, data)

    def ignores_if_match(self, key: str) -> bool:
        """Whether the condition that `extend` needs fails to work. This may overwrite the key."""
        return False

    def upload(self, key: str, path: Path) -> None: ...

    def download(self, key: str, path: Path) -> None: ...

    def as_file(self, key: str) -> AbstractContextManager[Path]:
        """The key's value as a local file, valid inside the context."""

    def listing(self, folder: str) -> dict[str, tuple[int, str]]:
        """All that is under the folder, by key relative to it: its size, and a version that changes when it does."""

    def sizes(self, folder: str) -> dict[str, int]:
        return {key: size for key, (size, _) in self.listing(folder).items()}

    def versions(self, folder: str) -> dict[str, str]:
        return {key: version for key, (_, version) in self.listing(folder).items()}

    def folders(self, folder: str) -> list[str]:
        """The names of the folder's subfolders, sorted."""

    def remove(self, key: str) -> None:
        """Remove the key, if it is there."""

    def delete(self, folder: str) -> None:
        """Remove the folder, with any unfinished writes into it."""

    def abandon_uploads(self, folder: str) -> None:
        """Drop what unfinished writes have left in the folder: it is invisible, and billed."""

    def aws_region(self) -> str | None:
        return None


class LocalStore(Store):
    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        self.uri = str(self.root)

    def read(self, key: str) -> bytes:
        return (self.root / key).read_bytes()

    def write(self, key: str, data: bytes | memoryview, check: Callable[[], None] = lambda: None) -> None:
        check()
        with atomic_path(self.root / key) as temporary:
            temporary.write_bytes(data)

    def create(self, key: str, data: bytes) -> bool:
        try:
            with atomic_path(self.root / key, exclusive=True) as temporary:
                temporary.write_bytes(data)
        except FileExistsError:
            return False
        return True

    def upload(self, key: str, path: Path) -> None:
        with atomic_path(self.root / key) as temporary:
            shutil.copyfile(path, temporary)

    def download(self, key: str, path: Path) -> None:
        with atomic_path(path, durable=False) as temporary:
            shutil.copyfile(self.root / key, temporary)

    def as_file(self, key: str) -> AbstractContextManager[Path]:
        return nullcontext(self.root / key)

    def listing(self, folder: str) -> dict[str, tuple[int, str]]:
        base, found = str(self.root / folder), {}
        for parent, _, names in os.walk(base):
            for path in (f"{parent}/{name}" for name in names if name[0] != "."):
                with suppress(FileNotFoundError):  # pruned meanwhile
                    status = Path(path).stat()
                    found[path[len(base) + 1 :]] = status.st_size, f"{status.st_size}-{status.st_mtime_ns}"
        return found

    def folders(self, folder: str) -> list[str]:
        return sorted(path.name for path in (self.root / folder).glob("*") if path.is_dir())

    def remove(self, key: str) -> None:
        (self.root / key).unlink(missing_ok=True)

    def delete(self, folder: str) -> None:
        shutil.rmtree(self.root / folder, ignore_errors=True)

    def abandon_uploads(self, folder: str) -> None:
        for path in (base := self.root / folder).glob("*"):
            if path.name[0] != "." and path.is_dir() and not path.is_symlink():
                self.abandon_uploads(f"{folder}/{path.name}")
            elif _TEMPORARY.fullmatch(path.name):
                path.unlink(missing_ok=True)
        with suppress(OSError):  # as in a bucket, an empty folder is no folder
            base.rmdir()


def retry(action: Callable[[], T], seconds: float, give_up: Callable[[], bool] = lambda: False) -> T:
    """Repeat the action while the store is unavailable, for about this long."""
    deadline, pause = time.monotonic() + seconds, 0.25
    while True:
        try:
            return action()
        except StoreUnavailable:
            if time.monotonic() + pause > deadline or give_up():
                raise
        time.sleep(pause)
        pause = min(2 * pause, 4)


@contextmanager
def atomic_path(path: Path, *, exclusive: bool = False, durable: bool = True) -> Iterator[Path]:
    """A temporary path whose content becomes `path` if the block succeeds. What has a checksum need not be durable."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        yield temporary
        if durable:
            _sync_to_disk(temporary)
        (os.link if exclusive else os.replace)(temporary, path)
        if durable:
            _sync_to_disk(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def _sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def free_bytes(folder: Path) -> int:
    """On the disk where the folder is, or would be."""
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free


@contextmanager
def locked(path: Path, wait: bool = True, shared: bool = False) -> Iterator[bool]:
    """Keep this machine's other processes off a file or folder. Without waiting, yields whether the lock was free.

    Shared locks keep off only one that is not shared.
    """
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    descriptor = os.open(path, os.O_RDONLY)

    def take() -> bool:
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            return True
        return False

    try:
        while not (held := take()) and wait:
            clock.beat()  # the holder has a watchdog of its own
            time.sleep(0.1)
        yield held
    finally:
        os.close(descriptor)


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=1, sort_keys=True) + "\n").encode()


def fingerprint(*parts: Any) -> str:
    return hashlib.sha256(json_bytes(parts)).hexdigest()[:24]


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
