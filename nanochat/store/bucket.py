"""The default store: a private bucket in the user's own AWS account."""

import logging
from typing import Any

from botocore.exceptions import ClientError
from botocore.parsers import ResponseParserError

from nanochat.cloud import known_cloud, skypilot_cluster
from nanochat.errors import NoBucketYet, UserError
from nanochat.store.s3 import CLIENT, S3Store, http_status, is_aws

_NO_PUBLIC_ACCESS = dict.fromkeys(
    ("BlockPublicAcls", "IgnorePublicAcls", "BlockPublicPolicy", "RestrictPublicBuckets"), True
)
_DROP_ABANDONED_UPLOADS = {
    "ID": "drop-abandoned-uploads",
    "Status": "Enabled",
    "Filter": {"Prefix": ""},
    "AbortIncompleteMultipartUpload": {"DaysAfterInitiation": 1},
}

log = logging.getLogger(__name__)


def own_bucket(session: Any, create: bool) -> S3Store:
    vm_region = skypilot_cluster().get("region") if known_cloud() == "aws" else None
    region = vm_region or session.region_name or "us-east-1"
    account = _account(session, region)
    bucket, client = f"nanochat-{account}", session.client("s3", region_name=region, config=CLIENT)

    # Anyone can take a bucket's name first, so every request insists on the owner.
    def insist_on_owner(params: dict[str, Any], model: Any, **_: Any) -> None:
        if "ExpectedBucketOwner" in model.input_shape.members:
            params["ExpectedBucketOwner"] = account

    client.meta.events.register("before-parameter-build.s3", insist_on_owner)
    try:
        client.head_bucket(Bucket=bucket)
    except ClientError as error:
        if http_status(error) == 403:
            raise UserError(
                f"The bucket {bucket} belongs to another account, or these credentials may not list it. "
                "Grant the policy in docs/spot.md, or name a store of your own as s3://BUCKET/PREFIX."
            ) from error
        if http_status(error) != 404:
            raise
        if not create:
            raise NoBucketYet(f"There is no bucket {bucket} yet. The first `launch` or `train` makes it.") from error
        if not (vm_region or session.region_name):
            log.warning("No AWS region is set, so the bucket is made in %s. Set AWS_DEFAULT_REGION.", region)
        _create(client, bucket, region)
    return S3Store(client, bucket)


def _account(session: Any, region: str) -> str:
    s3, sts = (session.client(name, region_name=region, config=CLIENT) for name in ("s3", "sts"))
    elsewhere = UserError(
        f"--store s3 is a bucket named after your AWS account, and {s3.meta.endpoint_url} is not AWS. "
        "Name the bucket, as in --store s3://BUCKET/PREFIX."
    )
    if is_aws(sts) and not is_aws(s3):
        raise elsewhere
    try:
        return str(sts.get_caller_identity()["Account"])
    except (ClientError, ResponseParserError, KeyError) as error:
        raise error if is_aws(s3) else elsewhere from None


def _create(client: Any, bucket: str, region: str) -> None:
    location = {} if region == "us-east-1" else {"CreateBucketConfiguration": {"LocationConstraint": region}}
    try:
        client.create_bucket(Bucket=bucket, **location)
    except client.exceptions.BucketAlreadyOwnedByYou:
        return
    client.put_public_access_block(Bucket=bucket, PublicAccessBlockConfiguration=_NO_PUBLIC_ACCESS)
    client.put_bucket_lifecycle_configuration(
        Bucket=bucket, LifecycleConfiguration={"Rules": [_DROP_ABANDONED_UPLOADS]}
    )
    log.info("Created the private bucket %s in %s.", bucket, region)
