"""Runs on machines that vanish: each attempt starts with an empty disk, and only the store lasts."""

import json
import shutil
import signal
import sys
import threading
import time

import pytest

from helpers import (
    QuietHandler,
    after_each_step,
    logged_steps,
    serving,
    sigterm_after,
    wait_for,
)
from nanochat.cloud import metadata_for
from nanochat.config import Execution
from nanochat.data import packing
from nanochat.results import summary
from nanochat.stop import Stop
from nanochat.store import attempt
from nanochat.store.locations import open_store
from nanochat.store.records import sealed, unsealed
from nanochat.store.run import Run
from nanochat.text.tokenizer import Tokenizer
from nanochat.tracking import tracker
from nanochat.tracking.terminal import Terminal
from nanochat.train import checkpointer
from nanochat.train.callbacks import evaluations
from nanochat.train.command import stoppable


@pytest.fixture
def wipe(home):
    return lambda: shutil.rmtree(home)


def on_cloud(monkeypatch, name):
    monkeypatch.setenv("SKYPILOT_CLUSTER_INFO", json.dumps({"cluster_name": "test", "cloud": name}))


def unbroken_weights(cli):
    return cli.train(run_name="unbroken", store="local-store", cloud="none", tracking=0).json["weights_sha256"]


def steps_taken(cli):
    return [event["step"] for event in cli.history().events("step")]


@pytest.mark.slow
def test_each_notice_and_signal_in_turn_ends_at_an_unbroken_runs_weights(cli, s3, vm, wipe, monkeypatch):
    cli.settings |= {"num_iterations": 12, "notice_wait_seconds": 0.2}
    for step, cloud in enumerate(("AWS", "GCP", "Azure", "SIGTERM"), 1):
        on_cloud(monkeypatch, cloud)
        process = cli.spawn_train(hold_at=step)
        vm.token += "-expired"
        vm.preempted = True
        if cloud == "SIGTERM":
            process.terminate()
        assert process.exits_with(75) and cloud.lower() in cli.show()["attempts"][-1]["reason"].lower()
        assert ("to be taken" in process.output) == (cloud != "SIGTERM")
        assert steps_taken(cli) == list(range(1, cli.show()["checkpoint_step"] + 1))  # none lost, none repeated
        vm.preempted = False
        wipe()
    process = cli.spawn_train(hold_at=11, save_every=10)
    process.kill()
    process.wait()
    wipe()
    assert cli.train().json["weights_sha256"] == unbroken_weights(cli)
    assert len(s3.checkpoints()) == 2


@pytest.mark.parametrize("cloud", ["aws", "gcp", "azure"])
def test_other_events_and_errors_are_not_notices(vm, cloud):
    metadata = metadata_for(cloud)
    assert metadata.poll() is None
    vm.broken = True
    with pytest.raises(OSError):
        metadata.poll()


def test_no_metadata_is_asked_for_off_a_known_cloud(cli, vm, monkeypatch):
    assert cli.train().code == 0
    on_cloud(monkeypatch, "Slurm")
    assert cli.train(run_name="other").code == 0
    assert vm.polls == 0


def test_a_machine_has_one_poller_however_many_ranks(vm, monkeypatch):
    for local_rank, watchers in (("1", 0), ("0", 1)):
        monkeypatch.setenv("LOCAL_RANK", local_rank)
        before = set(threading.enumerate())
        with stoppable(Execution(cloud="azure"), 0, Terminal(), Stop()):
            assert sum("(_poll)" in each.name for each in set(threading.enumerate()) - before) == watchers


def test_a_rebalance_warning_saves_once_and_carries_on(cli, vm):
    def warn(state):
        if state.step == 2:
            vm.at_risk, polls = True, vm.polls
            wait_for(lambda: vm.polls > polls + 4)

    with after_each_step(warn):
        assert cli.train(cloud="aws").code == 0
    assert [event["step"] for event in cli.history().events("checkpoint")] == [2, 6]


def test_sigterm_ends_the_wait_to_be_taken(cli, vm):
    vm.preempted = True
    process = cli.spawn_train(cloud="gcp", notice_wait_seconds=3600)
    process.wait_for_output("to be taken")
    process.terminate()
    assert process.exits_with(75)


@pytest.mark.parametrize(("module", "name", "saved"), [(packing, "pack_crop", None), (evaluations, "interim_rows", 3)])
@pytest.mark.slow
def test_a_notice_during_packing_or_evaluation(cli, s3, vm, monkeypatch, module, name, saved):
    real, calls = getattr(module, name), []

    def notice_arrives(*arguments):
        calls.append(name)
        if saved is None or len(calls) == 2:
            vm.preempted = True
            wait_for(lambda: not any("(_poll)" in thread.name for thread in threading.enumerate()))
        return real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(module, name, notice_arrives)
        assert cli.train(cloud="gcp", notice_wait_seconds=0).code == 75
    assert (cli.show()["status"], cli.show()["checkpoint_step"]) == ("interrupted", saved)
    assert cli.train().json["weights_sha256"] == unbroken_weights(cli)
    assert [event["step"] for event in cli.history().events("eval")] == [0, 3, 6]


