import os
import threading

import pytest

from helpers import wait_for
from nanochat.checkpoint import Checkpoint
from nanochat.errors import StoreUnavailable
from nanochat.store import locations
from nanochat.store import s3 as s3_module
from nanochat.store.locations import open_store


@pytest.fixture(params=["local", "s3"])
def store(request, cli):
    return open_store(request.getfixturevalue("s3") and cli.settings["store"] if request.param == "s3" else None)


def once(fault, method):
    left = [fault]
    return lambda used, path: left.pop() if left and used == method else None


def test_both_stores_behave_alike(store, tmp_path):
    large = os.urandom(2 * s3_module.PART_BYTES + 5)
    store.write("a/b/large", memoryview(large))
    assert store.create("a/c/small", b"1") and not store.create("a/c/small", b"2")
    store.extend("ab/log", b"1")
    store.extend("ab/log", b"12")
    assert store.sizes("a") == {"b/large": len(large), "c/small": 1}
    assert store.folders("a") == ["b", "c"] and store.folders("none") == []
    with store.as_file("a/b/large") as path:
        assert path.read_bytes() == large
        store.upload("copy/large", path)
    store.download("copy/large", tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == large
    store.delete("a")
    assert store.sizes("a") == {} and store.read("ab/log") == b"12"
    with pytest.raises(FileNotFoundError):
        store.read("a/c/small")
    with pytest.raises(FileNotFoundError):
        store.download("a/c/small", tmp_path / "missing")


@pytest.mark.parametrize("fault", ["lose reply", 409, 500])
def test_conditional_writes_survive_a_bad_reply(cli, s3, fault):
    store = open_store(cli.settings["store"])
    for write in (lambda: store.create("claim", b"mine"), lambda: store.extend("log", b"1") is None):
        s3.fault = once(fault, "PUT")
        assert write()
    store.extend("log", b"12")
    assert (store.read("claim"), store.read("log")) == (b"mine", b"12")


def test_a_request_that_arrives_late_cannot_shorten_the_journal(cli, s3):
    store = open_store(cli.settings["store"])
    store.extend("log", b"1")
    store.extend("log", b"12")
    late = s3.requests[-1][2]
    store.extend("log", b"123")
    with pytest.raises(s3.client.exceptions.ClientError, match="PreconditionFailed"):
        s3.client.put_object(Bucket=s3.bucket, Key="team/log", Body=b"12", IfMatch=late["If-Match"])


def test_a_passing_fault_is_told_from_a_lasting_one(cli, s3, no_retries):
    store = open_store(cli.settings["store"])
    for fault, passing in ((503, True), ("hang up", True), (403, False)):
        s3.fault = lambda method, path, fault=fault: fault
        for action in (lambda: store.read("key"), lambda: store.write("key", b"1"), lambda: store.sizes("key")):
            with pytest.raises(OSError) as raised:
                action()
            assert isinstance(raised.value, StoreUnavailable) == passing


def test_a_download_that_keeps_breaking_is_a_passing_fault(cli, s3, tmp_path):
    store = open_store(cli.settings["store"])
    store.write("key", b"0123456789")
    s3.fault = lambda method, path: "cut short" if method == "GET" else None
    with pytest.raises(StoreUnavailable):
        store.download("key", tmp_path / "file")
    assert not list(tmp_path.glob("*file*"))


@pytest.mark.parametrize("fault", [403, "hang up"])
def test_a_store_that_takes_no_write_is_refused_before_any_work(cli, s3, home, fault, no_retries, monkeypatch):
    monkeypatch.setattr(locations, "CHECK_PATIENCE_S", 0)
    s3.fault = lambda method, path: fault if method == "PUT" else None
    assert cli.train().refused(s3.bucket, "--store")
    assert not (home / "tokenizers").exists()


def test_a_missing_bucket_and_missing_credentials_are_named(cli, s3, monkeypatch):
    assert cli.train(store="s3://no-such-bucket").refused("NoSuchBucket")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert cli.train().refused("no AWS credentials")


def test_the_metadata_address_is_off_unless_this_is_ec2(monkeypatch):
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    s3_module.aws_session(on_ec2=False)
    assert os.environ["AWS_EC2_METADATA_DISABLED"] == "true"


def test_the_default_bucket_is_made_private_and_its_owner_is_insisted_on(cli, s3, monkeypatch):
    monkeypatch.setenv("SKYPILOT_CLUSTER_INFO", '{"cloud": "AWS", "region": "us-west-2"}')
    bucket = "nanochat-123456789012"
    assert cli("runs", "--store", "s3").refused("no bucket")
    assert cli.train(store="s3", cloud="none").json["attempts"][0]["execution"]["store"] == f"s3://{bucket}"
    assert all(s3.client.get_public_access_block(Bucket=bucket)["PublicAccessBlockConfiguration"].values())
    assert s3.client.get_bucket_location(Bucket=bucket)["LocationConstraint"] == "us-west-2"
    on_objects = [headers for _, path, headers in s3.requests if path.startswith(f"/{bucket}/")]
    assert {headers["x-amz-expected-bucket-owner"] for headers in on_objects} == {"123456789012"}
    s3.fault = lambda method, path: 403 if bucket in path else None
    assert cli.train(store="s3", cloud="none").refused("another account")


@pytest.mark.slow
def test_a_periodic_save_holds_up_no_step_and_counts_only_once_stored(cli, s3):
    release, seen = threading.Event(), {}

    def hold_the_upload_until_training_has_moved_on(method, path):
        if method == "PUT" and "optimizer" in path and not release.is_set():
            history = wait_for(lambda: (h := cli.history()) and h.latest("step").get("step") == 30 and h)
            seen["saved"] = history.latest("checkpoint")
            release.set()

    s3.fault = hold_the_upload_until_training_has_moved_on
    assert cli.train(num_iterations=30, save_minutes=1e-9).json["checkpoint_step"] == 30
    assert seen == {"saved": {}}


def test_another_providers_endpoint_needs_a_named_bucket(cli, s3):
    s3.fault = lambda method, path: 400 if (method, path) == ("POST", "/") else None  # it has no STS
    assert cli.train(store="s3").refused("is not AWS", "s3://BUCKET/PREFIX")


def test_pruning_that_is_cut_short_leaves_no_upload_in_a_folder_that_cannot_be_seen(cli, s3, no_retries):
    folder = "runs/tiny/checkpoints/attempt0001-step0000003"
    store = open_store(cli.settings["store"])
    store.write(f"{folder}/meta.json", b"{}")
    s3.client.create_multipart_upload(Bucket=s3.bucket, Key=f"team/{folder}/model.safetensors")
    s3.fault = lambda method, path: None if s3.objects(folder) else "hang up"
    with pytest.raises(OSError):
        Checkpoint(store, folder).delete()
    assert not s3.unfinished_uploads()
