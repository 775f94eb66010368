"""A store in S3, or behind any endpoint that speaks it (AWS_ENDPOINT_URL_S3) and has conditional writes."""

import math
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import boto3
import pyarrow as pa
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore import exceptions as errors
from botocore.config import Config
from s3transfer.exceptions import RetriesExceededError
from urllib3.exceptions import HTTPError

from nanochat.errors import StoreUnavailable
from nanochat.stop import clock
from nanochat.store.storage import Store, atomic_path

PART_BYTES = 8 * 2**20
PARTS_AT_ONCE = 16
MAX_PARTS = 10_000
TRANSFERS = TransferConfig(
    multipart_threshold=PART_BYTES,
    multipart_chunksize=PART_BYTES,
    max_concurrency=PARTS_AT_ONCE,
    preferred_transfer_client="classic",
)
CLIENT = Config(
    connect_timeout=5,
    read_timeout=10,
    retries={"mode": "standard", "total_max_attempts": 4},
    max_pool_connections=3 * PARTS_AT_ONCE,
    # Manifests carry checksums of their own; more passes over 2 GB would only eat into a 30-second notice.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
    s3={"payload_signing_enabled": False},
)
CONFLICT_TRIES = 5


def aws_session(on_ec2: bool) -> Any:
    if not on_ec2:  # or boto3 would look for credentials at the metadata address
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    return boto3.Session()


def is_aws(client: Any) -> bool:
    return bool(client.meta.endpoint_url.endswith(".amazonaws.com"))


def http_status(error: errors.ClientError) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


@contextmanager
def as_os_errors(what: str, trusted: bool = False) -> Iterator[None]:
    """Where credentials have worked, a refusal may pass: a token is being renewed, or a policy is spreading."""
    try:
        yield
    except errors.ClientError as error:
        code, status = error.response.get("Error", {}).get("Code"), http_status(error)
        if code in ("NoSuchKey", "404"):
            raise FileNotFoundError(f"{what} does not exist") from error
        is_busy = status >= 500 or status in (409, 429) or code in ("RequestTimeout", "NoSuchUpload")
        passing = is_busy or (trusted and status in (400, 401, 403))
        raise (StoreUnavailable if passing else OSError)(f"{what}: {error}") from error
    except (errors.NoCredentialsError, errors.PartialCredentialsError) as error:
        cause = "there are no AWS credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        raise (StoreUnavailable if trusted else OSError)(cause) from error
    except (errors.ParamValidationError, errors.ProfileNotFound, ValueError) as error:
        raise OSError(f"{what}: {str(error).splitlines()[-1][:200]}") from error
    except (errors.BotoCoreError, Boto3Error, RetriesExceededError, HTTPError) as error:
        raise StoreUnavailable(f"{what}: {error}") from error


