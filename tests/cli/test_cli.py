import json
import os
import pty
import subprocess
import sys
import tomllib

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

from helpers import ROOT, flags
from nanochat.cli.flags import read_settings
from nanochat.cli.main import build_parser
from nanochat.config import Execution, Experiment
from nanochat.device.runtime import peak_flops
from nanochat.errors import UserError
from nanochat.presets import PRESETS
from nanochat.train import claim
from nanochat.train.job import full_plan

D12 = {"depth": 12, "max_seq_len": 2048, "window_pattern": "SSSL", "data": "climbmix"}


def parse(*words):
    return read_settings(build_parser().parse_args(["train", *words]))


def test_flags_in_every_spelling():
    experiment, execution = parse(
        *("--preset", "h100_d12", "--max_seq_len=512", "--eval-tokens", "1e6", "--eval_every", "-1"),
        *("--compile", "--tracking", "False", "--upload_checkpoint", "1", "--run_name=a_b"),
    )
    assert (experiment.max_seq_len, experiment.eval_tokens, experiment.num_iterations) == (512, 10**6, 2205)
    assert (execution.compile, execution.tracking, execution.upload_checkpoint) == (True, False, True)
    assert (execution.eval_every, execution.run_name) == (-1, "a_b")


@given(
    st.sampled_from([*vars(Experiment()), *vars(Execution())]),
    st.text() | st.floats().map(str) | st.integers().map(str),
)
def test_any_value_is_taken_or_refused_with_a_message(name, value):
    try:
        experiment, execution = parse(f"--{name}={value}")
    except UserError as error:
        assert "--" in str(error)
    else:
        assert name in vars(experiment) | vars(execution)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"dept": 3}, "did you mean --depth"),
        ({"lr": 3}, "or --matrix-lr or"),
        ({"depth": 0}, "at least 1"),
        ({"matrix_lr": "nan"}, "finite"),
        ({"window_pattern": "SXL"}, "S and L"),
        ({"total_batch_size": 100}, "--total-batch-size 128"),
        ({"save_minutes": "often"}, "--save-minutes"),
        ({"compile": "maybe"}, "use 1 or 0"),
        ({"run_name": "../up"}, "cannot name a run"),
        ({"data": "[red]nowhere"}, "[red]nowhere"),
        ({"store": "~no-such-user/runs"}, "unknown user"),
        ({"store": "gs://bucket"}, "s3://BUCKET/PREFIX"),
        ({"store": "/dev/null/runs"}, "--store"),
    ],
)
def test_mistakes_get_one_message_and_leave_nothing(cli, home, settings, words):
    result = cli.train(**settings)
    assert result.refused(words) and words in json.loads(result.out)["error"] and len(result.err.splitlines()) == 1
    assert not (home / "runs").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("preset", ["h100_d12", "a100_dryrun"])
def test_a_gpu_preset_says_so_before_downloading(cli, home, preset):
    assert cli("train", "--preset", preset, "--tracking", "0").refused("GPU", "-P device=cpu")
    assert not (home / "downloads").exists()


def test_a_dry_run_projects_the_full_run(cli):
    result = cli.train(dry_run=1, price_per_hour=6)
    projection = result.json["projection"]
    assert projection["projected_minutes"] == pytest.approx(6 * result.json["step_s"] / 60)
    assert projection["projected_cost_usd"] == pytest.approx(projection["projected_minutes"] / 10)
    assert "a device batch of 2 fits" in result.err
    for rows in (1, 4):
        assert (
            cli.train(dry_run=1, run_name=None, device_batch_size=rows).json["projection"]["device_batch_size"] == rows
        )


def test_a_dry_run_projects_a_horizon_in_flops(cli, monkeypatch):
    plan = cli("plan", "--json", *flags(cli.settings | {"num_iterations": 1})).json
    flops = 600 * plan["flops_per_token"] * plan["total_batch_size"]
    estimated, real = [], claim.estimate_run
    monkeypatch.setattr(claim, "estimate_run", lambda *run: estimated.extend(run) or real(*run))
    result = cli.train(dry_run=1, target_flops=flops, num_iterations=None).json
    assert result["projection"]["projected_minutes"] == pytest.approx(10 * result["step_s"])
    assert estimated[0].eval_tokens == cli.settings["eval_tokens"]
    assert estimated[1].eval_every == cli.settings["eval_every"]


