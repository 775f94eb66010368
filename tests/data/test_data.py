import itertools
import time
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st

from corpora import write
from helpers import documents, flip_a_byte, free_port, write_corpus, write_shard
from hub_server import hub_server
from nanochat.data import download, packing
from nanochat.data.packing import Document, pack_crop
from nanochat.evals.bpb import INTERIM_TOKENS, interim_rows
from nanochat.text.tokenizer import _FAST_SPLIT_PATTERN, SPLIT_PATTERN, Tokenizer


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.train([*documents(100, 0), "你好世界 🌍🌎 naïve " * 30], 330)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=30), st.integers(2, 30))
def test_packing_places_the_best_fit_and_crops_only_when_none_fits(lengths, row_length):
    def groups():
        serial = itertools.count(1)
        while True:
            yield [Document(np.full(length, next(serial)), length) for length in lengths]

    source, waiting = groups(), []
    for row in itertools.islice(pack_crop(groups(), row_length), 8):
        expected = []
        while (room := row_length - len(expected)) > 0:
            while len(waiting) < packing.BUFFER_DOCUMENTS:
                waiting += [document.tokens.tolist() for document in next(source)]
            fitting = [document for document in waiting if len(document) <= room]
            chosen = max(fitting, key=len) if fitting else min(waiting, key=len)
            waiting.remove(chosen)
            expected += chosen[:room]
        assert row.tokens.tolist() == expected


@given(st.text() | st.sampled_from(["你好，世界", "🌍🌏👩‍👩‍👧", "<|bos|>"]))
def test_token_bytes_sum_to_the_texts_bytes(tokenizer, text):
    ids = tokenizer.encode(text)
    assert tokenizer.token_bytes()[[tokenizer.bos, *ids]].sum() == len(text.encode())
    assert tokenizer.decode(ids) == text
    assert tokenizer.encode_to_array(text).tolist() == ids
    assert tokenizer.bos not in ids


@given(st.text("aZé你 \t\n\r\u00a0'sSlL12٣.!🌍\u0301", max_size=60) | st.text())
@settings(max_examples=200)
def test_the_fast_pattern_splits_as_the_recipes_does(text):
    assert regex.findall(_FAST_SPLIT_PATTERN, text) == regex.findall(SPLIT_PATTERN, text)


def test_interim_passes_score_evenly_spaced_rows():
    rows = np.broadcast_to(np.arange(20480, dtype=np.uint16)[:, None], (20480, 2049))
    chosen = interim_rows(rows)
    assert chosen[:, 1:].size == INTERIM_TOKENS
    assert chosen[:, 0].tolist() == list(range(0, 20480, 10))
    assert len(interim_rows(rows[:100])) == 100


def test_rows_are_packed_once_and_a_longer_set_serves_a_shorter_run(cli, home, monkeypatch):
    long = cli.prepare(num_iterations=20).json
    written = {path: path.stat().st_mtime_ns for path in home.rglob("*.bin")}
    short = cli.prepare(num_iterations=5).json
    assert cli.prepare(num_iterations=20).json == long
    assert {path: path.stat().st_mtime_ns for path in home.rglob("*.bin")} == written
    assert (short["rows"], long["rows"]) == (20, 80)
    assert short["tokens"] == short["packed_tokens"] + short["dropped_tokens"]
    monkeypatch.setenv("NANOCHAT_HOME", str(home / "other"))
    assert cli.prepare(num_iterations=5).json == short


@pytest.mark.parametrize("name", ["tokens.bin", "counts.bin", "tokenizer.json", "manifest.json"])
def test_a_damaged_cache_is_made_again(cli, home, name):
    expected = cli.prepare().json
    for path in home.rglob(name):
        flip_a_byte(path)
    again = cli.prepare()
    assert again.json == expected
    assert "damaged" in again.err


def test_validation_rows_do_not_change_with_the_shards_on_disk(cli, tmp_path):
    folder = write_corpus(tmp_path / "growing")
    before = cli.prepare(data=folder, num_data_shards=1).json
    write_shard(folder / "shard_00001.parquet", documents(500, 5))
    assert cli.prepare(data=folder, num_data_shards=1).json == before


def test_repeating_data_is_warned_of(cli, tmp_path):
    assert "repeats" not in cli.prepare().err
    result = cli.prepare(data=write_corpus(tmp_path / "small", 60), num_iterations=30)
    assert "repeats data" in result.err and result.json["epochs"] > 1


