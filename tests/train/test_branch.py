"""`train --from` and `--keep-every`."""

import shutil
from pathlib import Path

import pytest

from corpora import saved, write
from helpers import documents, flags, shared, sigterm_after, write_shard
from nanochat import optim
from nanochat.data.loader import Loader
from nanochat.results.compare import costs_from_scratch
from nanochat.store.storage import LocalStore


@pytest.fixture
def branch(cli):
    """With no settings but those given."""

    def run(origin, name="child", **settings):
        machine = {"store": cli.settings.get("store"), "tracking": 0, "report": 0, "device": "cpu", "run_name": name}
        return cli("train", "--json", "--from", origin, *flags(machine | settings))

    return run


@pytest.fixture
def rows_read(monkeypatch):
    read, batch = [], Loader.batch

    def recording(loader, step):
        inputs, targets = batch(loader, step)
        read.extend(map(tuple, inputs.tolist()))
        return inputs, targets

    monkeypatch.setattr(Loader, "batch", recording)
    return read


@pytest.mark.slow
def test_an_unchanged_branch_ends_with_its_parents_weights_through_a_kill_and_from_s3(cli, s3, branch, home):
    parent = cli.train(num_iterations=12, keep_every=3, save_every=1, price_per_hour=3600).json
    assert parent["kept_steps"] == [3, 6, 9, 12] and len(s3.checkpoints()) == 5
    before = s3.client.list_objects_v2(Bucket=s3.bucket, Prefix="team/runs/tiny/")["Contents"]
    shutil.rmtree(home)
    own = {"run_name": "child", "price_per_hour": 3600, "save_every": 2}
    process = cli.spawn_train(
        hold_at=7, **dict.fromkeys(cli.settings.keys() - {"store", "tracking"}) | own | {"from": "tiny@3"}
    )
    process.kill(), process.wait()
    assert s3.client.list_objects_v2(Bucket=s3.bucket, Prefix="team/runs/tiny/")["Contents"] == before
    assert cli("rm", "tiny", "--yes", "--store", cli.settings["store"]).code == 0
    shutil.rmtree(home)
    child = branch("tiny@3", price_per_hour=3600).json
    assert child["weights_sha256"] == parent["weights_sha256"]
    assert [attempt["from_step"] for attempt in child["attempts"]] == [3, 6]
    assert (child["parent"]["name"], child["parent"]["step"]) == ("tiny", 3)
    assert 0 < child["parent"]["cost_usd"] < parent["cost_usd"]
    assert child["cost_with_ancestors_usd"] == pytest.approx(child["cost_usd"] + child["parent"]["cost_usd"])


def test_extending_a_run_lowers_its_val_bpb_on_rows_that_are_new(cli, branch, rows_read, tracking):
    parent = cli.train(num_iterations=20, tracking=1, price_per_hour=1).json
    child = branch("tiny", num_iterations=40, tracking=1, price_per_hour=1).json
    grandchild = branch("child", "grandchild", num_iterations=25, total_batch_size=384, price_per_hour=1).json
    assert grandchild["val_bpb"] < child["val_bpb"] < parent["val_bpb"] and not grandchild["warnings"]
    assert len(set(rows_read)) == len(rows_read) == 40 * 4 + (25 - 14) * 12
    assert grandchild["cost_with_ancestors_usd"] == pytest.approx(
        sum(r["cost_usd"] for r in (parent, child, grandchild))
    )
    rows = {row.info.run_name: row for row in tracking.search_runs(["0"])}
    assert rows["child"].data.tags["mlflow.parentRunId"] == rows["tiny"].info.run_id
    assert rows["child"].data.metrics["cost_with_ancestors_usd"] == pytest.approx(
        child["cost_with_ancestors_usd"], rel=1e-3
    )
    assert "started from tiny@20" in cli("show", "child").out
    assert cli("estimate", "--from", "tiny", "--num-iterations", 50, "--json").json["workload"]["steps"] == 30


def test_a_flag_overrides_the_parents_setting_and_a_preset_does_not(cli, branch):
    parent = cli.train(keep_every=2).json
    child = branch("tiny@2", matrix_lr=0.05, preset="h100_d12").json
    assert child["weights_sha256"] != parent["weights_sha256"]
    assert {key for key, value in parent["experiment"].items() if child["experiment"][key] != value} == {"matrix_lr"}
    assert cli("eval", "--model", "tiny@2", "--what", "bpb", "--tracking", 0, "--json").json["step"] == 2


def test_a_sweep_of_branches_pays_for_no_seeds_and_the_frontier_counts_their_parent(cli):
    parent = cli.train(keep_every=4, seed=3, price_per_hour=3600).json
    sweep = ("sweep", "--from", "tiny@4", "--vary", "matrix_lr=0.05", "--name", "s", "--tracking", 0, "--report", 0)
    assert cli(*sweep, "--seeds", "0,1").refused("parent's seed")
    assert cli(*sweep, "--price-per-hour", 3600, "--yes", "--json").json["started"] == ["s-matrix_lr=0.05"]
    group = cli("compare", "--json").json["groups"][1]
    assert 0 < group["ancestors_usd"]["mean"] < parent["cost_usd"]
    assert costs_from_scratch(group)[0] > group["ancestors_usd"]["mean"] + group["training_usd"]["mean"]


def test_other_text_gets_a_new_schedule_and_the_parents_tokenizer(cli, branch, corpus):
    parent = cli.train().json
    child = branch("tiny", data=write(Path("own.jsonl"), saved("jsonl")), num_iterations=20).json
    scores = [event["val_bpb"] for event in cli.history("child").events("eval")]
    assert child["attempts"][0]["from_step"] == 0 and scores[-1] < scores[0]
    assert child["data"]["tokenizer_sha256"] == parent["data"]["tokenizer_sha256"]
    assert "rows are repeated" in str(branch("child", "back", data=corpus).json["warnings"])


