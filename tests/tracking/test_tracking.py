import json
import math
import os
import signal
from pathlib import Path

import pytest
import torch

from helpers import after_each_step, logged_steps, shared, sigterm_after, wait_for
from journals import WrittenRun
from nanochat.tracking.mlflow.board import BOARD_TAG
from nanochat.tracking.mlflow.view import MlflowView


@pytest.fixture
def cli(cli, tracking):
    cli.settings["tracking"] = 1
    return cli


def only_row(client):
    (row,) = client.search_runs(["0"])
    return row


def synced_row(client, written):
    return client.get_run(MlflowView().sync(written.run.history()))


def test_a_run_is_logged_whole(cli, tracking, tmp_path):
    result = cli.train(price_per_hour=3600, sample_every=100, upload_checkpoint=1, report=1)
    row, summary = only_row(tracking), result.json
    assert (row.info.run_name, row.info.status) == ("tiny", "FINISHED")
    assert (row.data.params["depth"], row.data.params["total_batch_size"]) == ("2", "128")
    assert {"code.sha256", "runtime.hardware", "runtime.dtype", "runtime.attention"} <= set(row.data.tags)
    assert row.data.metrics["val_bpb"] == row.data.metrics["final_val_bpb"] == summary["val_bpb"]
    assert row.data.metrics["cost_usd"] == pytest.approx(summary["wall_s"], abs=0.01)
    assert (row.info.end_time - row.info.start_time) / 1000 == pytest.approx(row.data.metrics["wall_s"], abs=0.06)
    assert all(len(str(row.data.metrics[name]).partition(".")[2]) <= 4 for name in ("cost_usd", "wall_s"))
    assert row.data.metrics["tok_per_sec"] > 0 and row.data.metrics["peak_memory_gb"] > 0
    assert logged_steps(tracking, row, "val_bpb") == [0, 3, 6]
    assert logged_steps(tracking, row, "cost_usd") == [0, 1, 2, 3, 4, 5, 6]
    artifacts = Path(tracking.download_artifacts(row.info.run_id, "", str(tmp_path)))
    assert "The capital of France is" in (artifacts / "samples.txt").read_text()
    assert (artifacts / "report/report.md").exists() and (artifacts / "report/curves.png").exists()
    assert (artifacts / "checkpoint/manifest.json").exists()
    assert "metrics.`cost_usd`" in json.loads(tracking.get_experiment("0").tags[BOARD_TAG])["selectedColumns"]
    assert "/#/experiments/0/runs?workflowType=machine_learning&viewStateShareKey=board" in result.err


def test_an_unknown_price_is_absent_and_a_partly_known_cost_does_not_pass_for_the_total(tracking):
    unpriced = WrittenRun("unpriced").attempt(price=None).train(20).end()
    assert not {"cost_usd", "mfu"} & set(synced_row(tracking, unpriced).data.metrics)
    run = WrittenRun("partly").attempt().train(8).end("interrupted")
    assert synced_row(tracking, run).data.metrics["cost_usd"] > 0
    assert math.isnan(synced_row(tracking, run.attempt(price=None).train(20, resume=8).end()).data.metrics["cost_usd"])


@pytest.mark.parametrize(
    ("event", "code", "status", "mlflow_status"),
    [
        (lambda state: signal.raise_signal(signal.SIGTERM), 75, "interrupted", "KILLED"),
        (lambda state: 1 / 0, 1, "failed", "FAILED"),
        (lambda state: state.model.head.weight.data.fill_(torch.nan), 1, "failed", "FAILED"),
    ],
)
def test_each_ending_has_its_status_and_only_a_finish_has_final_metrics(
    cli, tracking, event, code, status, mlflow_status
):
    with after_each_step(lambda state: state.step == 4 and event(state)):
        assert cli.train().code == code
    row = only_row(tracking)
    assert (cli.show()["status"], row.data.tags["status"], row.info.status) == (status, status, mlflow_status)
    assert "final_val_bpb" not in row.data.metrics


def test_three_unlike_attempts_synced_twice_give_one_row_and_one_value_a_step(cli, tracking):
    with sigterm_after(2):
        cli.train(price_per_hour=1)
    with after_each_step(lambda state: state.step == 5 and 1 / 0):  # steps 3 and 4 will be replayed
        cli.train(price_per_hour=2, dtype="bfloat16", device_batch_size=1)
    summary = cli.train(price_per_hour=3, device_batch_size=4).json
    for _ in range(2):
        MlflowView().sync(cli.history())
    row = only_row(tracking)
    assert logged_steps(tracking, row, "loss") == [1, 2, 3, 4, 5, 6]
    assert logged_steps(tracking, row, "val_bpb") == [0, 3, 6]
    costs = [
        point.value for point in sorted(tracking.get_metric_history(row.info.run_id, "cost_usd"), key=lambda p: p.step)
    ]
    assert costs == sorted(costs)
    assert costs[-1] == pytest.approx(sum(attempt["cost_usd"] for attempt in summary["attempts"]), rel=1e-3)


