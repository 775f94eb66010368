"""What a VM and its controller are trusted with, by SkyPilot's own code and by a store that enforces policies."""

import json
import os
import re
import shlex
import subprocess
import time
from pathlib import Path

import pytest

from corpora import write
from helpers import ROOT, flags, problems, sigterm_after
from nanochat.errors import UserError
from nanochat.spot.credentials import StoreKey, check_lasts

SKY_BIN = ROOT / ".venv/sky/bin"
FILES = {
    ".aws/credentials": "[default]\naws_access_key_id=admin-key\naws_secret_access_key=admin-secret\n",
    ".config/gcloud/credentials.db": "made up",
    ".config/gcloud/application_default_credentials.json": "{}",
    ".nebius/credentials.json": "{}",
    ".nebius/NEBIUS_TENANT_ID.txt": "tenant",
}


def policies_in_the_manual():
    text = (ROOT / "docs/spot.md").read_text().replace("ACCOUNT_ID", "123456789012")
    return [json.loads(block) for block in re.findall(r"(?s)```json\n(.*?)```", text)]


@pytest.mark.skipif(not SKY_BIN.exists(), reason="needs SkyPilot's own environment, which `make test` builds")
@pytest.mark.parametrize("cloud", ["aws", "nebius"])
def test_skypilot_gives_a_machine_no_other_clouds_files_and_only_the_stores_key(sky, tmp_path, monkeypatch, cloud):
    for name, text in FILES.items():
        write(tmp_path / name, text.encode())
    config = write(tmp_path / ".sky/config.yaml", b"allowed_clouds: [aws, gcp, nebius]\n")
    monkeypatch.setenv("HF_TOKEN", "it's #a $secret")
    assert sky.launch("--yes", "--prepare", 0, f"--sky-args=--infra {cloud}").code == 0
    (call,) = sky.calls()

    words = call["words"][2:]
    anywhere = {"resources": {}, "workdir": None}  # a region would be looked up on the network
    words[4] = write(Path("task.yaml"), json.dumps(call["task"] | anywhere).encode())
    if "--secret-file" in words:
        words[words.index("--secret-file") + 1] = write(Path("secrets"), call["secret_file"].encode())
    env = {name: value for name, value in call["environment"].items() if not name.endswith("_FILE")}
    env["PATH"] = f"{SKY_BIN}:{os.defpath}"
    asked = [SKY_BIN / "python", "-I", ROOT / "tests/spot/ask_skypilot.py", *words]
    done = subprocess.run(asked, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    answer = json.loads(done.stdout.splitlines()[-1])

    # A new controller is on the job's cloud. One that is left from another cloud must be able to start this job.
    nebius = ["~/.nebius/NEBIUS_TENANT_ID.txt", "~/.nebius/credentials.json"]
    on = {"aws": {"aws": [], "nebius": ["~/.aws/credentials"]}, "nebius": {"aws": nebius, "nebius": nebius}}
    assert answer["files"] == on[cloud] and not answer["workdir_needs_bucket"] and answer["has_callback"]
    assert answer["secrets"]["HF_TOKEN"] == os.environ["HF_TOKEN"]
    assert answer["secrets"]["AWS_SESSION_TOKEN"] and "test-secret-key" not in str(answer)
    assert Path(config).read_text() == "allowed_clouds: [aws, gcp, nebius]\n"


def test_the_manuals_policies_suffice_for_a_first_launch_and_the_vms_key_for_its_run(cli, sky, s3, monkeypatch):
    statements = [each for policy in policies_in_the_manual() for each in policy["Statement"]]
    s3.iam.policies["test-access-key"] = {"Statement": statements}
    cli.settings |= {"store": "s3", "save_every": 1, "price_per_hour": 1}
    assert sky.launch("--yes", "--upload-text", *flags(cli.settings)).json["started"] == ["tiny"] and not s3.iam.denied
    assert {"s3:CreateBucket", "sts:GetFederationToken"} <= s3.iam.used

    (call,) = sky.calls()
    for name, value in call["secrets"].items():
        monkeypatch.setenv(name, value)
    train = ["train", "--json", *shlex.split(call["envs"]["SETTINGS"])]
    with sigterm_after(3):
        assert cli(*train).code == 75
    assert cli(*train).json["status"] == "finished" and not s3.iam.denied
    assert cli(*train, "--store", f"s3://{s3.bucket}/other").refused("cannot be used")
    assert cli(*train, "--store", "s3").code != 0 and ("sts:GetCallerIdentity", "*") in s3.iam.denied


@pytest.mark.skipif(not SKY_BIN.exists(), reason="needs SkyPilot's own environment, which `make test` builds")
def test_the_manuals_policy_allows_each_call_in_skypilots_aws_provisioner():
    allowed = {
        action for policy in policies_in_the_manual() for each in policy["Statement"] for action in each["Action"]
    }
    (package,) = SKY_BIN.parent.glob("lib/*/site-packages/sky")
    source = "".join((package / "provision/aws" / name).read_text() for name in ("config.py", "instance.py"))
    calls = {
        "create_instances": "ec2:RunInstances",
        "create_tags": "ec2:CreateTags",
        "modify_attribute": "ec2:ModifyInstanceAttribute",
        "terminate": "ec2:TerminateInstances",
        "stop": "ec2:StopInstances",
        "start_instances": "ec2:StartInstances",
        "authorize_ingress": "ec2:AuthorizeSecurityGroupIngress",
        "authorize_egress": "ec2:AuthorizeSecurityGroupEgress",
        "attach_policy": "iam:AttachRolePolicy",
        "put": "iam:PutRolePolicy",
        "add_role": "iam:AddRoleToInstanceProfile",
        "create_role": "iam:CreateRole",
        "create_instance_profile": "iam:CreateInstanceProfile",
        "create_security_group": "ec2:CreateSecurityGroup",
    }
    for name in re.findall(r"[.'\"](describe_\w+)", source):
        calls[name] = "ec2:" + name.title().replace("_", "")
    made = set(re.findall(r"\.((?:create|authorize|attach|add|put|modify|run|delete|revoke)_?[a-z_]*)\(", source))
    made -= {"add", "create_placement_group", "delete_placement_group"}  # of a set, and only with network_tier: best
    calls["delete"] = "ec2:DeleteSecurityGroup"
    assert made - set(calls) == set() and set(calls.values()) - allowed == set()


def test_without_a_derived_key_a_job_needs_the_users_own_and_that_must_work(sky, s3, monkeypatch):
    monkeypatch.setenv("TEST_CLOUDS", "Nebius")
    everything = {"Action": ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:ListBucket"], "Resource": "*"}
    everything["Action"].append("s3:ListBucketMultipartUploads")
    s3.iam.policies |= {"test-access-key": {"Statement": [everything]}, "own-key": {"Statement": []}}
    assert "NANOCHAT_STORE_ACCESS_KEY_ID" in problems(sky.launch("--yes"))[0]
    monkeypatch.setenv("NANOCHAT_STORE_ACCESS_KEY_ID", "own-key")
    monkeypatch.setenv("NANOCHAT_STORE_SECRET_ACCESS_KEY", "own-secret")
    assert "cannot use the store" in problems(sky.launch("--yes"))[0]
    del s3.iam.policies["own-key"]
    assert sky.launch("--yes").code == 0
    assert sky.calls()[0]["secrets"] == {"AWS_ACCESS_KEY_ID": "own-key", "AWS_SECRET_ACCESS_KEY": "own-secret"}
    assert "own-secret" not in str(sky.calls()[0]["environment"])


def test_a_nebius_token_that_would_expire_and_a_profile_that_would_leak_are_refused(sky, tmp_path):
    token = write(tmp_path / ".nebius/NEBIUS_IAM_TOKEN.txt", b"token")
    check_lasts("nebius", StoreKey({}), 2 * 3600)
    os.utime(token, (0, time.time() - 11 * 3600))
    assert "nebius iam get-access-token" in problems(sky.launch("--check"))[0]
    Path(token).unlink()
    write(tmp_path / ".aws/credentials", b"[nebius]\n")
    with pytest.raises(UserError, match=r"\[nebius\] profile"):
        check_lasts("nebius", StoreKey({}), 2 * 3600)


def test_a_derived_key_must_outlast_the_job():
    with pytest.raises(UserError, match="would expire sooner"):
        check_lasts("aws", StoreKey({}, expires=time.time() + 3600), 2 * 3600)


def test_the_users_own_secrets_stay_off_the_command_line_and_their_own_role_stands(sky, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "from-the-shell")
    write(tmp_path / ".sky/config.yaml", b"aws: {remote_identity: my-role}\n")
    given = "--sky-args=--infra aws --secret MLFLOW_TRACKING_TOKEN --secret B=spelt-out"
    assert sky.launch("--yes", "--prepare", 0, given).code == 0
    (call,) = sky.calls()
    assert (call["secrets"]["MLFLOW_TRACKING_TOKEN"], call["secrets"]["B"]) == ("from-the-shell", "spelt-out")
    assert not re.search("from-the-shell|spelt-out|aws.remote_identity", str([call["words"], call["environment"]]))


def test_a_store_that_ignores_if_match_is_refused(cli, s3, monkeypatch):
    s3.drops = "If-Match"
    assert cli.train().refused("If-Match")