def test_more_shards_continue_the_rows_and_changed_ones_start_anew(cli, branch):
    for number in (0, 1, 9):
        write_shard(Path(f"shards/shard_0000{number}.parquet"), documents(3000, number))
    cli.train(data="shards", num_data_shards=1)
    more = branch("tiny", data="shards", num_data_shards=2, num_iterations=9).json
    assert more["attempts"][0]["from_step"] == 6 and not more["warnings"]
    assert "may be repeated" in str(branch("tiny", "kept", packing="keep", num_iterations=7).json["warnings"])
    write_shard(Path("shards/shard_00000.parquet"), documents(3000, 5))
    assert branch("tiny", "changed", num_iterations=1).json["attempts"][0]["from_step"] == 0


def test_upstreams_checkpoint_learns_other_text(cli, branch):
    cli("import", shared("upstream_checkpoint"), "--run-name", "theirs")
    assert branch("theirs").refused("Give --data")
    short = {"num_iterations": 8, "warmup_steps": 2, "eval_tokens": 4096, "total_batch_size": 1024}
    result = branch("theirs", data="builtin", core_metric_every=-1, sample_every=-1, **short)
    first, last = (event["val_bpb"] for event in cli.history("child").events("eval"))
    assert last < first and "fresh moments" in result.err


def test_mistakes_are_refused_before_any_run_is_made(cli, branch, home):
    cli.train(keep_every=4)
    with sigterm_after(2):
        cli.train(run_name="cut")
    assert branch("tiny").refused("--num-iterations", "more than 6")
    assert branch("tiny@5").refused("only at [4, 6]", "--keep-every")
    assert branch("tiny@4", depth=3).refused("--depth is 2")
    assert branch("cut").refused("cut@2") and branch("nothing").refused("not a run")
    assert not (home / "runs/child").exists()
    assert branch("tiny@4", "tiny").refused("different settings")
    assert branch("tiny@4").code == 0 and cli.train(run_name="child").refused("--from (was tiny@4)")


def test_kept_checkpoints_outlast_an_attempt_that_was_not_told_to_keep_them(cli, home):
    with sigterm_after(3):
        cli.train(keep_every=2)
    cli.train(save_every=1)
    assert [name[-1] for name in LocalStore(home).folders("runs/tiny/checkpoints")] == ["2", "4", "5", "6"]


def test_a_new_buffer_in_the_optimizer_means_fresh_moments(cli, branch, monkeypatch):
    from chats import conversations
    from tasks import jsonl

    cli.train()
    tensors = optim.Optimizer.tensors
    monkeypatch.setattr(
        optim.Optimizer, "tensors", lambda self: (found := tensors(self)) | {"new": next(iter(found.values())).clone()}
    )
    write(Path("chats.jsonl"), jsonl({"messages": each} for each in conversations(30)))
    tuned = cli("sft", "--model", "tiny", "--data", "chats.jsonl", "--num-iterations", 1, "--tracking", 0, "--json")
    assert tuned.json["parent"]["name"] == "tiny" and "fresh moments" in tuned.err
    with sigterm_after(8):
        assert "fresh moments" in branch("tiny", num_iterations=10).err
    assert (
        branch("tiny", num_iterations=10).json["weights_sha256"]
        == branch("tiny", "whole", num_iterations=10).json["weights_sha256"]
    )


def test_a_branch_does_not_stand_for_one_from_other_weights_of_that_name(cli, branch):
    cli.train(keep_every=3)
    assert branch("tiny@3", num_iterations=8).code == branch("tiny@3", num_iterations=8).code == 0
    assert branch("tiny", num_iterations=8).refused("base_step", "--run-name")
    with sigterm_after(5):
        assert branch("tiny@3", "cut").code == branch("tiny@3", None).code == 75
    assert cli("rm", "tiny", "--yes").code == 0
    assert branch("tiny@3", None).refused("--run-name cut or d2-")
    cli.train(keep_every=3, matrix_lr=0.1)
    assert branch("tiny@3", num_iterations=8).refused("base_weights_sha256", "--run-name")
    assert branch("tiny@3", "cut").json["attempts"][-1]["from_step"] == 5


def test_a_report_among_the_text_is_not_text(cli):
    write(Path("a.txt"), "\n".join(documents(400, 1)))
    assert cli.train(data=".").code == cli("report", "tiny").code == cli.train(data=".").code == 0


def test_text_is_known_by_its_content(cli, branch):
    own = write(Path("own.jsonl").absolute(), saved("jsonl"))
    cli.train(data=own, num_iterations=2)
    moved = branch("tiny", "moved", data=shutil.copy(own, "moved.jsonl"), num_iterations=3).json
    write(own, saved("jsonl", documents(300, 9)))
    replaced = [branch("tiny", name, data=data, num_iterations=3).json for name, data in (("a", own), ("b", None))]
    assert [run["attempts"][0]["from_step"] for run in (moved, *replaced)] == [2, 0, 0]


def test_a_branch_with_fresh_moments_is_recorded_and_told_apart(cli, branch):
    cli.train(num_iterations=2)
    kept = branch("tiny", "kept", num_iterations=3).json
    assert cli("rm", "tiny", "--only", "optimizer", "--yes").code == 0
    fresh = branch("tiny", "fresh", num_iterations=3).json
    result = cli("compare", "kept", "fresh", "--json").json
    assert not result["left_out"] and result["groups"][1]["label"] == "moments=fresh"
    assert (kept["parent"]["fresh_moments"], fresh["parent"]["fresh_moments"]) == (False, True)
