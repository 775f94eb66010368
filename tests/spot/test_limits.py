"""Every bill has an end: a launch's limit, the store's budget, and jobs that SkyPilot would retry for ever."""

import json
import os
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from corpora import write
from helpers import ROOT, flags, problems, sigterm_after, wait_for
from nanochat.billing.spending import Hold, reserve
from nanochat.cli.flags import parse_settings
from nanochat.errors import UserError
from nanochat.spot import follow
from nanochat.stop import clock
from nanochat.store.locations import open_store

CATALOG = "InstanceType,AcceleratorName,AcceleratorCount,Price,SpotPrice,Region,AvailabilityZone\n"


@pytest.fixture
def budget(cli):
    return lambda *words: cli("budget", *words, "--json", *flags({"store": cli.settings.get("store")})).json


def limit_of(call):
    return parse_settings(shlex.split(call["envs"]["SETTINGS"]))[1].max_dollars


def test_a_launch_has_twice_its_quote_as_its_limit_and_a_lower_one_than_the_quote_is_refused(sky, budget):
    result = sky.launch("--yes")
    (call,), quote = sky.calls(), result.json["quote"]
    assert limit_of(call) == pytest.approx(2 * quote["cost_usd"], abs=0.01) and "twice the quote" in result.err
    assert budget() == {"limit_usd": None, "spent_usd": 0, "committed_usd": limit_of(call)}
    paid_s = 3600 * limit_of(call) / quote["machines"][0]["price_per_hour"]
    assert call["envs"]["JOB_LIMIT"] == f"{paid_s + 3600:.0f}s" and call["envs"]["WAIT_LIMIT"] == "1800s"
    assert "stop unfinished" in problems(sky.launch("--yes", "--seed", 1, "--max-dollars", 0.9 * quote["cost_usd"]))[0]


@pytest.mark.parametrize(("spot", "market", "price"), [(2, "spot", 2), (9, "on-demand", 6)])
def test_the_quoted_machine_is_launched_and_billed_at_the_catalogs_price(cli, sky, monkeypatch, spot, market, price):
    rows = f"p5.4xlarge,H100,1,6,{spot},us-east-2,a\np5.4xlarge,H100,1,30,20,eu-west-2,a\n"
    write(Path(".sky/catalogs/v8/aws/vms.csv"), (CATALOG + rows).encode())
    (quote,) = sky.launch("--yes", "--upload-text", "--sky-args=--infra aws", *flags(cli.settings)).json["quote"][
        "machines"
    ]
    (call,) = sky.calls()
    machine = call["task"]["resources"]
    assert (machine["infra"], machine["instance_type"]) == ("aws/us-east-2", "p5.4xlarge")
    assert (machine["use_spot"], call["envs"]["MARKET"], quote["price_per_hour"]) == (market == "spot", market, price)

    Path(".sky/catalogs/v8/aws/vms.csv").unlink()  # a VM has no catalog
    for name in ("NANOCHAT_RATES", "NANOCHAT_JOB"):
        monkeypatch.setenv(name, call["envs"][name])
    monkeypatch.setenv("SKYPILOT_CLUSTER_INFO", json.dumps({"cloud": "AWS", "region": "us-east-2"}))
    run = cli("train", "--json", *shlex.split(call["envs"]["SETTINGS"]), "--market", market, "--cloud", "none").json
    ledger = run["ledger"]
    assert run["attempts"][0]["billing"]["price_per_hour"] == price and ledger["disk_usd"] > 0
    assert ledger["controller_usd"] == pytest.approx(0.25 * (ledger["wall_s"] + 600) / 3600, rel=0.05)
    parts = sum(part["usd"] for part in ledger["parts"].values())
    assert run["cost_usd"] == pytest.approx(parts + sum(ledger[f"{k}_usd"] for k in ("transfer", "disk", "controller")))
    books = cli("budget", "--json", "--store", cli.settings["store"]).json
    assert (books["spent_usd"], books["committed_usd"]) == (run["cost_usd"], 0)


def test_live_jobs_count_against_the_budget_until_they_are_stopped_or_end(cli, sky, budget):
    budget(12)
    assert sky.launch("--yes", "--run-name", "lr-a", "--max-dollars", 5).code == 0
    assert sky.launch("--yes", "--run-name", "lr-b", "--max-dollars", 5).code == 0
    assert "--max-dollars 2" in problems(sky.launch("--yes", "--run-name", "c", "--max-dollars", 5))[0]
    assert cli.train(price_per_hour=1, max_dollars=3).refused("budget of $12") and budget()["committed_usd"] == 10
    stopped = cli("stop", "lr-*", "--json", "--store", cli.settings["store"])
    assert [run["name"] for run in stopped.json["runs"]] == ["lr-a", "lr-b"] and "is cancelled" in stopped.err
    assert budget()["committed_usd"] == 0

    sky.says("no controller")
    sky.forget_jobs()
    assert sky.launch("--yes", "--run-name", "c", "--max-dollars", 5).code == 1 and budget()["committed_usd"] == 0
    sky.says("RUNNING")
    assert sky.launch("--yes", "--run-name", "c", "--max-dollars", 5).code == 0 and budget()["committed_usd"] == 5
    sky.says("FAILED_SETUP")
    assert budget()["committed_usd"] == 0