@pytest.mark.slow
def test_a_store_cut_off_at_each_write_of_a_save_leaves_a_whole_checkpoint(cli, s3, wipe, no_retries, monkeypatch):
    """To the store, a machine that is killed is one from which nothing more arrives."""
    monkeypatch.setattr(checkpointer, "SAVE_PATIENCE_S", 0)
    monkeypatch.setattr(attempt, "BEATS_UNTIL_DEAD", 0)
    expected = unbroken_weights(cli)
    for allowed in range(8):
        name, writes = f"cut{allowed}", []

        def cut_off(method, path, allowed=allowed, writes=writes):
            if method in ("PUT", "DELETE") and (writes or "step0000003" in path):
                writes.append(path)
            return "hang up" if len(writes) > allowed else None

        s3.fault = cut_off
        with sigterm_after(3):
            assert cli.train(run_name=name, save_every=1).code == 75
        s3.heal()
        wipe()
        committed = any(f"{name}/checkpoints/attempt0001-step0000003/manifest" in key for key in s3.objects())
        assert committed or len(s3.objects(f"{name}/checkpoints/attempt0001-step0000001/")) == 5
        result = cli.train(run_name=name).json
        assert (result["attempts"][1]["from_step"], result["weights_sha256"]) == (3 if committed else 2, expected)
        assert len(s3.checkpoints(name)) == 2
    assert committed


@pytest.mark.slow
def test_abandoned_uploads_are_cleaned_up_and_damage_is_passed_over(cli, s3, wipe):
    with sigterm_after(4):
        cli.train(save_every=2)
    folder = "team/runs/tiny/checkpoints/attempt0001-step"
    s3.client.put_object(Bucket=s3.bucket, Key=f"{folder}0000004/model.safetensors", Body=b"damaged")
    s3.client.put_object(Bucket=s3.bucket, Key=f"{folder}0000005/meta.json", Body=b"{}")
    s3.client.create_multipart_upload(Bucket=s3.bucket, Key=f"{folder}0000005/model.safetensors")
    wipe()
    result = cli.train()
    assert "damaged checkpoint" in result.err and result.json["weights_sha256"] == unbroken_weights(cli)
    assert s3.checkpoints() == ["attempt0001-step0000002", "attempt0002-step0000006"]
    assert not s3.unfinished_uploads()


@pytest.mark.slow
def test_a_checkpoint_that_the_store_would_not_take_resumes_from_the_local_disk(cli, s3, home, no_retries, monkeypatch):
    monkeypatch.setattr(checkpointer, "SAVE_PATIENCE_S", 0)

    def store_goes_away(state):
        s3.fault = lambda method, path: 503

    with after_each_step(store_goes_away), sigterm_after(4):
        result = cli.train()
    assert result.code == 75 and "checkpoint saved" not in result.err
    s3.heal()
    result = cli.train().json
    assert (result["attempts"][1]["from_step"], result["weights_sha256"]) == (4, unbroken_weights(cli))
    assert steps_taken(cli) == [1, 2, 3, 4, 5, 6]
    assert not list(home.glob("spare/*"))


def test_a_new_machine_repeats_no_data_work(cli, s3, wipe, monkeypatch):
    prepared = cli.prepare(num_iterations=10).json
    wipe()
    with monkeypatch.context() as patch:
        patch.setattr(Tokenizer, "train", None)
        patch.setattr(packing, "pack_crop", None)
        assert cli.train().json["data"]["val_rows_sha256"] == prepared["val_rows_sha256"]
    wipe()
    for key in s3.objects("tokens.bin"):
        s3.client.put_object(Bucket=s3.bucket, Key=key, Body=b"damaged")
    assert "damaged" in cli.prepare(num_iterations=10).err
    wipe()
    again = cli.prepare(num_iterations=10)
    assert "damaged" not in again.err and again.json == prepared


@pytest.mark.slow
def test_a_new_machine_compiles_nothing_again(cli, s3, home, wipe):
    assert cli.spawn_train(compile=1).exits_with(0, seconds=900)  # a cold compile, beside other tests
    built = {path: int(path.stat().st_mtime) for path in home.glob("compiled/**/*.main.so")}
    wipe()
    assert cli.spawn_train(compile=1, run_name="second").exits_with(0)
    assert built and {path: int(path.stat().st_mtime) for path in home.glob("compiled/**/*.main.so")} == built
    assert cli.show()["weights_sha256"] == cli.show("second")["weights_sha256"]


