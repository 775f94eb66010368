"""Following, stopping and hearing from a run that is on another machine."""

import json
import sys
import threading

import pytest

from helpers import ROOT, QuietHandler, after_each_step, free_port, serving, sigterm_after, wait_for
from nanochat.errors import HubUnavailable
from nanochat.store import attempt
from nanochat.store.locations import open_store
from nanochat.store.requests import note_launch
from nanochat.store.run import Run
from nanochat.tracking import notifications

QUICK = "from nanochat.store import attempt; attempt.HEARTBEAT_S = 0.1\n"
QUICK += "from nanochat.store import locations; locations.WATCH_EVERY_S = 0.1\n"


def spawn(cli, *words):
    return cli.spawn(sys.executable, ROOT / "entrypoints/run.py", *words, prelude=QUICK)


def stop(cli):
    return cli("stop", "tiny", "--store", cli.settings["store"], "--json").json


@pytest.mark.slow
def test_follow_waits_for_a_run_and_prints_it_through_an_interruption_to_its_end(cli, s3, monkeypatch):
    monkeypatch.setenv("NANOCHAT_JOB", "job")
    follower = spawn(cli, "show", "tiny", "--follow", "--store", cli.settings["store"])
    follower.wait_for_output("not started")
    with sigterm_after(3):
        assert cli.train().code == 75
    follower.wait_for_output("is interrupted")
    assert cli.train().code == 0
    assert follower.exits_with(0)
    for said in ("Attempt 2, on", "Resuming from step 3", "finished, step 6 of 6"):
        assert said in follower.output


@pytest.mark.slow
def test_stop_saves_and_ends_a_job_for_good_and_a_new_launch_resumes(cli, s3, monkeypatch):
    monkeypatch.setenv("NANOCHAT_JOB", "first")
    job = cli.spawn_train(hold_at=2, prelude=QUICK)
    assert stop(cli)["status"] == "running" and job.exits_with(3)
    assert (cli.show()["status"], cli.show()["checkpoint_step"]) == ("stopped", 2)
    assert cli.train().code == 3 and len(cli.show()["attempts"]) == 1  # the same job, on a new VM
    monkeypatch.setenv("NANOCHAT_JOB", "second")
    monkeypatch.setattr(attempt, "HEARTBEAT_S", 0.01)
    assert cli.train().json["weights_sha256"] == cli.train(run_name="unbroken").json["weights_sha256"]
    assert not stop(cli)["requested"]


def test_stop_reaches_a_job_that_has_no_vm_yet(cli, s3, monkeypatch):
    assert cli("stop", "tiny", "--store", cli.settings["store"]).refused("no run named")
    note_launch(Run(open_store(cli.settings["store"]), "tiny"), "job")
    assert stop(cli)["status"] == "launched"
    monkeypatch.setenv("NANOCHAT_JOB", "job")
    assert cli.train().code == 3


def test_a_job_that_never_gets_as_far_as_its_run_is_not_relaunched_for_ever(cli, monkeypatch):
    def busy(*arguments):
        raise HubUnavailable("it answers 429")

    monkeypatch.setenv("NANOCHAT_JOB", "job")
    monkeypatch.setattr("nanochat.train.job.find_source", busy)
    assert [cli.train(max_stalled_attempts=2).code for _ in range(3)] == [75, 75, 1]


@pytest.fixture
def endpoint(monkeypatch):
    heard, answering = [], threading.Event()

    class Endpoint(QuietHandler):
        def do_POST(self):
            heard.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            answering.wait()
            self.reply(200)

    with serving(Endpoint) as url:
        monkeypatch.setenv("NANOCHAT_NOTIFY_URL", f"{url}/my-secret-topic")
        answering.set()
        yield heard, answering
        answering.set()


def test_each_way_of_ending_is_told(cli, endpoint):
    with sigterm_after(2):
        cli.train()
    killed = cli.spawn_train(hold_at=3)
    killed.kill(), killed.wait()
    cli.train(price_per_hour=1)
    cli.train(run_name="dear", price_per_hour=1e9, max_dollars=1)
    with after_each_step(lambda state: 1 / 0):
        cli.train(run_name="broken")
    titles = sorted(each["title"].removeprefix("nanochat: ") for each in endpoint[0])
    assert titles[0] == "broken failed" and titles[1].startswith("dear ")
    assert titles[2:] == ["tiny finished", "tiny interrupted", "tiny was preempted or killed"]
    assert any("Step 6 of 6, val_bpb" in each["message"] for each in endpoint[0])


def test_an_endpoint_that_hangs_or_is_dead_holds_nothing_up_and_its_url_stays_secret(cli, endpoint, home, monkeypatch):
    monkeypatch.setattr(notifications, "PATIENCE_S", 0.1)
    endpoint[1].clear()
    assert cli.train().code == 0
    wait_for(lambda: endpoint[0])
    monkeypatch.setenv("NANOCHAT_NOTIFY_URL", f"http://127.0.0.1:{free_port()}/my-secret-topic")
    result = cli.train(run_name="other")
    assert result.code == 0 and "my-secret-topic" not in result.err + result.out
    assert not any(b"my-secret-topic" in path.read_bytes() for path in home.rglob("*.json*"))
    monkeypatch.setenv("NANOCHAT_NOTIFY_URL", "my-secret-topic")
    assert cli.train(run_name="third").refused("NANOCHAT_NOTIFY_URL")


@pytest.mark.slow
def test_a_stop_does_not_wait_behind_a_periodic_save(cli, s3):
    released = threading.Event()

    def holding_the_periodic_save(method, path):
        if "step0000002/optimizer" in path and method == "PUT":
            released.wait(100)

    s3.fault = holding_the_periodic_save
    try:
        with (
            after_each_step(lambda state: state.step == 3 and wait_for(lambda: s3.objects("0002/model"))),
            sigterm_after(3),
        ):
            assert cli.train(save_every=2).code == 75
        assert [event["step"] for event in cli.history().events("checkpoint")] == [3]
    finally:
        released.set()
    assert cli.train().json["weights_sha256"] == cli.train(run_name="unbroken").json["weights_sha256"]


def test_sync_watch_waits_for_a_bucket_that_the_job_has_yet_to_make(cli, s3, tracking):
    s3.fault = lambda method, path: 404 if path.startswith("/nanochat-") else None
    watcher = spawn(cli, "sync", "--watch", "--store", "s3")
    watcher.wait_for_output("Waiting for it")
    s3.heal()
    assert cli.train(store="s3").code == 0
    watcher.wait_for_output("tiny: finished")
