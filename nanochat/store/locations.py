"""From `--store` to a store."""

import logging
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from nanochat.cloud import is_ec2, known_cloud
from nanochat.config import Execution, home, user_path
from nanochat.errors import NoBucketYet, UserError
from nanochat.store.storage import LocalStore, Store, locked, retry

if TYPE_CHECKING:
    from nanochat.store.s3 import S3Store

OWN_BUCKET = "s3"
UPLOADED_TEXT = "text"  # a store's folder for what `launch` uploads
CHECK_PATIENCE_S, WATCH_EVERY_S = 20, 3

log = logging.getLogger(__name__)


def open_store(location: str | None, *, for_writing: bool = False, cloud: str | None = None) -> Store:
    """For writing, also see that the store works, before any long work depends on it."""
    location = location or os.environ.get("NANOCHAT_STORE") or str(home())
    try:
        store = retry(lambda: _open(location, for_writing, cloud), CHECK_PATIENCE_S)
        if for_writing:
            retry(lambda: check_store(store), CHECK_PATIENCE_S)
            store.trusted = True
    except OSError as error:
        raise UserError(f"The store {location} cannot be used: {error}. Mend that, or give another --store.") from error
    return store


def awaited_store(location: str | None) -> Store:
    """For a command that watches, which may be started before the job that makes the bucket."""
    while True:
        try:
            return open_store(location)
        except NoBucketYet as error:
            log.warning("%s Waiting for it.", error)
        time.sleep(WATCH_EVERY_S)


def writable_store(execution: Execution) -> Store:
    return open_store(execution.store, for_writing=True, cloud=known_cloud(execution.cloud))


@contextmanager
def caches_in_use() -> Iterator[None]:
    """Keeps `store --clear-caches` off this machine's caches."""
    with ExitStack() as held:
        with suppress(OSError):  # nothing is cached in a home that cannot be made
            home().mkdir(parents=True, exist_ok=True)
            held.enter_context(locked(home(), shared=True))
        yield


def bucket_opener(execution: Execution) -> Callable[[str], "S3Store"]:
    """For text in S3, which the data code reads without knowing of boto3."""
    return lambda bucket: _open_s3(bucket, "", known_cloud(execution.cloud))


def _open(location: str, create: bool, cloud: str | None) -> Store:
    if location == OWN_BUCKET:
        return _open_s3(None, "", cloud, create)
    if address := re.fullmatch(r"s3://([\w.-]+)(/.*)?", location):
        return _open_s3(address[1], address[2] or "", cloud)
    if "://" in location:
        raise UserError(f"--store {location} is none of: a folder, s3://BUCKET/PREFIX, or s3 for your own bucket.")
    return LocalStore(user_path(location))


def _open_s3(bucket: str | None, prefix: str, cloud: str | None, create: bool = False) -> "S3Store":
    """Without a name, the user's own bucket."""
    from nanochat.store.bucket import own_bucket  # here, so that a local store needs no boto3
    from nanochat.store.s3 import CLIENT, S3Store, as_os_errors, aws_session

    with as_os_errors(f"s3://{bucket}" if bucket else "your own bucket"):
        session = aws_session(on_ec2=cloud == "aws" or is_ec2())
        return S3Store(session.client("s3", config=CLIENT), bucket, prefix) if bucket else own_bucket(session, create)


def check_store(store: Store) -> None:
    folder, probe = f"probes/{uuid.uuid4().hex}", os.urandom(16)
    key = f"{folder}/probe"
    gives_back = store.create(key, probe) and store.read(key) == probe
    overwrites = store.create(key, b"another") or store.ignores_if_match(key)
    store.delete(folder)
    if not gives_back:
        raise OSError("it does not give back what was written")
    if overwrites:
        raise OSError("it ignores conditional writes (If-None-Match and If-Match), which keep two VMs off one run")