@pytest.mark.slow
def test_an_old_machine_that_wakes_up_stops_and_harms_nothing(cli, s3, monkeypatch):
    old = cli.spawn_train(hold_at=2, save_every=1)
    monkeypatch.setattr(attempt, "BEATS_UNTIL_DEAD", 0.3)
    old.send_signal(signal.SIGSTOP)
    finished = cli.train(save_every=4).json
    newer = {key: s3.client.head_object(Bucket=s3.bucket, Key=key)["ETag"] for key in s3.objects("attempt0002")}
    old.release()
    old.send_signal(signal.SIGCONT)
    assert old.exits_with(1) and "taken over" in old.output
    assert {key: s3.client.head_object(Bucket=s3.bucket, Key=key)["ETag"] for key in s3.objects("attempt0002")} == newer
    assert len(newer) == 10
    assert (cli.show()["status"], cli.show()["weights_sha256"]) == ("finished", finished["weights_sha256"])


def test_the_heartbeat_notices_a_takeover_without_any_save(cli, monkeypatch):
    monkeypatch.setattr(attempt, "HEARTBEAT_S", 0.01)

    def take_over(state):
        if state.step == 2:
            Run(open_store(None), "tiny").claim_attempt(**cli.history().attempts[0].info)

    with after_each_step(take_over):
        result = cli.train(num_iterations=3000, eval_every=-1)
    assert result.code == 1 and "taken over" in result.err and cli.show()["checkpoint"] is None


def test_restarts_without_progress_fail_for_good_until_launched_by_hand(cli, monkeypatch):
    def interrupted_interruptible():
        with monkeypatch.context() as patch:
            patch.setattr(checkpointer.CheckpointWriter, "resume", lambda *_: signal.raise_signal(signal.SIGTERM))
            return cli.train(max_stalled_attempts=2)

    assert interrupted_interruptible().code == 75
    with sigterm_after(2):
        assert cli.train(max_stalled_attempts=2).code == 75
    assert [interrupted_interruptible().code for _ in range(2)] == [75, 75]
    result = interrupted_interruptible()
    assert result.code == 1 and "no further than step 2" in result.err and cli.show()["status"] == "failed"
    assert cli.train(max_stalled_attempts=2).code == 0


def test_sync_brings_runs_home_as_often_as_wanted(cli, s3, tracking):
    def sync():
        return cli("sync", "--json", "--store", cli.settings["store"]).json["runs"]

    with sigterm_after(2):
        cli.train(price_per_hour=1)
    assert sync() == sync() and tracking.search_runs(["0"])[0].info.status == "KILLED"
    cli.train(price_per_hour=2, dtype="bfloat16", upload_checkpoint=1)
    assert sync() == sync()
    (row,) = tracking.search_runs(["0"])
    assert row.info.status == "FINISHED" and logged_steps(tracking, row, "loss") == [1, 2, 3, 4, 5, 6]
    assert len(tracking.list_artifacts(row.info.run_id, "checkpoint")) == 5
    tracking.delete_run(row.info.run_id)
    assert sync() == [] and not tracking.search_runs(["0"])


def test_sync_watch_follows_a_run(cli, s3, tracking):
    eager = "from nanochat.tracking.mlflow import sync; sync.WATCH_EVERY_S = 0.5"
    watcher = cli.spawn(
        sys.executable, "-m", "nanochat", "sync", "--watch", "tiny", "--store", cli.settings["store"], prelude=eager
    )
    with sigterm_after(2):
        cli.train()
    watcher.wait_for_output("tiny: interrupted")
    cli.train()
    watcher.wait_for_output("tiny: finished")
    watcher.send_signal(signal.SIGINT)
    assert watcher.exits_with(0) and len(tracking.search_runs(["0"])) == 1


def test_a_silent_run_on_another_machine_shows_as_interrupted(cli, home):
    with sigterm_after(2):
        cli.train()
    folder = home / "runs/tiny/attempts/0001"
    info = json.loads((folder / "attempt.json").read_text())
    info = sealed(unsealed(info) | {"process": info["process"] | {"pid_space": "elsewhere"}})
    (folder / "attempt.json").write_text(json.dumps(info))
    for age, status in ((0, "running"), (summary.SILENT_FOR_S + 1, "interrupted")):
        (folder / "journal-00000.jsonl").write_text(json.dumps({"type": "heartbeat", "time": time.time() - age}))
        assert cli("runs", "--json").json["runs"][0]["status"] == status


@pytest.mark.parametrize("fault", ["refuses", "hangs", "gives 500"])
def test_a_dead_tracking_server_delays_no_step_and_every_point_arrives_later(cli, tracking, monkeypatch, fault):
    release = threading.Event()

    class Dead(QuietHandler):
        def do_POST(self):
            if fault == "hangs":
                release.wait()  # until the whole run is over
            self.reply(500)

        do_GET = do_POST

    with serving(Dead) as closed:
        pass
    with serving(Dead) as url, monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", closed if fault == "refuses" else url)
        patch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "3600")
        patch.setattr(tracker, "LAST_SYNC_S", 0.5)
        result = cli.train(tracking=1)
        release.set()
        assert result.json["status"] == "finished" and "nanochat sync" in result.err
        assert cli("sync").code == 1
    assert cli("sync").code == 0
    (row,) = tracking.search_runs(["0"])
    assert row.info.status == "FINISHED" and logged_steps(tracking, row, "loss") == [1, 2, 3, 4, 5, 6]
