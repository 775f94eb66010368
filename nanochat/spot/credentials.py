"""What a VM is trusted with: a key to the store, and the rights on its own cloud that it needs to remove itself."""

import json
import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import boto3
import yaml

from nanochat.config import user_path
from nanochat.errors import UserError
from nanochat.spot.skypilot import checkout
from nanochat.stop import clock
from nanochat.store.locations import check_store
from nanochat.store.s3 import CLIENT, S3Store, as_os_errors, is_aws

KEY_ID, SECRET, TOKEN = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"
OWN_KEY = ("NANOCHAT_STORE_ACCESS_KEY_ID", "NANOCHAT_STORE_SECRET_ACCESS_KEY")
TO_GIVE_A_KEY = f"make a key that has only the store's policy (docs/spot.md), and set {' and '.join(OWN_KEY)}"
LONGEST_TOKEN_S = 36 * 3600  # the most that AWS grants
NEBIUS_TOKEN, NEBIUS_TOKEN_S = "~/.nebius/NEBIUS_IAM_TOKEN.txt", 12 * 3600
HAVE_ROLES = ("aws", "gcp", "azure")
# SkyPilot has no switch for the files of other clouds.
CAN_BE_WITHHELD = (*HAVE_ROLES, "nebius", "kubernetes", "ssh", "slurm", "oci", "vast")


@dataclass(frozen=True)
class StoreKey:
    secrets: dict[str, str]
    expires: float = math.inf


def store_policy(store: str, to_read: Iterable[str] = ()) -> dict[str, Any]:
    """All that a VM asks of S3. `to_read` has the addresses of text or checkpoints outside the store."""

    def allow(actions: str, places: Iterable[str]) -> dict[str, Any]:
        resources = sorted({f"arn:aws:s3:::{place.removeprefix('s3://')}" for place in places})
        return {"Effect": "Allow", "Action": [f"s3:{action}" for action in actions.split()], "Resource": resources}

    prefixes = [re.split(r"[*?\[]", address)[0] for address in to_read]
    statements = [
        allow("GetObject PutObject DeleteObject AbortMultipartUpload", [f"{store}/*"]),
        allow("ListBucket ListBucketMultipartUploads", [address.split("/")[2] for address in (store, *prefixes)]),
    ]
    if prefixes:
        statements.append(allow("GetObject", [f"{prefix}{'/' * (prefix.count('/') < 3)}*" for prefix in prefixes]))
    return {"Version": "2012-10-17", "Statement": statements}


def store_key(session: Any, store: str, to_read: Iterable[str]) -> StoreKey:
    """The user's key for VMs; or else one that is derived from theirs, and can do no more than use the store."""
    s3, sts = (session.client(name, config=CLIENT) for name in ("s3", "sts"))
    if any(own := [os.environ.get(name, "") for name in OWN_KEY]):
        if not all(own):
            raise UserError(f"Set both {' and '.join(OWN_KEY)}, or neither.")
        key = StoreKey(dict(zip((KEY_ID, SECRET), own, strict=True)))
    elif (keys := session.get_credentials()).token:
        raise UserError(f"Your AWS credentials are temporary, so no key can be derived from them; {TO_GIVE_A_KEY}.")
    elif is_aws(sts) and not is_aws(s3):  # another provider's, which AWS does not know
        return StoreKey({KEY_ID: keys.access_key, SECRET: keys.secret_key})
    else:
        key = _derived_key(sts, json.dumps(store_policy(store, to_read)))
    as_the_vm = boto3.Session(region_name=session.region_name, **{k.lower(): v for k, v in key.secrets.items()})
    bucket, _, prefix = store.removeprefix("s3://").partition("/")
    try:
        check_store(S3Store(as_the_vm.client("s3", endpoint_url=s3.meta.endpoint_url, config=CLIENT), bucket, prefix))
    except OSError as error:
        raise UserError(f"The VM's key cannot use the store ({error}). Give it the policy in docs/spot.md.") from error
    return key


def _derived_key(sts: Any, policy: str) -> StoreKey:
    try:
        with as_os_errors("sts:GetFederationToken"):
            reply = sts.get_federation_token(Name="nanochat", Policy=policy, DurationSeconds=LONGEST_TOKEN_S)
            made = reply["Credentials"]
    except Exception as error:  # what is not AWS may answer anything
        raise UserError(
            f"No key for the VM could be derived from yours ({error}). Allow sts:GetFederationToken, or "
            f"{TO_GIVE_A_KEY}. If the store is not in AWS, name its address in AWS_ENDPOINT_URL_S3."
        ) from error
    secrets = {KEY_ID: made["AccessKeyId"], SECRET: made["SecretAccessKey"], TOKEN: made["SessionToken"]}
    return StoreKey(secrets, made["Expiration"].timestamp())


def endpoint_and_region(session: Any) -> dict[str, str]:
    """As environment variables, since SkyPilot passes on neither AWS_PROFILE nor ~/.aws/config."""
    client = session.client("s3")
    found = {"AWS_DEFAULT_REGION": session.region_name} if session.region_name else {}
    return found | ({} if is_aws(client) else {"AWS_ENDPOINT_URL_S3": client.meta.endpoint_url})


def sky_config(cloud: str) -> list[str]:
    """Flags that keep other clouds' files off a job on this cloud. They change no file of the user's."""
    settings = {f"{other}.remote_identity": "NO_UPLOAD" for other in CAN_BE_WITHHELD if other != cloud}
    if cloud in HAVE_ROLES and not _has_own_identity(cloud):
        settings[f"{cloud}.remote_identity"] = "SERVICE_ACCOUNT"
    settings["jobs.force_disable_cloud_bucket"] = "true"  # a bucket for the checkout would need yet another key
    return [word for name, value in settings.items() for word in ("--config", f"{name}={value}")]


def _has_own_identity(cloud: str) -> bool:
    files = user_path(os.environ.get("SKYPILOT_GLOBAL_CONFIG", "~/.sky/config.yaml")), checkout() / ".sky.yaml"
    configs = [yaml.safe_load(file.read_bytes()) or {} for file in files if file.exists()]
    chosen = [(config.get(cloud) or {}).get("remote_identity") for config in configs]
    return any(identity not in (None, "LOCAL_CREDENTIALS") for identity in chosen)


def check_lasts(cloud: str, key: StoreKey, seconds: float) -> None:
    """A VM whose credentials run out loses its store, or cannot remove itself."""
    end = clock.now() + seconds
    if key.expires < end:
        raise UserError(
            f"The job may last {seconds / 3600:.1f} hours, and a key that is derived from yours would expire sooner. "
            f"Lower --max-dollars, or {TO_GIVE_A_KEY}."
        )
    if cloud != "nebius":
        return
    if (token := user_path(NEBIUS_TOKEN)).exists() and token.stat().st_mtime + NEBIUS_TOKEN_S < end:
        raise UserError(
            f"The token in {NEBIUS_TOKEN} lasts 12 hours and would expire before the job ends, so its VM could not "
            f"remove itself. Renew it with `nebius iam get-access-token > {NEBIUS_TOKEN}`, or delete it and use a "
            "service account, as in docs/spot.md."
        )
    if (file := user_path("~/.aws/credentials")).exists() and "[nebius]" in file.read_text(errors="replace"):
        raise UserError(
            f"{file} has a [nebius] profile, for which SkyPilot would copy the whole file to the VM, with your AWS "
            "keys. Move that profile to a file of its own."
        )
