"""A store that refuses, or a disk that is full, loses no work and passes no budget."""

import errno
import time
from concurrent.futures import wait
from types import SimpleNamespace

import pytest

from helpers import after_each_step, sigterm_after
from nanochat.stop import clock
from nanochat.store.storage import LocalStore
from nanochat.train import checkpointer


@pytest.fixture(autouse=True)
def impatient(monkeypatch, no_retries):
    monkeypatch.setattr(checkpointer, "HURRIED_PATIENCE_S", 0.5)


def refusing(status, requests=float("inf")):
    refused = []
    return lambda method, path: (refused.append(path) or status) if len(refused) < requests else None


@pytest.mark.slow
def test_a_budget_counts_what_the_store_never_heard_of(cli, s3):
    cli.settings |= {"price_per_hour": 3600, "max_dollars": 600}

    def outage(state):
        s3.fault = refusing(503)
        clock._offset += 250

    with after_each_step(outage):
        assert cli.train().code == 3
    s3.heal()
    assert cli.train().code == 3
    shown = cli.show()
    assert (len(shown["attempts"]), shown["status"], shown["step"]) == (1, "stopped", 3)
    assert shown["ledger"]["parts"]["checkpointing"]["seconds"] >= 0.5 and 750 < shown["cost_usd"] < 900
    assert cli.train(max_dollars=2000).json["attempts"][1]["from_step"] == 3


@pytest.mark.parametrize("status", [400, 403])
def test_a_passing_refusal_during_the_last_save_is_waited_out(cli, s3, status):
    with after_each_step(lambda state: state.step == 2 and setattr(s3, "fault", refusing(status, 3))), sigterm_after(2):
        assert cli.train().code == 75
    assert cli.show()["checkpoint_step"] == 2


@pytest.mark.slow
def test_credentials_that_stay_expired_stop_the_run_as_resumable(cli, s3):
    with after_each_step(lambda state: setattr(s3, "fault", refusing(403)) or time.sleep(0.05)):
        result = cli.train(num_iterations=1000, save_every=2, max_unsaved_minutes=0.005)
    assert result.code == 75
    s3.heal()
    with sigterm_after(*range(1000)):
        cli.train(num_iterations=1000)
    assert 2 <= cli.show()["attempts"][1]["from_step"] < 100


def test_a_disk_with_room_for_two_checkpoints_keeps_saving(cli, home, monkeypatch):
    size = next(cli.train(run_name="sizing") and cli.history("sizing").events("checkpoint"))["bytes"]

    def free_bytes(_):
        return 2.5 * size - sum(LocalStore(home).sizes("runs/tiny/checkpoints").values())

    monkeypatch.setattr(checkpointer, "free_bytes", free_bytes)
    write = LocalStore.write

    def write_if_it_fits(store, key, data, *check):
        if len(data) > free_bytes(None):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(store, key, data, *check)

    monkeypatch.setattr(LocalStore, "write", write_if_it_fits)
    assert cli.train(save_every=1).code == 0
    assert [event["step"] for event in cli.history().events("checkpoint")] == [1, 2, 3, 4, 5, 6]


def test_a_failed_save_leaves_no_partial_folder(cli, home, monkeypatch):
    write = LocalStore.write

    def full_from_step_4(store, key, data, *check):
        if "optimizer" in key and "step0000002" not in key:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(store, key, data, *check)

    monkeypatch.setattr(LocalStore, "write", full_from_step_4)
    result = cli.train(save_every=2)
    assert result.code == 1 and "No space left" in result.err
    assert [path.name[-1] for path in (home / "runs/tiny/checkpoints").iterdir()] == ["2"]


def test_one_failed_save_is_tried_again_however_long_ago_the_last_one_was(cli, monkeypatch):
    write, failed, ahead = LocalStore.write, [], [0]

    def fail_once(store, key, data, *check):
        if "optimizer" in key and not failed:
            failed.append(key)
            raise OSError(errno.EIO, "Input/output error")
        write(store, key, data, *check)

    def start_and_wait(writer, *arguments, start=checkpointer.CheckpointWriter.start):
        start(writer, *arguments)
        wait([writer._writing])

    monkeypatch.setattr(LocalStore, "write", fail_once)
    monkeypatch.setattr(checkpointer.CheckpointWriter, "start", start_and_wait)
    later = SimpleNamespace(monotonic=lambda: time.monotonic() + ahead[0], perf_counter=time.perf_counter)
    monkeypatch.setattr(checkpointer, "time", later)
    with after_each_step(lambda state: ahead.__setitem__(0, 600 * min(state.step, 5))):
        assert cli.train(save_every=4, save_minutes=-1).code == 0
    assert "step0000004" in failed[0] and [event["step"] for event in cli.history().events("checkpoint")] == [5, 6]
