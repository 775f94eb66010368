"""No view can fail a run, or hold up another."""

import os
import sys
from pathlib import Path

from helpers import after_each_step, flags, logged_steps
from journals import WrittenRun
from nanochat.config import Execution
from nanochat.results import series
from nanochat.store.attempt import attempt_info
from nanochat.store.history import AttemptLog, History
from nanochat.tracking.terminal import Terminal
from nanochat.train import claim
from tasks import write_bundle

NANOCHAT = sys.executable, "-m", "nanochat"


def test_a_terminal_that_cannot_show_greek(cli):
    greek = "import sys; sys.stdout.reconfigure(encoding='latin-1')\n"
    greek += "from nanochat.evals import samples; samples.PROMPTS = ['\u03a9\u03bc\u03ad\u03b3\u03b1']"
    process = cli.spawn_train(prelude=greek, sample_every=6)
    assert process.exits_with(0) and r"\u03a9" in process.output


def test_a_bug_in_the_terminal_or_the_report(cli, monkeypatch):
    monkeypatch.setattr(Terminal, "samples", None)
    monkeypatch.setattr(claim, "store_report", None)
    result = cli.train(sample_every=6, report=1)
    assert result.json["status"] == "finished" and "could not be shown" in result.err and "not made" in result.err


def test_metrics_do_not_wait_for_artifacts_nor_one_run_for_another(cli, tracking, monkeypatch, tmp_path):
    Path("a-file").touch()
    experiment = tracking.create_experiment("broken", str(tmp_path / "a-file/artifacts"))
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "broken")
    cli.settings |= {"sample_every": 6, "core_metric_every": 6, "eval_bundle": write_bundle(tmp_path / "bundle")}
    assert "took no artifacts" in cli.train(run_name="live", tracking=1).err
    cli.train(run_name="synced")
    assert cli("sync").code == 1
    assert ["core" in row.data.metrics for row in tracking.search_runs([experiment])] == [True, True]
    Path("a-file").unlink()
    assert cli("sync").code == 0
    assert all(tracking.list_artifacts(row.info.run_id, "core") for row in tracking.search_runs([experiment]))


def test_two_syncs_on_a_new_database(cli, tmp_path):
    from mlflow import MlflowClient

    WrittenRun("run", 6).attempt().train(6).end()
    uri = f"sqlite:///{tmp_path}/new.db"
    syncs = [cli.spawn(*NANOCHAT, "sync", env=os.environ | {"MLFLOW_TRACKING_URI": uri}) for _ in range(2)]
    assert all(each.exits_with(0) and "rror" not in each.output for each in syncs)
    (row,) = (client := MlflowClient(uri)).search_runs(["0"])
    assert logged_steps(client, row, "loss") == [1, 2, 3, 4, 5, 6]


def test_two_copies_of_a_sweep_share_its_runs(cli):
    words = "sweep", "--yes", "--name", "s", "--seeds", "0,1", *flags(cli.settings | {"run_name": None})
    sweeps = [cli.spawn(*NANOCHAT, *words) for _ in range(2)]
    assert all(each.exits_with(0) for each in sweeps)
    runs = cli("runs", "--json").json["runs"]
    assert [(run["status"], len(run["attempts"])) for run in runs] == [("finished", 1)] * 2


def test_a_live_sync_reads_only_what_is_new():
    class Counted(dict):
        reads = 0

        def __getitem__(self, key):
            Counted.reads += 1
            return super().__getitem__(key)

    def step(number):
        return Counted(type="step", time=number, step=number, loss=1.0)

    billing = {"since": 0, "price_per_hour": 1, "nodes": 1, "on_demand_per_hour": None, "price_per_gb": 0}
    log = AttemptLog(1, attempt_info(0, Execution()) | {"billing": billing}, [step(n) for n in range(1, 5001)])
    history = History({"plan": {"num_iterations": 9999}}, [log], [], {})
    logged = {point.name: point.step for point in series.new_points(history, {})}
    log.events.append(step(5001))
    Counted.reads = 0
    assert {point.step for point in series.new_points(history, logged)} == {5001} and Counted.reads < 100


def test_a_run_that_gets_worse_is_warned_of_as_it_happens_and_in_show(cli):
    with after_each_step(lambda state: state.step == 6 and state.model.head.weight.data.normal_(0, 3)):
        result = cli.train(num_iterations=12)
    for output in (result.err, cli("show", "tiny").out):
        assert output.count("The loss has risen") == 1
    assert not cli.train(run_name="well", num_iterations=12).json["warnings"]


def test_the_database_may_be_in_the_folder_of_the_caches(cli, home, empty_database, monkeypatch):
    home.mkdir()
    (home / "mlflow.db").write_bytes(empty_database)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{home}/mlflow.db")
    assert cli.spawn_train(tracking=1, num_iterations=1).exits_with(0)