def test_a_dry_run_is_short_whatever_the_preset():
    assert parse("--preset", "h100_d12", "--dry-run")[0].num_iterations == 30
    assert parse("--dry-run", "--num-iterations", "5")[0].num_iterations == 5
    for horizon in ("--target-param-data-ratio=20", "--target-flops=1e19"):
        assert parse("--preset", "a100_dryrun", horizon)[0].num_iterations == 30


@pytest.mark.parametrize(
    ("words", "steps"),
    [
        ("--preset main", 250),
        ("--num-iterations 600", 600),
        ("", 2205),
        ("--preset a100_dryrun --target-param-data-ratio 21", 4410),
        ("--preset a100_dryrun --num-iterations 3", 2205),
    ],
)
def test_a_dry_run_projects_the_run_that_the_command_would_otherwise_make(words, steps):
    experiment, execution = parse("--dry-run", *words.split())
    assert full_plan(experiment, execution).num_iterations == steps


def test_a_horizon_that_the_user_gives_replaces_the_presets(cli):
    assert cli("plan", "--json", "--preset", "h100_d12", "--target-param-data-ratio", 21).json["num_iterations"] == 4410


def test_runs_and_show_while_training_and_after(cli):
    assert cli("runs", "--json").json["runs"] == []
    assert cli("show", "tiny").refused("no run named")
    process = cli.spawn_train(hold_at=2)
    assert cli.show()["status"] == "running" and cli.show()["tok_per_sec"] > 0
    process.terminate()
    assert process.exits_with(75) and "\x1b" not in process.output
    assert "interrupted" in cli("runs").out and "SIGTERM" in cli("show", "tiny").out


def test_a_terminal_gets_a_progress_bar(cli):
    ours, theirs = pty.openpty()
    command = [sys.executable, ROOT / "entrypoints/run.py", "train", *flags(cli.settings | {"num_iterations": 5000})]
    cli.spawn(*command, stdout=theirs, env=os.environ | {"TERM": "xterm"})
    os.close(theirs)
    with os.fdopen(ours, "rb") as screen:
        assert any("━".encode() in line and b"/5000" in line for line in screen)


@pytest.mark.parametrize(
    ("command", "absent"),
    [(["train", "--help"], ["torch", "mlflow"]), (["runs"], ["torch", "mlflow"]), (["train"], ["mlflow", "boto3"])],
)
def test_commands_need_only_what_they_use(cli, command, absent):
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); from nanochat.cli.main import run; run()"
    settings = flags(cli.settings) if command == ["train"] else []
    result = subprocess.run([sys.executable, "-c", script, *command, *settings], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_project_files_agree():
    pins = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert yaml.safe_load((ROOT / "conda.yaml").read_text())["dependencies"][-1]["pip"] == pins
    entry_points = yaml.safe_load((ROOT / "MLproject").read_text())["entry_points"]
    assert all(list(entry_points[preset]) == ["command"] for preset in PRESETS)  # a parameter would override its preset


@pytest.mark.parametrize(
    ("entry_point", "expected"),
    [
        ("main", {"data": "builtin", "device": "auto", "core_metric_every": -1}),
        ("h100_d12", D12 | {"num_iterations": 2205, "num_data_shards": 28, "eval_every": 250, "dry_run": False}),
        ("a100_dryrun", D12 | {"num_iterations": 30, "num_data_shards": 1, "dry_run": True}),
    ],
)
def test_each_entry_point_has_its_published_settings(entry_point, expected):
    command = yaml.safe_load((ROOT / "MLproject").read_text())["entry_points"][entry_point]["command"]
    experiment, execution = parse(*command.split()[4:])
    assert {name: (vars(experiment) | vars(execution))[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("card", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA L40S", 362),
        ("NVIDIA L40", None),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_peak_flops_are_known_or_absent(card, tflops):
    assert peak_flops(card) == (tflops and tflops * 1e12)
