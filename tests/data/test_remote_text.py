"""Text in S3, and on a Hugging Face hub that is mocked on loopback."""

import bz2
import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest

from chats import records, save
from corpora import TEXTS, saved, write
from helpers import ROOT, QuietHandler, flags, serving, sigterm_after
from nanochat.data import sources


@pytest.fixture
def expected(cli):
    return cli.prepare(data=write(Path("own.jsonl"), saved("jsonl")), store="local").json


def put(s3, key, data):
    s3.client.put_object(Bucket=s3.bucket, Key=key, Body=data)
    return f"s3://{s3.bucket}/{key}"


@pytest.mark.slow
def test_an_s3_prefix_glob_or_object_gives_the_rows_of_a_local_file(cli, s3, expected):
    put(s3, "text/a.csv", saved("csv", TEXTS[:100])), put(s3, "text/b/c.parquet", saved("parquet", TEXTS[100:]))
    for key in ("text/", "text/.hidden.txt", "text/README.md", "text-old/a.txt"):
        put(s3, key, b"Not this.")
    put(s3, "whole/all.jsonl", saved("jsonl")), put(s3, "whole/all.jsonl.old.txt", b"Nor this.")
    put(s3, "whole/old/a.jsonl", b'"Nor this."')
    for ending in ("text", "text/", "text/**/[ac].*", "whole/all.jsonl", "whole/*.jsonl"):
        assert cli.prepare(data=f"s3://{s3.bucket}/{ending}").json == expected, ending
    assert cli.prepare(data=f"s3://{s3.bucket}/nothing").refused("matches no object")
    assert cli.prepare(data="s3://no-such-bucket/text").refused("cannot be listed", "NoSuchBucket")


@pytest.mark.slow
def test_conversations_in_s3_or_a_data_set_are_those_of_a_local_file(cli, s3):
    cli.train(max_seq_len=64, num_iterations=1)
    rows, common = records("ShareGPT"), flags({"model": "tiny", "store": cli.settings["store"], "tracking": 0})
    put(s3, "chats/a.csv", save(rows[:9], "csv", Path("a")).read_bytes())
    put(s3, "chats/b.json", save(rows[9:], "json", Path("b")).read_bytes())
    runs = [
        cli("sft", "--json", "--data", data, "--num-iterations", 1, "--report", 0, *common).json
        for data in (save(rows, "parquet", Path("set/train")), f"s3://{s3.bucket}/chats", "hf:set")
    ]
    assert len({run["name"] for run in runs}) == 3 and len({run["weights_sha256"] for run in runs}) == 1


def test_shards_in_s3_are_read_as_those_in_a_folder(cli, s3, corpus):
    for path in corpus.iterdir():
        put(s3, f"shards/{path.name}", path.read_bytes())
    assert cli.prepare(data=f"s3://{s3.bucket}/shards").json == cli.prepare().json


@pytest.mark.slow
def test_a_new_machine_resumes_without_reading_the_text_and_sees_a_change(cli, s3, monkeypatch, home):
    cli.settings["data"] = put(s3, "text/a.jsonl", saved("jsonl", gaps=True))
    cli.prepare()
    with sigterm_after(3):
        assert cli.train().code == 75
    monkeypatch.setenv("NANOCHAT_HOME", str(home / "new machine"))
    s3.requests.clear()
    resumed = cli.train()
    assert resumed.json["status"] == "finished" and "Skipped as null or empty: 4" in resumed.err
    assert not [path for _, path, _ in s3.requests if urlparse(path).path.endswith("text/a.jsonl")]
    put(s3, "text/a.jsonl", saved("jsonl"))
    assert cli.train().refused("its files have changed")


def test_a_data_set_is_streamed_only_as_far_as_the_run_needs(cli, expected, monkeypatch):
    write(Path("set/train.jsonl"), saved("jsonl", column="Story", gaps=True))
    assert cli.prepare(data="hf:set").refused("hf:", "--text-column", "'Story'")
    assert cli.prepare(data="hf:set::test").refused("cannot be read", "train")
    cli.settings |= {"data": "hf:set", "text_column": "story"}
    assert cli.prepare().json == expected | {"empty_documents": 4}
    write(Path("set/train_2.jsonl.bz2"), bz2.compress(saved("jsonl", TEXTS[:3], "Story")))
    assert cli.prepare().json["corpus_documents"] == len(TEXTS) + 3
    monkeypatch.setattr(sources, "SHARD_CHARS", 6000)
    assert 100 < cli.prepare().json["corpus_documents"] < 200


def test_a_folder_from_save_to_disk_is_read_and_a_wrong_path_is_not_blamed_on_the_network(cli, expected):
    from datasets import Dataset, DatasetDict

    texts = Dataset.from_dict({"text": TEXTS})
    texts.save_to_disk("one"), DatasetDict(train=texts, test=texts.select([0])).save_to_disk("splits")
    for folder in ("one", "splits"):
        assert cli.prepare(data=f"hf:{folder}").refused("save_to_disk", "Leave out hf:")
        assert cli.prepare(data=folder).json == expected
    assert cli.prepare(data="hf:./absent").refused("no folder")


class Hub(QuietHandler):
    """As much of the hub's API as streaming uses."""

    commits = {}  # noqa: RUF012

    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        commit = next((each for each in self.commits if each in path), list(self.commits)[-1])
        files = self.commits[commit]
        if "/someone/stories" not in path:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        listing = [{"type": "file", "path": name, "size": len(data), "oid": commit} for name, data in files.items()]
        if "/tree/" in path or "/paths-info/" in path:
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            return self.reply(200, json.dumps(listing).encode())
        if path.startswith("/api/"):
            return self.reply(200, json.dumps({"id": "someone/stories", "sha": commit}).encode())
        if (data := files.get(path.rsplit("/", 1)[1])) is None:
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers = {"ETag": hashlib.sha1(data).hexdigest(), "X-Repo-Commit": commit}
        first, last = self.headers.get("Range", "bytes=0-")[6:].split("-")
        self.reply(206 if "Range" in self.headers else 200, data[int(first) : int(last or len(data)) + 1], headers)

    do_HEAD = do_POST = do_GET


CARD = b"""---
configs:
- {config_name: short, data_files: [{split: train, path: short.parquet}]}
- {config_name: long, data_files: [{split: train, path: long.parquet}]}
---
"""


@pytest.mark.slow
def test_a_hub_data_set_is_pinned_to_its_commit(cli, expected, tmp_path):
    first, second = "a" * 40, "b" * 40
    files = {"README.md": CARD, "short.parquet": saved("parquet", TEXTS[:9]), "long.parquet": saved("parquet")}
    Hub.commits = {first: files}
    with serving(Hub) as url:
        # The library reads these on import.
        environment = os.environ | {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0"}

        def train(data):
            command = [sys.executable, ROOT / "entrypoints/run.py", "train", *flags(cli.settings | {"data": data})]
            return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)

        assert (result := train("hf:someone/stories:long")).returncode == 0, result.stderr
        assert cli.show()["data"]["rows_sha256"] == expected["rows_sha256"]
        Hub.commits[second] = files | {"long.parquet": saved("parquet", TEXTS[1:])}
        refusal = train("hf:someone/stories:long")
        assert refusal.returncode == 2 and f"was hf:someone/stories@{first}:long" in refusal.stderr
    assert cli.train(data=f"hf:someone/stories@{first}:long").json["status"] == "finished"
