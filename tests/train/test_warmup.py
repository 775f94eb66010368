"""Trials and compilation go on while the data is being prepared."""

import logging
import subprocess
import sys
import threading

import psutil
import pytest

from helpers import after_each_step, flags, wait_for
from nanochat.model.kernels import choice
from nanochat.train import warmup
from nanochat.train.job import Job


def data_waits_for(monkeypatch, condition):
    real = Job.load_data
    monkeypatch.setattr(Job, "load_data", lambda *arguments: wait_for(condition) and real(*arguments))


def test_trials_and_compilation_do_not_wait_for_the_data(cli, home, interpreter, inline_trials, monkeypatch):
    rehearsed = threading.Event()
    monkeypatch.setattr(choice, "FUSIONS", {"mlp": choice.FUSIONS["mlp"]})
    monkeypatch.setattr("torch.compile", lambda function, **options: function)
    monkeypatch.setattr(warmup, "rehearse", lambda *arguments: rehearsed.set())
    data_waits_for(monkeypatch, lambda: list(home.glob("compiled/*/trials/*.json")) and rehearsed.is_set())
    assert cli.train(compile=1, num_iterations=1).json["attempts"][0]["runtime"]["kernels"] == "mlp"


def test_a_program_that_calls_main_exits_cleanly_after_its_data_is_refused(cli, home):
    assert cli.prepare().code == 0
    for manifest in home.glob("rows/*/*/manifest.json"):
        manifest.write_text('{"format": 99}')
    program = "import sys; from nanochat.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "train", *flags(cli.settings)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 2 and "Upgrade nanochat" in result.stderr.splitlines()[-1], result.stderr


@pytest.mark.slow
def test_training_compiles_nothing_that_the_worker_has(cli, home, monkeypatch):
    def built():
        return {path.name for path in home.glob("compiled/**/*.main.so")}

    by_the_worker, handler = set(), logging.Handler()
    handler.emit = lambda record: "compiled while" in record.getMessage() and by_the_worker.update(built())
    monkeypatch.setattr(warmup.log, "handlers", [handler])
    data_waits_for(monkeypatch, lambda: by_the_worker)
    result = cli.train(compile=1).json
    assert built() == by_the_worker
    assert result["val_bpb"] == pytest.approx(cli.train(run_name="eager").json["val_bpb"], abs=1e-4)


@pytest.mark.slow
def test_data_that_is_ready_cuts_the_workers_compiling_short_and_training_does_the_rest(cli, home, monkeypatch):
    children = []
    data_waits_for(monkeypatch, lambda: list(home.glob("compiled/**/*.main.cpp")))
    with after_each_step(lambda state: children.extend(psutil.Process().children())):
        result = cli.train(compile=1, aspect_ratio=24)
    assert "compiled while" not in result.err and result.json["status"] == "finished"
    assert not any("worker.serve" in " ".join(child.cmdline()) for child in children if child.is_running())


@pytest.mark.slow
def test_one_rank_makes_the_trials_for_all(cli, interpreter):
    cli.settings |= {"num_iterations": 3, "total_batch_size": 96}
    process = cli.spawn_train(nproc=2)
    assert process.exits_with(0)
    runtime = cli.show()["attempts"][0]["runtime"]
    assert runtime["kernels"] == ", ".join(choice.FUSIONS) and runtime["processes"] == 2
    assert cli.show()["loss"] == pytest.approx(cli.train(run_name="plain", kernels=0).json["loss"], abs=1e-4)
