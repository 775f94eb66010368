"""Run by SkyPilot's Python: which files and secrets would a `sky jobs launch` give machines on these clouds?"""

import json
import socket
import sys
from contextlib import suppress
from types import SimpleNamespace
from unittest import mock


def refuse(*arguments, **options):
    raise OSError("this test has no network")


socket.socket.connect = socket.getaddrinfo = refuse

from sky.backends import backend_utils  # noqa: E402
from sky.client.cli import command  # noqa: E402
from sky.utils import registry  # noqa: E402

import sky  # noqa: E402
from sky import check  # noqa: E402


class KnownError(Exception):
    """The answer is known, and the rest would need the cloud."""


def files_on(cloud):
    found = []

    def note(excluded, real=check.get_cloud_credential_file_mounts):
        found.extend(real(excluded))
        raise KnownError

    machine = mock.Mock(cloud=registry.CLOUD_REGISTRY.from_str(cloud), region="r", cluster_config_overrides={})
    with mock.patch.object(check, "get_cloud_credential_file_mounts", note), suppress(KnownError):
        backend_utils.write_cluster_config(machine, 1, "", "job", None, "", SimpleNamespace(name="r"))
    return sorted(found)


given = command.jobs_launch.make_context("launch", sys.argv[1:]).params  # which applies --config
secrets = command._merge_cli_and_file_vars([given["env_file"], given["secret_file"]], given["secret"])
task = sky.Task.from_yaml_config(json.loads(open(given["entrypoint"][0]).read()), given["env"], secrets)  # noqa: PTH123, SIM115
answer = {
    "files": {cloud: files_on(cloud) for cloud in ("aws", "nebius")},
    "secrets": {name: value.get_secret_value() for name, value in task.secrets.items()},
    "workdir_needs_bucket": not sky.skypilot_config.get_nested(("jobs", "force_disable_cloud_bucket"), False),
    "has_callback": bool(task.event_callback),
}
print(json.dumps(answer))
