"""`sweep`: warm workers, one budget, and versions of the code."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from helpers import ROOT, flags, in_step, sigterm_after

NANOCHAT = sys.executable, ROOT / "entrypoints/run.py"
SLOWLY = in_step("state.step + 1", "time.sleep(0.25)")


def words(cli, *more, command="sweep"):
    return command, "--name", "s", "--yes", "--json", *flags(cli.settings | {"run_name": None}), *more


def runs(cli):
    return {
        run["name"]: run for run in cli("runs", "--json", *flags({"store": cli.settings.get("store")})).json["runs"]
    }


def kill_a_trainer(process):
    trainers = [each for each in psutil.Process(process.pid).children() if each.status() != psutil.STATUS_ZOMBIE]
    trainers[0].kill()


def test_a_sweep_asks_does_only_what_is_unfinished_and_compares(cli):
    cli.settings |= {"run_name": None, "price_per_hour": 1}
    sweep = ("sweep", "--name", "s", "--vary", "unembedding-lr=0.008,0.8", "--seeds", "0,1", *flags(cli.settings))
    for seed in (0, 1):
        cli.train(run_name=f"s-unembedding_lr=0.008-seed={seed}", seed=seed)
    with sigterm_after(2):
        cli.train(run_name="s-unembedding_lr=0.8-seed=0", unembedding_lr=0.8)
    asked = cli(*sweep)
    assert (
        asked.refused("--yes")
        and "2 of them to do" in asked.out
        and "total" in asked.out
        and "unknown" not in asked.out
    )
    result = cli(*sweep, "--yes", "--json").json
    assert result["started"] == [f"s-unembedding_lr=0.8-seed={seed}" for seed in (0, 1)]
    assert set(result["runs"].values()) == {"finished"} and cli(*sweep, "--json").json["started"] == []
    assert cli.show("s-unembedding_lr=0.8-seed=0")["attempts"][1]["from_step"] == 2
    compared = cli("compare", "s-*", "--json", "--csv", "out/t.csv", "--plot", "out/p.png").json
    assert {each["label"]: each["verdict"] for each in compared["groups"]} == {
        "unembedding_lr=0.008": "baseline",
        "unembedding_lr=0.8": "better",
    }
    assert (
        Path("out/p.png").read_bytes().startswith(b"\x89PNG") and len(Path("out/t.csv").read_text().splitlines()) == 3
    )
    assert cli(*sweep, "--yes", "--matrix-lr", "0.1").refused("matrix_lr (was 0.02")


@pytest.mark.parametrize(
    ("axis", "message"),
    [
        ("dept=1,2", "dept is none (did you mean depth?)"),
        ("lr=1,2", "matrix_lr"),
        ("depth=2,x", "not a whole number"),
        ("total_batch_size=128,100", "whole number of rows"),
    ],
)
def test_a_sweep_with_one_bad_point_starts_nothing(cli, home, axis, message):
    assert cli("sweep", "--yes", "--vary", axis, *flags(cli.settings | {"run_name": None})).refused(message)
    assert not (home / "runs").exists()


def test_one_process_trains_all_runs_to_the_weights_that_each_gets_alone_and_each_second_is_billed_once(cli):
    result = cli(*words(cli, "--vary", "matrix_lr=1e-2,0.01,0.04", "--seeds", "0,1", "--price-per-hour", 3600))
    found = runs(cli)
    assert list(result.json["runs"]) == [f"s-matrix_lr={lr}-seed={seed}" for seed in (0, 1) for lr in ("1e-2", "0.04")]
    assert len({cli.history(name).attempts[0].info["process"]["pid"] for name in found}) == 1
    alone = cli.train(matrix_lr=0.04, seed=1).json
    assert alone["weights_sha256"] == found["s-matrix_lr=0.04-seed=1"]["weights_sha256"]
    spans = sorted((each["billing"]["since"], each["wall_s"]) for run in found.values() for each in run["attempts"])
    assert result.json["cost_usd"] == pytest.approx(sum(spans[-1]) - spans[0][0], abs=0.02)
    assert result.json["best"]["on_edge"] == ["matrix_lr"] and "edge of the grid" in result.err
    assert result.json["best"]["val_bpb"] == min(
        each["val_bpb"]["mean"] for each in result.json["comparison"]["groups"]
    )
    assert "[4/4]" in result.err and all(each["val_bpb"] and each["cost_usd"] for each in result.json["results"])


def test_an_equal_run_is_used_again(cli):
    cli.train(run_name="baseline")
    result = cli(*words(cli, "--vary", "matrix_lr=0.02,0.04", "--seeds", "0")).json
    assert result["reused"] == {"s-matrix_lr=0.02-seed=0": "baseline"} and len(result["started"]) == 1
    assert cli("compare", "s-*", "--json").json["groups"][0]["runs"] == ["baseline"]


@pytest.mark.parametrize(
    ("more", "said"),
    [
        (["--vary", "ngram_lr=0.1,0.3"], "--ngram-lr does nothing"),
        (["--vary", "window_pattern=L,SL"], "gives the same model"),
        (["--vary", "target_param_data_ratio=5,10"], "gives the same model"),
        (["--vary", "code=nowhere,."], "no commit"),
        (["--max-dollars", 1], "--price-per-hour"),
        (["--workers", 0], "--workers"),
    ],
)
def test_a_refusal_starts_nothing_and_is_one_json_object(cli, home, more, said):
    result = cli(*words(cli, *more))
    assert result.refused(said) and said in json.loads(result.out)["error"] and not (home / "runs").exists()


def test_an_axis_may_be_what_lets_a_finished_run_go_on(cli):
    cli.train()
    result = cli("sweep", "--from", "tiny", "--vary", "num_iterations=8,10", "--check", "--json")
    assert result.code == 0 and len(result.json["runs"]) == 2


def test_train_too_refuses_a_setting_that_does_nothing(cli):
    assert cli.train(ngram_lr=0.1).refused("--recipe fast") and cli.train(target_flops=1e9).refused("--num-iterations")


def test_a_run_that_fails_costs_only_itself(cli):
    result = cli(*words(cli, "--vary", "matrix_lr=1e38,0.02", "--seeds", "0"))
    assert result.code == 1 and list(json.loads(result.out)["runs"].values()) == ["failed", "finished"]


@pytest.mark.parametrize(
    "command", [["sweep", "--seeds", "0,1,2,3,4,5,6,7,8,9"], ["tune", "--search", "matrix_lr=0.01:0.1"]]
)
@pytest.mark.slow
def test_two_workers_keep_one_budget_through_a_kill(cli, command):
    limit, cli.settings["save_every"] = 9, 1
    priced = words(cli, *command[1:], "--workers", 2, "--price-per-hour", 3600, command=command[0])
    process = cli.spawn(*NANOCHAT, *priced, "--max-dollars", limit, prelude=SLOWLY)
    process.wait_until(lambda: any(run["step"] for run in runs(cli).values()))
    kill_a_trainer(process)
    assert process.exits_with(3)
    found = runs(cli).values()
    saves = [each["seconds"] for run in found for each in cli.history(run["name"]).events("checkpoint")]
    steps = [each["seconds"] for run in found for each in cli.history(run["name"]).events("step")]
    assert sum(run["cost_usd"] for run in found) <= limit + max(steps) + max(saves)  # each worker has half the price
    assert json.loads(process.output.splitlines()[-1])["cost_usd"] == pytest.approx(
        sum(run["cost_usd"] for run in found)
    )


def test_a_workers_idle_share_of_this_machine_counts_against_the_limits(cli):
    cli("budget", 100)
    priced = words(cli, "--vary", "num_iterations=1,8", "--seeds", 0, "--workers", 2, "--price-per-hour", 3600)
    dear = "from nanochat.study.worker import Idle; Idle.add = lambda self, seconds: setattr(self, 'usd', 70.0)"
    process = cli.spawn(*NANOCHAT, *priced, "--max-dollars", 70, hold_at=2, prelude=dear)
    assert process.exits_with(3)
    result = json.loads(process.output.splitlines()[-1])
    assert result["idle_usd"] == 70 and sorted(result["runs"].values()) == ["finished", "interrupted"]
    assert cli("budget", "--json").json["spent_usd"] == pytest.approx(70 + result["cost_usd"])


def test_one_pattern_stops_a_sweep_and_the_same_command_finishes_it(cli):
    eager = "from nanochat.study import worker; worker.WATCH_EVERY_S = 0.1"
    process = cli.spawn(*NANOCHAT, *words(cli, "--seeds", "0,1"), hold_at=2, prelude=eager)
    assert cli("stop", "s-*").code == 0 and process.exits_with(3) and list(runs(cli)) == ["s-seed=0"]
    assert set(cli(*words(cli, "--seeds", "0,1")).json["runs"].values()) == {"finished"}


def test_a_sweep_is_held_to_the_stores_budget(cli):
    cli("budget", 0.001)
    assert cli(*words(cli, "--price-per-hour", 3600, "--max-dollars", 5)).refused("nanochat budget")
    assert cli(*words(cli, "--price-per-hour", 3600)).code == 3
    assert not any(run["step"] for run in runs(cli).values()) and cli("budget", "--json").json["committed_usd"] == 0


@pytest.mark.slow
def test_an_edit_is_compared_with_its_baseline_while_the_user_goes_on_editing(cli, checkout):
    checkout.edit("nanochat/optim.py", "NORMUON_BETA = 0.9", "NORMUON_BETA = 0.5")
    (checkout / "entrypoints").mkdir()
    (checkout / "entrypoints/run.py").write_bytes((ROOT / "entrypoints/run.py").read_bytes())
    command = [sys.executable, checkout / "entrypoints/run.py", *words(cli, "--vary", "code=HEAD,.", "--seeds", "0,1")]
    process = cli.spawn(*command, stdout=subprocess.PIPE)
    process.wait_for_output("attempt 1")
    checkout.edit("nanochat/optim.py", "NORMUON_BETA = 0.5", "NORMUON_BETA = broken")
    result = json.loads(process.communicate()[0])
    base, edited = result["comparison"]["groups"]
    assert (base["label"], edited["label"], edited["paired"]) == ("code=HEAD", "code=.", True) and edited["difference"]
    checkout.edit("nanochat/optim.py", "NORMUON_BETA = broken", "NORMUON_BETA = 0.7")
    again = cli.spawn(*command, "--name", "t", "--seeds", "0", stdout=subprocess.PIPE)
    assert json.loads(again.communicate()[0])["reused"] == {"t-code=HEAD-seed=0": "s-code=HEAD-seed=0"}


def test_many_runs_are_quoted_offline_with_one_start_for_each_worker(cli):
    one, many, shared = (
        cli(
            "estimate", "--preset", "h100_d12", "--runs", n, "--workers", w, "--preemptions-per-hour", 0, "--json"
        ).json["estimates"][0]
        for n, w in ((1, 1), (40, 1), (40, 2))
    )
    assert many["parts_s"]["training"] == pytest.approx(40 * one["parts_s"]["training"])
    assert shared["parts_s"]["data"] == pytest.approx(2 * many["parts_s"]["data"]) == 2 * one["parts_s"]["data"]
    assert many["wall_s"] < 1.08 * (many["parts_s"]["training"] + many["parts_s"]["evaluation"])
    assert shared["wall_s"] < 0.51 * many["wall_s"]
