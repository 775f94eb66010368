"""A run that is stuck stops billing, and says where it was."""

import os
import signal
import time

import pytest

from helpers import after_each_step, in_step
from nanochat.stop import clock

HANG = in_step(3, "time.sleep(3600)")
HANG_IN_C = in_step(3, "ctypes.CDLL(None).pthread_mutex_lock(m := bytes(64)); ctypes.CDLL(None).pthread_mutex_lock(m)")
HANG_WITH_THE_GIL = HANG_IN_C.replace("CDLL", "PyDLL")
QUICK = "from nanochat.train.callbacks import watchdog as w; w.STOPPING_S = 1; w.TRAINING_S = 2; w.LAST_WORDS_S = 3\n"


def last_attempt(cli):
    return cli.show()["attempts"][-1]


@pytest.mark.slow
def test_a_stalled_step_is_resumable_twice_and_then_fails_for_good(cli):
    for code, status in ((75, "interrupted"), (75, "interrupted"), (1, "failed")):
        first = status == "interrupted" and not cli.history()
        process = cli.spawn_train(prelude=QUICK + HANG, save_every=2, stall_seconds="auto" if first else 6)
        assert process.exits_with(code) and "watchdog" in process.output
        assert (last_attempt(cli)["status"], cli.show()["checkpoint_step"]) == (status, 2)
    shown = cli("show", "tiny").out
    assert "3 stalls in a row" in " ".join(shown.split()) and "MainThread" in shown and "in train_step" in shown
    assert cli.train().json["weights_sha256"] == cli.train(run_name="unbroken").json["weights_sha256"]


def test_native_code_that_holds_pythons_lock_is_ended_too(cli):
    process = cli.spawn_train(prelude=QUICK + HANG_WITH_THE_GIL, stall_seconds=3)
    assert process.exits_with(1) and "in train_step" in process.output


def test_a_suspended_process_has_not_stalled(cli):
    process = cli.spawn_train(hold_at=2, stall_seconds=4)
    os.killpg(process.pid, signal.SIGSTOP)
    time.sleep(4.5)
    process.release()
    os.killpg(process.pid, signal.SIGCONT)
    assert process.exits_with(0)


@pytest.mark.parametrize("hang", [HANG, HANG_IN_C], ids=["in Python", "in C"])
def test_sigterm_and_the_budget_hold_during_a_hang(cli, hang):
    cli.settings |= {"stall_seconds": 0, "price_per_hour": 3600}
    process = cli.spawn_train(prelude=QUICK + hang)
    process.wait_for_output("in the step")
    process.terminate()
    assert process.exits_with(75) and last_attempt(cli)["reason"].startswith("SIGTERM")
    hours_later = in_step(2, "from nanochat.stop import clock; clock._offset += 999; time.sleep(3600)")
    assert cli.spawn_train(prelude=QUICK + hours_later, max_dollars=900).exits_with(3)
    assert cli.show()["status"] == "stopped" and cli.show()["cost_usd"] > 999


def test_a_second_ctrl_c_ends_a_process_that_is_stuck(cli):
    process = cli.spawn_train(prelude=HANG_IN_C, stall_seconds=0)
    process.wait_for_output("in the step")
    for _ in range(2):
        time.sleep(0.3)  # two signals that are pending together count as one
        os.killpg(process.pid, signal.SIGINT)
    assert process.exits_with(75) and cli.show()["status"] == "interrupted"
    assert "train_step" in (last_attempt(cli)["traceback"] or process.output)


def test_a_dripping_save_ends_the_attempt_and_its_checkpoint_resumes_from_the_disk(cli, s3):
    s3.fault = lambda method, path: "drip" if "optimizer" in path else None
    process = cli.spawn_train(prelude=QUICK, save_every=2)
    assert process.exits_with(75) and "no progress" in last_attempt(cli)["reason"]
    s3.heal()
    assert cli.train().json["attempts"][1]["from_step"] == 2


@pytest.mark.slow
def test_a_hung_rank_ends_the_others(cli):
    prelude = QUICK + "from nanochat.device import processes; processes.GRACE_S = 1\n"
    process = cli.spawn_train(prelude=prelude + in_step(3, "time.sleep(3600 * state.ranks.rank)"), nproc=2)
    assert process.exits_with(75) and "all_reduce" in last_attempt(cli)["traceback"]


@pytest.mark.parametrize("jump", [-3600, 3600])
def test_a_jump_of_the_clock_changes_neither_the_bill_nor_the_budget(cli, monkeypatch, jump):
    real, began = time.time, time.monotonic()
    monkeypatch.setattr(clock, "_offset", clock._offset)
    with after_each_step(lambda state: monkeypatch.setattr(time, "time", lambda: real() + jump) or time.sleep(0.1)):
        result = cli.train(price_per_hour=3600, max_dollars=600).json
    assert 0.6 < result["cost_usd"] < time.monotonic() - began


def test_a_store_that_drips_from_the_first_request_ends_the_command(cli, s3):
    s3.fault = lambda method, path: "drip"
    assert cli.spawn_train(prelude=QUICK, stall_seconds=1).exits_with(75)