def test_a_tracking_uri_that_cannot_work_is_refused_before_any_work(cli, home, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "htp://me:secret-word@127.0.0.1")
    result = cli.train()
    assert result.refused("MLFLOW_TRACKING_URI") and "secret-word" not in result.err
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "postgresql://127.0.0.1:1/mlflow")
    assert cli.train().refused("Install that driver")
    assert not (home / "runs").exists()


@pytest.mark.slow
def test_mlflow_run_killed_and_repeated_leaves_one_finished_row(cli, tracking):
    settings = cli.settings | {"run_name": None, "num_iterations": 250, "eval_every": 250, "upload_checkpoint": False}
    launcher = cli.mlflow_run("main", settings, "--run-name", "named-by-mlflow")
    launcher.wait_for_output("step 1/")
    launcher.terminate()  # it passes no signal on
    wait_for(lambda: only_row(tracking).info.status == "KILLED", "the orphan to save and stop")
    assert cli.mlflow_run("main", settings, "--run-name", "named-by-mlflow").exits_with(0)
    wait_for(lambda: len(tracking.search_runs(["0"])) == 1, "the spare row to go")
    row = only_row(tracking)
    assert (row.info.run_name, row.info.status, row.data.tags["attempts"]) == ("named-by-mlflow", "FINISHED", "2")
    assert logged_steps(tracking, row, "loss") == list(range(1, 251))


@pytest.mark.slow
def test_an_interrupted_run_stays_killed_although_mlflow_run_calls_it_failed(cli, tracking):
    launcher = cli.mlflow_run("main", cli.settings | {"num_iterations": 5000, "eval_every": 5000})
    launcher.wait_for_output("step 1/")
    os.kill(cli.history().attempts[0].info["process"]["pid"], signal.SIGTERM)
    assert launcher.exits_with(1)
    assert wait_for(lambda: only_row(tracking).info.status == "KILLED", "the status to be put right")


@pytest.mark.slow
@pytest.mark.parametrize("entry_point", ["h100_d12", "a100_dryrun"])
def test_gpu_entry_points_run_the_real_model_on_the_cpu(cli, tracking, entry_point):
    settings = {"device": "cpu", "data": shared("wikipedia"), "num_iterations": 2, "total_batch_size": 2048}
    assert cli.mlflow_run(entry_point, settings | {"eval_tokens": 2048, "core_metric_every": -1}).exits_with(0, 1800)
    row = only_row(tracking)
    assert (row.data.params["total_params"], row.info.status) == ("286261730", "FINISHED")
    assert ("projected_minutes" in row.data.metrics) == (entry_point == "a100_dryrun")


@pytest.mark.slow
@pytest.mark.parametrize("entry_point", ["h100_d12", "h100_d12_fast"])
def test_the_real_model_has_the_same_losses_with_the_fused_kernels(cli, tracking, interpreter, entry_point):
    settings = {
        "device": "cpu",
        "dtype": "float32",
        "data": shared("wikipedia"),
        "num_iterations": 3,
        "warmup_steps": 0,
    }
    settings |= {"max_seq_len": 128, "total_batch_size": 128, "eval_tokens": 128}
    settings |= {"core_metric_every": -1, "sample_every": -1}
    runs = []
    for kernels in (1, 0):
        process = cli.mlflow_run(entry_point, settings | {"kernels": kernels, "run_name": f"kernels-{kernels}"})
        assert process.wait() == 0, process.output
        runs.append(cli.history(f"kernels-{kernels}"))
    assert [run.latest("runtime")["kernels"] for run in runs] == ["mlp, qkv, cross_entropy, embedding", "none"]
    fused, plain = ([event["loss"] for event in run.events("step")] for run in runs)
    print(fused, plain)
    assert fused == pytest.approx(plain, abs=1e-4) and len(set(fused)) == 3


def test_a_name_given_in_mlflow_outlasts_a_sync(tracking):
    run = WrittenRun("run").attempt().train(8).end("interrupted")
    tracking.update_run(synced_row(tracking, run).info.run_id, name="my best")
    assert synced_row(tracking, run.attempt().train(20, resume=8).end()).info.run_name == "my best"
