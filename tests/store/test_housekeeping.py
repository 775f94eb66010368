"""`runs --since`, `rm` and `store`."""

import io
from pathlib import Path

import pytest

from corpora import write
from helpers import after_each_step, sigterm_after


def test_runs_have_dates_and_a_total_that_an_unknown_cost_makes_unknown(cli):
    costs = [cli.train(run_name=name, price_per_hour=3600).json["cost_usd"] for name in ("a", "b")]
    assert cli("runs", "--since", "2020-01-01", "--json").json["total_cost_usd"] == pytest.approx(sum(costs))
    assert cli("runs", "--since", "2999-01-01", "--json").json["runs"] == []
    assert cli("runs", "--since", "last week").refused("a date like")
    cli.train()
    assert cli("runs", "--json").json["total_cost_usd"] is None and "1 run(s) of unknown cost" in cli("runs").out


@pytest.mark.slow
def test_rm_shows_what_goes_and_asks(cli, s3, monkeypatch):
    for name in ("lr-1", "lr-2", "other"):
        cli.train(run_name=name)
    store = ("--store", cli.settings["store"])
    asked = cli("rm", "lr-*", *store)
    assert asked.refused("--yes") and "lr-2" in asked.out and "other" not in asked.out
    assert cli("rm", "lr-1", "typo", "--yes", *store).refused("typo") and s3.objects("/lr-1/")
    monkeypatch.setattr("sys.stdin", type("Terminal", (io.StringIO,), {"isatty": lambda self: True})("n\ny\n"))
    assert cli("rm", "lr-*", *store).code == 2 and cli("rm", "lr-*", *store).code == 0
    assert [run["name"] for run in cli("runs", "--json", *store).json["runs"]] == ["other"] and not s3.objects("/lr-")


@pytest.mark.slow
def test_a_live_run_is_not_removed_started_again_or_robbed_of_its_caches(cli, home, monkeypatch):
    monkeypatch.setenv("NANOCHAT_JOB", "job")
    live = cli.spawn_train(hold_at=2, store="project")
    assert cli.train(store="project").code == 75  # the same job, on its next VM
    monkeypatch.delenv("NANOCHAT_JOB")
    assert cli("rm", "tiny", "--yes", "--store", "project").refused("nanochat stop tiny")
    assert cli("store", "--clear-caches", "--yes").refused("using the caches") and list(home.glob("rows/*"))
    assert cli.train(store="project").refused("is being trained", "nanochat stop tiny")
    live.release()
    assert live.exits_with(0) and len(list(Path("project/runs/tiny/attempts").iterdir())) == 1
    assert cli("store", "--clear-caches", "--yes").code == 0 and not list(home.glob("rows/*"))


def test_rm_deletes_only_what_we_wrote(cli, home):
    folder = home / cli.train(report=1).json["checkpoint"]
    others = ["Dec29_tensorboard/events.out", "sacred/run.json", "my notes/a.txt", "tiny/notes.md", "tiny/.git/HEAD"]
    own = {write(home / "runs" / name, "{}") for name in others} | {write(folder / "merged.safetensors", "mine")}
    write(folder / f".model.safetensors.{'0' * 32}", "what a killed save has left")
    assert cli("rm", "Dec29*", "--yes").refused("No run")
    assert cli("rm", "*", "--only", "checkpoints", "--yes").code == 0 and all(map(Path.exists, own))
    (home / "runs/tiny/run.json").write_text("damaged")
    result = cli("rm", "*", "--yes", "--json")
    assert result.json["removed"] == ["tiny"] and "notes.md" in result.err
    assert {path for path in (home / "runs").rglob("*") if path.is_file()} == own


def test_rm_refuses_a_job_between_vms_and_leaves_it_stopped(cli, monkeypatch):
    monkeypatch.setenv("NANOCHAT_JOB", "job")
    with sigterm_after(2):
        cli.train()
    assert cli("rm", "tiny", "--yes").refused("nanochat stop tiny")
    assert cli("stop", "tiny").code == cli("show", "tiny", "--follow").code == cli("rm", "tiny", "--yes").code == 0
    assert cli.train().code == 3
    monkeypatch.delenv("NANOCHAT_JOB")
    assert cli.train().code == 0


def test_taking_checkpoints_from_a_run_that_has_none_leaves_no_mark(cli):
    with after_each_step(lambda state: 1 / 0):
        cli.train()
    assert cli("rm", "tiny", "--only", "checkpoints", "--yes").code == 0 and cli.train().json["checkpoint"]


def test_clearing_caches_spares_the_users_own_folders(cli):
    own = [write(Path("mine", kind, "books/a.txt"), "text") for kind in ("corpora", "downloads")]
    assert cli("store", "--store", "mine", "--clear-caches", "--yes").code == 0 and all(map(Path.exists, own))


def test_this_machines_caches_are_cleared_whichever_store_is_in_use(cli, home):
    cli.train(store="project")
    assert cli("store", "--store", "project", "--json").json["bytes"][str(home / "rows")]
    assert cli("store", "--store", "project", "--clear-caches", "--yes").code == 0 and not list(home.glob("rows/*"))


def test_clearing_caches_takes_only_our_own_downloads(cli, home):
    key = "0" * 24
    ours = ["climbmix/shard_00001.parquet", f"s3/{key}", f"eval-bundle-{key}.zip", f"builtin-{key}/shard_00000.parquet"]
    mine = ["thesis.pdf", "climbmix/notes.txt", "books/shard_00001.parquet"]
    for name in ours + mine:
        write(home / "downloads" / name, "text")
    assert cli("store", "--clear-caches", "--yes", "--json").json["bytes"] == {"downloads": 4 * len(ours)}
    assert [name for name in ours + mine if (home / "downloads" / name).exists()] == mine


def test_a_run_keeps_its_model_without_its_optimizer_and_its_results_without_either(cli, home, finished):
    assert cli("rm", "tiny", "--only", "optimizer", "--yes").code == 0 and not list(home.rglob("optimizer*"))
    assert cli("eval", "--model", "tiny", "--what", "bpb", "--tracking", 0, "--json").json["val_bpb"] == pytest.approx(
        finished["val_bpb"], rel=0.01
    )
    assert cli("rm", "tiny", "--only", "checkpoints", "--yes").code == 0 and not list(home.rglob("*.safetensors"))
    assert cli.train().json["val_bpb"] == finished["val_bpb"] and not cli.show()["damage"]
    assert cli("chat", "--model", "tiny", "--prompt", "a").refused("`nanochat rm` took")


def test_an_unfinished_run_cannot_resume_without_its_optimizer(cli, interrupted):
    assert cli("rm", "tiny", "--only", "optimizer", "--yes").code == 0
    assert cli.train().refused("`nanochat rm` took")


def test_the_store_shows_what_it_holds_and_clears_only_its_caches(cli, s3):
    cli.train()
    store = ("store", "--store", cli.settings["store"], "--json")
    assert {"runs/tiny", "rows", "tokenizers"} <= set(cli(*store).json["bytes"])
    assert cli(*store, "--clear-caches").refused("--yes") and cli(*store, "--clear-caches", "--yes").code == 0
    assert list(cli(*store).json["bytes"]) == ["runs/tiny"]