def test_builtin_text_needs_no_network_and_the_demo_does_not_repeat_it(cli):
    result = cli("prepare", "--preset", "main", "--json")
    assert result.json["documents"] > 1000 and result.json["repeated_documents"] == 0


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: write_shard(path, []), "has no text"),
        (lambda path: write_shard(path, [None, ""]), "has no text"),
        (lambda path: path.write_bytes(b"not parquet"), "cannot be read"),
        (lambda path: pq.write_table(pa.table({"body": ["a"]}), path), "one of 'body'"),
        (lambda path: pq.write_table(pa.table({"text": [["a"]]}), path), "column of strings"),
    ],
)
@pytest.mark.parametrize("shard", ["shard_00000.parquet", "shard_09999.parquet"])
def test_unusable_folders_are_refused(cli, tmp_path, shard, spoil, message):
    spoil(write_corpus(tmp_path / "bad", 50) / shard)
    assert cli.prepare(data=tmp_path / "bad").refused(message)


def test_a_single_shard_holds_out_a_part_of_itself(cli, tmp_path):
    write_shard(tmp_path / "one/shard_00000.parquet", documents(500, 0))
    assert cli.prepare(data=tmp_path / "one").json["held_out_bytes"] > 0


def test_too_large_a_vocabulary_is_refused_and_leaves_the_name_free(cli):
    assert cli.train(vocab_size=30000).refused("--vocab-size", "or less")
    assert cli.train().json["status"] == "finished"


@pytest.fixture
def hub(corpus, monkeypatch):
    with hub_server(corpus, monkeypatch) as hub:
        yield hub


def test_a_cut_off_or_changed_download_never_enters_the_cache(cli, hub, home, corpus):
    hub.faults += ["short", "changed"]
    for cause in ("should be of size", "checksum"):
        result = cli.prepare(data="climbmix", num_data_shards=1)
        assert result.code == 1 and cause in result.err
        assert not list(home.rglob("*.parquet"))
    result = cli.prepare(data="climbmix", num_data_shards=1)
    assert "CC BY-NC" in result.err
    assert result.json["rows_sha256"] == cli.prepare(data=corpus).json["rows_sha256"]


def test_a_dropped_connection_is_resumable(cli, hub, monkeypatch):
    hub.faults += ["hang up"] * 100
    monkeypatch.setattr(download, "HUB_PATIENCE_S", 0)
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda seconds: None))
    assert cli.train(data="climbmix", num_data_shards=1).code == 75


@pytest.mark.parametrize(("cluster", "code"), [("{}", 1), ('{"cloud": "Nebius"}', 75)])
def test_a_hub_that_cannot_be_reached_is_waited_for_only_on_a_vm(cli, hub, monkeypatch, cluster, code):
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("SKYPILOT_CLUSTER_INFO", cluster)
    monkeypatch.setattr(download, "HUB_PATIENCE_S", 0)
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda seconds: None))
    assert cli.prepare(data="climbmix", num_data_shards=1).code == code


def test_a_rate_limit_that_lasts_is_waited_for_and_then_resumable(cli, hub, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds, real=time.sleep: real(min(seconds, 0.02)))
    hub.faults += [429] * 100
    with monkeypatch.context() as patch:
        patch.setattr(download, "HUB_PATIENCE_S", 0)
        assert cli.train(data="climbmix", num_data_shards=1).code == 75
    hub.faults[:] = [429] * 14
    assert cli.train(data="climbmix", num_data_shards=1).code == 0


def test_a_rate_limit_is_waited_out_and_shards_on_disk_are_used_as_they_are(cli, hub, home, corpus):
    write(home / "downloads/climbmix/shard_00001.parquet", (corpus / "shard_00000.parquet").read_bytes())
    write(home / "downloads/climbmix/shard_00002.parquet.partial", b"left by an earlier release")
    hub.faults += [429, 429]
    assert cli.prepare(data="climbmix", num_data_shards=3).json["val_rows"] == 8
    assert "shard_00001.parquet" not in hub.gets and not hub.faults
    assert sorted(path.stem[-4:] for path in home.rglob("*.parquet")) == ["0000", "0001", "0002", "6542"]
    hub.gets.clear()
    one_shard = cli.prepare(data="climbmix", num_data_shards=1).json
    assert one_shard["val_rows_sha256"] == cli.prepare().json["val_rows_sha256"]
    assert not hub.gets
