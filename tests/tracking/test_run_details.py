"""What MLflow's users expect of a run: datasets, system metrics, a description, and sweeps under a parent."""

import json
import os
import shlex
import sqlite3
import threading
from pathlib import Path

import pytest

from chats import conversations
from helpers import after_each_step, flags, wait_for
from nanochat.results.sweeps import name_in_sweep, sweep_of
from nanochat.store import attempt
from nanochat.tracking import system
from nanochat.tracking.mlflow import sweeps, sync
from nanochat.tracking.mlflow.board import BOARD_TAG
from nanochat.tracking.mlflow.row import NOTE_TAG, PARENT_TAG
from nanochat.tracking.mlflow.view import MlflowView
from tasks import jsonl


def rows_of(tracking):
    return {row.info.run_name: row for row in tracking.search_runs(["0"])}


def everything_logged():
    files = {path: path.stat().st_mtime_ns for path in Path().rglob("mlruns/**/*")}
    return list(sqlite3.connect("mlflow.db").iterdump()), files


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """A stand-in that prints as the real one does."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def prints(text):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{text}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return prints


def test_a_run_synced_later_has_its_datasets_and_system_metrics(cli, tracking, corpus, nvidia_smi, monkeypatch):
    from mlflow.data import get_source

    nvidia_smi("0, 97, 40000, 80000, 350.00, 700.00\n1, 0, 0, 80000, [N/A], [N/A]")
    monkeypatch.setattr(attempt, "HEARTBEAT_S", 0.05)
    monkeypatch.setattr(system, "FIRST_S", 0)
    with after_each_step(lambda state: wait_for(lambda: any("system" in e for e in cli.history().events("heartbeat")))):
        summary = cli.train().json
    assert cli("sync").code == 0
    row = rows_of(tracking)["tiny"]
    logged = {name.removeprefix("system/"): x for name, x in row.data.metrics.items() if name.startswith("system/")}
    assert logged.pop("system_memory_usage_megabytes") > 0 < logged.pop("system_memory_usage_percentage")
    assert 0 <= logged.pop("cpu_utilization_percentage") <= 100
    assert logged == {
        "gpu_0_utilization_percentage": 97,
        "gpu_0_memory_usage_megabytes": 41943.0,
        "gpu_0_memory_usage_percentage": 50,
        "gpu_0_power_usage_watts": 350,
        "gpu_0_power_usage_percentage": 50,
        "gpu_1_utilization_percentage": 0,
        "gpu_1_memory_usage_megabytes": 0,
        "gpu_1_memory_usage_percentage": 0,
    }
    datasets = {each.tags[0].value: each.dataset for each in row.inputs.dataset_inputs}
    assert datasets["training"].digest == summary["source"] and get_source(datasets["training"]).uri == str(corpus)
    assert datasets["validation"].digest == summary["data"]["val_rows_sha256"][:24]
    before = everything_logged()
    MlflowView().sync(cli.history())
    assert everything_logged() == before


def test_a_driver_that_fails_leaves_the_other_samples(nvidia_smi):
    nvidia_smi("Failed to initialize NVML: Driver/library version mismatch")
    assert [name.partition("_")[0] for name in system.sample()] == ["cpu", "system", "system"]


def test_no_step_waits_for_a_sample_or_for_mlflow(cli, tracking, monkeypatch):
    """Both hang from before the first step until after the last."""
    hanging, last_step = [], threading.Event()

    def hang(*arguments):
        hanging.append(threading.current_thread())
        assert last_step.wait(120)
        return {}

    monkeypatch.setattr(system, "FIRST_S", 0)
    monkeypatch.setattr(system, "sample", hang)
    monkeypatch.setattr(MlflowView, "sync", hang)
    with after_each_step(lambda state: wait_for(lambda: len(hanging) == 2) and state.step == 6 and last_step.set()):
        assert cli.train(tracking=1).json["status"] == "finished"
    assert threading.main_thread() not in hanging


@pytest.mark.slow
def test_the_described_command_gives_the_same_weights(cli, tracking):
    cli.train(matrix_lr=0.05, seed=3, dtype="bfloat16", keep_every=3)
    Path("it's $(a) chat.jsonl").write_bytes(jsonl({"messages": each} for each in conversations(30)))
    quiet = {"tracking": 0, "report": 0}
    cli("train", *flags(quiet | {"from": "tiny@3", "run_name": "branch", "matrix_lr": 0.02}))
    tune = {"model": "tiny", "data": "it's $(a) chat.jsonl", "num_iterations": 2, "lr_frac": 0.3, "run_name": "tuned"}
    cli("sft", *flags(quiet | tune))
    assert cli("sync").code == 0
    for name, row in rows_of(tracking).items():
        command = row.data.tags[NOTE_TAG].split("\n\n")[1].replace("\\\n", "")
        assert cli(*shlex.split(command)[1:], *flags(quiet)).code == 0
        assert cli.show(f"{name}-again")["weights_sha256"] == cli.show(name)["weights_sha256"]
    assert len(rows_of(tracking)) == 3


@pytest.mark.parametrize("chosen", [{"seed": "0"}, {"data": "/a-b/c=d.txt", "fp8": "1", "seed": "12"}, {"from": "a@3"}])
def test_a_name_leads_back_to_its_sweep(chosen):
    assert sweep_of(name_in_sweep("my-lr=x", chosen), "from" in chosen) == "my-lr=x"
    assert sweep_of("mine-depth=4", False) is sweep_of("mine", True) is None


@pytest.mark.slow
def test_a_sweep_is_nested_under_its_comparison_and_syncing_again_adds_nothing(cli, tracking, monkeypatch):
    for lr, seed in ((0.02, 0), (0.08, 0), (0.08, 1)):
        cli.train(run_name=f"lr-matrix_lr={lr}-seed={seed}", matrix_lr=lr, seed=seed, price_per_hour=1)
    cli.train(run_name="lr-other")
    with monkeypatch.context() as patch:
        patch.setattr(sweeps, "compare", None)
        assert "The sweep lr" in cli("sync").err
    assert cli("sync").code == 0
    rows = rows_of(tracking)
    parent = rows.pop("lr")
    nested = {name for name, row in rows.items() if row.data.tags.get(PARENT_TAG) == parent.info.run_id}
    assert nested == rows.keys() - {"lr-other"} and parent.info.status == "FINISHED"
    assert "`matrix_lr=0.08`, 2 seed" in parent.data.tags[NOTE_TAG] and "A sweep of 3 " in parent.data.tags[NOTE_TAG]
    files = {each.path for each in tracking.list_artifacts(parent.info.run_id, "comparison")}
    assert files == {f"comparison/{name}" for name in ("report.md", "frontier.png", "comparison.csv")}
    columns = json.loads(tracking.get_experiment("0").tags[BOARD_TAG])["selectedColumns"]
    assert columns[2 : columns.index("tags.`status`")] == ["params.`matrix_lr`", "params.`seed`"]

    before = everything_logged()
    assert cli("sync").code == 0 and everything_logged() == before
    monkeypatch.setattr(sync, "REVISION", "next")  # every run is gone over again
    assert cli("sync").code == 0
    changed = set(everything_logged()[0]) - set(before[0])
    assert all("nanochat.synced" in line for line in changed) and everything_logged()[1] == before[1]

    twin = tracking.create_run("0", tags={name: parent.data.tags[name] for name in (sweeps.SWEEP_TAG, "status")})
    tracking.set_tag(rows[min(nested)].info.run_id, PARENT_TAG, twin.info.run_id)  # as when two runs start at once
    cli.train(run_name="lr-matrix_lr=0.02-seed=1", seed=1, price_per_hour=1, tracking=1)
    (parent,) = tracking.search_runs(["0"], "tags.status = 'sweep'")
    assert len(tracking.search_runs(["0"], f"tags.`{PARENT_TAG}` = '{parent.info.run_id}'")) == 4
    assert "A sweep of 4 " in parent.data.tags[NOTE_TAG]


def test_a_row_that_an_earlier_release_marked_as_synced_is_completed(cli, tracking, home):
    from nanochat.results.index import run_versions
    from nanochat.store.storage import LocalStore, fingerprint

    cli.train(run_name="old-seed=0", report=1)
    tags = {"nanochat.id": cli.history("old-seed=0").record["id"], "status": "finished", NOTE_TAG: "My own words."}
    tags["nanochat.synced"] = run_versions(LocalStore(home))["old-seed=0"]
    tags["nanochat.report"] = fingerprint(LocalStore(home).versions("runs/old-seed=0/report"))
    row_id = tracking.create_run("0", tags=tags).info.run_id
    tracking.set_experiment_tag("0", NOTE_TAG, "Mine too.")
    assert cli("sync").code == 0
    row = tracking.get_run(row_id)
    assert len(row.inputs.dataset_inputs) == 2 and row.data.tags[PARENT_TAG] == rows_of(tracking)["old"].info.run_id
    assert (row.data.tags[NOTE_TAG], tracking.get_experiment("0").tags[NOTE_TAG]) == ("My own words.", "Mine too.")
    report = Path(tracking.download_artifacts(row_id, "report/report.md", str(home))).read_text()
    assert f"(http:get-artifact?run_id={row_id}&path=report/curves.png)" in report