def test_of_many_reservations_at_once_only_those_that_fit_are_made(cli, s3, budget):
    def fits(name):
        try:
            return bool(reserve(open_store(cli.settings["store"]), {name: Hold([name], 4, clock.now() + 600)}))
        except UserError:
            return False

    budget(10)
    s3.fault = lambda method, path: 0.2 if method == "PUT" else None  # so that all have read before one writes
    with ThreadPoolExecutor(5) as pool:
        assert sum(pool.map(fits, "abcde")) == 2 and budget()["committed_usd"] == 8


def test_a_run_with_no_limit_stops_at_the_budget_and_removing_it_brings_no_money_back(cli, budget):
    budget(0.01)
    assert cli.train(price_per_hour=3600).code == 3 and (spent := budget()["spent_usd"]) > 0.01
    assert cli("rm", "tiny", "--yes").code == 0 and budget()["spent_usd"] == spent
    assert cli.train(price_per_hour=1).refused("nanochat budget") and cli.train().code == 0  # this machine is free
    assert budget("none")["limit_usd"] is None and cli("budget", "lots").refused("such as 60")


@pytest.mark.parametrize(("status", "more"), [("FAILED_NO_RESOURCE", "no quota"), ("CANCELLED", None)])
def test_launch_and_follow_give_skypilots_state_and_end_with_the_job(cli, sky, monkeypatch, status, more):
    sky.says("STARTING", details="Waiting for capacity")
    assert "STARTING: Waiting for capacity" in sky.launch("--yes", "--run-name", "d12").err
    monkeypatch.setattr(follow, "ASK_SKYPILOT_EVERY_S", 0)
    monkeypatch.setattr(follow.time, "sleep", lambda seconds: sky.says(status, failure_reason=more))
    followed = cli("show", "d12", "--follow", "--store", cli.settings["store"])
    assert followed.code == 1 and "Waiting for capacity" in followed.out
    assert status in followed.err and (more or "WAIT_LIMIT") in followed.err


def test_a_controller_that_has_stopped_ends_the_jobs_of_this_machine_and_no_others(cli, sky, budget, monkeypatch):
    for name in ("a", "b"):
        sky.launch("--yes", "--run-name", name, "--max-dollars", 5)
    sky.says("asleep")
    with monkeypatch.context() as patch:
        patch.setenv("NANOCHAT_HOME", "another-laptop")
        assert budget()["committed_usd"] == 10
    monkeypatch.setattr("nanochat.store.locations.WATCH_EVERY_S", 0)
    assert "sky jobs queue --refresh" in cli("show", "a", "--follow", "--store", cli.settings["store"]).err
    assert budget()["committed_usd"] == 0


@pytest.mark.parametrize("limit", ["--max-dollars-per-run", "--max-hours"])
def test_a_sweep_none_of_whose_runs_could_finish_is_refused(cli, sky, limit):
    sweep = ("sweep", "--sky", ROOT / "sky/h100_spot.yaml", "--store", cli.settings["store"], "--yes")
    assert cli(*sweep, limit, 0.1).refused("unfinished") and not sky.calls()


def test_follow_ends_with_a_job_that_was_started_by_hand(cli, sky, monkeypatch):
    sky.launch("--yes", "--run-name", "any")
    sky.says("FAILED")
    monkeypatch.setenv("SKYPILOT_TASK_ID", "sky-managed-2026-01-01-00-00-00-000000_nanochat-h100_1-0")
    monkeypatch.setattr("nanochat.store.locations.WATCH_EVERY_S", 0)
    with sigterm_after(2):
        cli.train()
    assert "nothing will resume it" in cli("show", "tiny", "--follow", "--store", cli.settings["store"]).err


def test_the_controller_cancels_a_job_that_waits_or_lives_too_long_and_no_other(tmp_path):
    (callback,) = {yaml.safe_load(path.read_text())["event_callback"] for path in ROOT.glob("sky/*.yaml")}
    (signals := tmp_path / ".sky/signals").mkdir(parents=True)
    stories = {
        "1": ("0.5s", "9s", "SUBMITTED STARTING STARTED"),
        "2": ("9s", "0.5s", "SUBMITTED STARTING STARTED SUCCEEDED"),
        "3": ("1s", "9s", "SUBMITTED STARTING"),
        "4": ("1s", "9s", "SUBMITTED STARTING STARTED RECOVERING"),
        "5": ("9s", "1s", "SUBMITTED STARTING STARTED RECOVERING RECOVERED"),
    }
    for job, (wait, life, events) in stories.items():
        script = f"for JOB_STATUS in {events}; do\n{callback}\ndone"
        subprocess.run(["bash", "-c", script], env=os.environ | {"JOB_ID": job, "WAIT_LIMIT": wait, "JOB_LIMIT": life})
    wait_for(lambda: len(list(signals.iterdir())) >= 3, "three cancellations", 30)
    assert sorted(path.name for path in signals.iterdir()) == ["3", "4", "5"]