class S3Store(Store):
    remote = True

    def __init__(self, client: Any, bucket: str, prefix: str = "") -> None:
        self._client, self._bucket = client, bucket
        self._prefix = prefix.strip("/") + "/" if prefix.strip("/") else ""
        self.uri = f"s3://{bucket}/{self._prefix}".rstrip("/")
        self._etags: dict[str, str] = {}
        self._counting = threading.Lock()

    def _count(self, size: int, fetched: bool = False) -> None:
        with self._counting:
            self.transferred += size
            self.fetched += size * fetched
        clock.beat()

    def read(self, key: str) -> bytes:
        with self._on(key) as where:
            return bytes(self._client.get_object(**where)["Body"].read())

    def write(self, key: str, data: bytes | memoryview, check: Callable[[], None] = lambda: None) -> None:
        check()
        with self._on(key) as where:
            if len(data) <= PART_BYTES:
                self._client.put_object(Body=bytes(data), **where)
                self._count(len(data))
            else:
                self._write_in_parts(where, pa.py_buffer(data), check)

    def upload(self, key: str, path: Path) -> None:
        with self._on(key) as where:
            self._client.upload_file(str(path), Config=TRANSFERS, Callback=self._count, **where)

    def create(self, key: str, data: bytes) -> bool:
        # A refusal may be the answer to our own retry, if the first reply was lost.
        return self._put_if(key, data, IfNoneMatch="*") is not None or self.read(key) == data

    def extend(self, key: str, data: bytes) -> None:
        # Conditional, because a request that timed out can still arrive, after a later and longer one.
        for _ in range(CONFLICT_TRIES):
            condition = {"IfMatch": self._etags[key]} if key in self._etags else {"IfNoneMatch": "*"}
            if etag := self._put_if(key, data, **condition):
                self._etags[key] = etag
                return
            self._etags[key] = self._etag(key)
        raise StoreUnavailable(f"{self.uri}/{key} keeps changing")

    def ignores_if_match(self, key: str) -> bool:
        etag = self._etag(key)
        taken = self._put_if(key, b"new", IfMatch=etag) or self.read(key) == b"new"  # its reply may have been lost
        return not taken or bool(self._put_if(key, b"stale", IfMatch=etag))

    def listing(self, folder: str) -> dict[str, tuple[int, str]]:
        return {key.removeprefix(f"{folder}/"): about for key, about in self.objects(f"{folder}/").items()}

    def objects(self, prefix: str) -> dict[str, tuple[int, str]]:
        found = self._list("list_objects_v2", prefix, "Contents")
        return {item["Key"][len(self._prefix) :]: (item["Size"], item["ETag"]) for item in found}

    def aws_region(self) -> str | None:
        if not is_aws(self._client):
            return None
        with as_os_errors(self.uri, self.trusted):
            return str(self._client.head_bucket(Bucket=self._bucket).get("BucketRegion"))

    def folders(self, folder: str) -> list[str]:
        found = self._list("list_objects_v2", f"{folder}/", "CommonPrefixes", Delimiter="/")
        return sorted(item["Prefix"].split("/")[-2] for item in found)

    def delete(self, folder: str) -> None:
        self.abandon_uploads(folder)
        for name in self.sizes(folder):
            self.remove(f"{folder}/{name}")

    def abandon_uploads(self, folder: str) -> None:
        for upload in self._list("list_multipart_uploads", f"{folder}/", "Uploads"):
            with as_os_errors(self.uri, self.trusted), suppress(self._client.exceptions.NoSuchUpload):
                self._client.abort_multipart_upload(Bucket=self._bucket, Key=upload["Key"], UploadId=upload["UploadId"])

    def remove(self, key: str) -> None:
        with self._on(key) as where:
            self._client.delete_object(**where)

    def download(self, key: str, path: Path) -> None:
        with atomic_path(path, durable=False) as temporary, temporary.open("wb") as file, self._on(key) as where:
            self._client.download_fileobj(
                Fileobj=file, Config=TRANSFERS, Callback=partial(self._count, fetched=True), **where
            )

    @contextmanager
    def as_file(self, key: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="nanochat-") as folder:
            self.download(key, Path(folder, Path(key).name))
            yield Path(folder, Path(key).name)

    def _write_in_parts(self, where: dict[str, str], data: pa.Buffer, check: Callable[[], None]) -> None:
        """By hand, because boto3's own uploader copies each part, which added half of the state's size to memory."""
        where = where | {"UploadId": self._client.create_multipart_upload(**where)["UploadId"]}
        size = max(PART_BYTES, math.ceil(data.size / MAX_PARTS))

        def send(index: int) -> dict[str, Any]:
            check()
            part = data[index * size : (index + 1) * size]
            reply = self._client.upload_part(Body=pa.BufferReader(part), PartNumber=index + 1, **where)
            self._count(part.size)
            return {"PartNumber": index + 1, "ETag": reply["ETag"]}

        try:
            with ThreadPoolExecutor(PARTS_AT_ONCE) as pool:
                parts = list(pool.map(send, range(math.ceil(data.size / size))))
            self._client.complete_multipart_upload(MultipartUpload={"Parts": parts}, **where)
        except Exception:
            with suppress(errors.BotoCoreError, errors.ClientError):  # pruning gets another chance
                self._client.abort_multipart_upload(**where)
            raise

    def _put_if(self, key: str, data: bytes, **condition: str) -> str | None:
        """The new ETag, or None if the condition does not hold."""
        with self._on(key) as where:
            tries = 0
            while True:
                try:
                    return str(self._client.put_object(Body=data, **where, **condition)["ETag"])
                except errors.ClientError as error:
                    if http_status(error) == 412:
                        return None
                    if http_status(error) != 409 or (tries := tries + 1) == CONFLICT_TRIES:
                        raise
                    time.sleep(0.1 * tries)

    def _etag(self, key: str) -> str:
        with self._on(key) as where:
            return str(self._client.head_object(**where)["ETag"])

    def _list(self, operation: str, prefix: str, field: str, **options: str) -> list[dict[str, Any]]:
        with as_os_errors(self.uri, self.trusted):
            pages = self._client.get_paginator(operation).paginate(
                Bucket=self._bucket, Prefix=self._prefix + prefix, **options
            )
            return [item for page in pages for item in page.get(field, [])]

    @contextmanager
    def _on(self, key: str) -> Iterator[dict[str, str]]:
        with as_os_errors(f"{self.uri}/{key}", self.trusted):
            yield {"Bucket": self._bucket, "Key": self._prefix + key}
