"""Several processes, over gloo."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from helpers import ROOT, flags, free_port, sigterm_after, wait_for
from metadata_server import metadata_server
from nanochat.device.ranks import Ranks
from tasks import write_bundle


@pytest.fixture
def cli(cli):
    cli.settings |= {"total_batch_size": 5 * 32}  # five rows do not divide between two
    return cli


def assert_same_to_rounding(cli, home, *names):
    first, second = (cli.show(name) for name in names)
    for file in ("model.safetensors", "optimizer.safetensors"):
        tensors = [load_file(home / each["checkpoint"] / file) for each in (first, second)]
        for each in tensors:  # at depth 2 it cannot affect the output, so Adam steers it by rounding noise alone
            each.pop("backout_lambda", None)
        torch.testing.assert_close(*tensors, atol=2e-3, rtol=2e-3)
    assert first["val_bpb"] == pytest.approx(second["val_bpb"], abs=1e-4)
    assert first["loss"] == pytest.approx(second["loss"], abs=1e-4)


def workers(launcher):
    return sorted(psutil.Process(launcher.pid).children(), key=lambda child: (child.create_time(), child.pid))


@given(st.integers(0, 50), st.integers(1, 9))
def test_shares_cover_everything_once_and_evenly(count, size):
    shares = [range(count)[Ranks(rank, size).share_of(count)] for rank in range(size)]
    assert [item for share in shares for item in share] == list(range(count))
    assert len(shares[0]) == max(map(len, shares)) <= min(map(len, shares)) + 1


def test_two_processes_match_one_in_training_and_evaluation(cli, home, tmp_path):
    cli.settings |= {"core_metric_every": 100, "eval_bundle": write_bundle(tmp_path / "bundle"), "sample_every": 100}
    launcher = cli.spawn_train(nproc=2)
    assert launcher.exits_with(0) and launcher.output.count("step 6  val_bpb") == 1
    alone = cli.train(run_name="alone").json
    assert_same_to_rounding(cli, home, "tiny", "alone")
    assert (cli.show()["core"], cli.show()["attempts"][0]["runtime"]["processes"]) == (alone["core"], 2)


@pytest.mark.slow
def test_a_run_moves_from_one_process_to_two_and_back(cli, home):
    cli.settings |= {"num_iterations": 12, "save_every": 1, "eval_every": 12}
    with sigterm_after(3):
        cli.train()
    stop_at_seven = (
        "from nanochat.train import trainer as p; import signal; real = p.train_step; "
        "p.train_step = lambda s, *a: (real(s, *a), s.step == 7 and s.ranks.rank and signal.raise_signal(15))[0]"
    )
    meeting = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    command = [sys.executable, "-m", "nanochat", "train", *flags(cli.settings)]
    ranks = [cli.spawn(*command, prelude=stop_at_seven, env=meeting | {"RANK": n, "LOCAL_RANK": n}) for n in "01"]
    assert all(rank.exits_with(75) for rank in ranks)
    assert [each["from_step"] for each in cli.train().json["attempts"]] == [0, 3, 7]
    cli.train(run_name="alone")
    assert_same_to_rounding(cli, home, "tiny", "alone")


@pytest.mark.slow
def test_two_nodes_stop_on_one_notice_and_resume_to_the_bits_of_torchrun(cli, s3, tmp_path):
    cli.settings |= {"dtype": "bfloat16", "notice_wait_seconds": 0}

    def nodes(hold_at=None, **second):
        together = cli.settings | {"nnodes": 2, "master_addr": f"127.0.0.1:{free_port()}"}
        return [
            cli.spawn(
                *(sys.executable, ROOT / "entrypoints/run.py", "train", *flags(together | own | {"node_rank": node})),
                env=os.environ | {"NANOCHAT_HOME": str(tmp_path / f"node{node}"), "NANOCHAT_METADATA_URL": vm.url},
                prelude=f"import helpers; helpers.hold_after({hold_at}, 'barrier')",
            )
            for node, own in enumerate([{}, second])
        ]

    with metadata_server() as vm:
        first = nodes(hold_at=3, cloud="gcp")
        first[0].wait_until(Path("barrier").exists)
        vm.preempted = True
        assert all(node.exits_with(75) for node in first)
        stopped = cli.show()
        assert stopped["step"] == stopped["checkpoint_step"] == 3 and "gcp" in stopped["attempts"][0]["reason"]
        assert all(node.exits_with(0) for node in nodes())
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    whole = cli.spawn(
        *torchrun,
        f"--master-port={free_port()}",
        "-m",
        "nanochat",
        "train",
        *flags(cli.settings | {"run_name": "whole"}),
    )
    assert whole.exits_with(0)
    assert cli.show()["weights_sha256"] == cli.show("whole")["weights_sha256"]


@pytest.mark.parametrize(
    ("victim", "number", "code", "status"),
    [
        ("launcher", signal.SIGTERM, 75, "interrupted"),
        ("launcher", signal.SIGKILL, -signal.SIGKILL, "interrupted"),
        (0, signal.SIGKILL, 1, "interrupted"),
        (1, signal.SIGKILL, 1, "failed"),
    ],
)
def test_a_signal_to_any_process_ends_them_all(cli, victim, number, code, status):
    # One row a step also leaves a rank with none.
    launcher = cli.spawn_train(hold_at=2, nproc=2, total_batch_size=32)
    ranks = workers(launcher)
    (launcher if victim == "launcher" else ranks[victim]).send_signal(number)
    assert launcher.exits_with(code) and "Traceback" not in launcher.output
    wait_for(lambda: not any(rank.is_running() and rank.status() != "zombie" for rank in ranks))
    assert cli.show()["status"] == status
    if victim == "launcher":
        assert cli.show()["checkpoint_step"] == cli.show()["step"]


def test_a_mistake_is_reported_once(cli):
    launcher = cli.spawn_train(nproc=2, vocab_size=30000)
    assert launcher.exits_with(2) and launcher.output.count("error:") == 1
    assert cli.train(nnodes=2).refused("--master-addr")
