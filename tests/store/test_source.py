"""A run keeps its source, and notices a change in its mathematics."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch.nn.functional as F

from checkouts import forget_the_source
from helpers import ROOT, after_each_step, flags, sigterm_after
from nanochat.model import gpt, loss
from nanochat.store import provenance
from nanochat.store.source import own_source, training_source_sha256

GPT = "nanochat/model/gpt.py"
ACTIVATION = "return self.down(F.relu(self.up(h)).square())"


def run_in(folder, *words):
    command = [sys.executable, "-m", "nanochat", *map(str, words), "--json"]
    done = subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": "."}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
def test_a_reverted_edit_is_restored_and_reproduces_its_val_bpb(cli, checkout, tracking):
    checkout.edit("nanochat/model/loss.py", "SOFT_CAP = 15.0", "SOFT_CAP = 0.1")
    for stray in ("nanochat/.env", "nanochat/keys.txt", "nanochat/my_keys.py"):
        (checkout / stray).write_text("KEY = 'hunter2hunter2'")
    trained = run_in(checkout, "train", *flags(cli.settings))
    subprocess.run(["git", "checkout", "-q", "."], cwd=checkout, check=True)
    scoring = ("eval", "--model", "tiny", "--what", "bpb", "--dtype", "float32", "--tracking", 0)
    wrong = cli(*scoring, "--json", "--mix-code")
    assert wrong.json["val_bpb"] != pytest.approx(trained["val_bpb"], abs=1e-5) and not cli.history().evaluations
    assert "-SOFT_CAP = 0.1\n+SOFT_CAP = 15.0\n" in cli("code", "tiny", "--diff").out
    assert cli("code", "tiny", "--out", "restored", "--json").json["changed"] == ["nanochat/model/loss.py"]
    assert not any(b"hunter2hunter2" in path.read_bytes() for path in Path("restored").rglob("*.*"))
    assert run_in("restored", *scoring)["val_bpb"] == pytest.approx(trained["val_bpb"], abs=1e-6)
    assert cli("code", "tiny", "--out", "restored").refused("not empty")
    cli.train(run_name="plain")
    assert cli("code", "plain", "--diff", "tiny", "--json").json["diff"].count("\n+SOFT_CAP = 0.1") == 1
    row_id = next(each["mlflow_run_id"] for each in cli("sync", "--json").json["runs"] if each["name"] == "tiny")
    patch = tracking.download_artifacts(row_id, "code/uncommitted.diff", ".")
    subprocess.run(["git", "apply", Path(patch).absolute()], cwd=checkout, check=True)
    assert "SOFT_CAP = 0.1" in (checkout / "nanochat/model/loss.py").read_text()


def test_an_edit_during_a_run_is_not_taken_for_its_code(cli, checkout):
    with after_each_step(lambda state: (checkout / GPT).write_text("edited meanwhile")):
        cli.train()
    forget_the_source()
    assert cli("code", "tiny", "--out", "restored", "--json").json["changed"] == [GPT]
    assert Path("restored", GPT).read_bytes() == (ROOT / GPT).read_bytes()


@pytest.mark.parametrize(
    ("name", "old", "new", "counts"),
    [
        ("nanochat/chat/server.py", "import ", "import os, ", False),
        ("nanochat/train/meter.py", "LOW_MFU = 0.30", "LOW_MFU = 0.2", False),
        (GPT, ACTIVATION, f'"""A docstring."""\n\n        {ACTIVATION}  # a comment', False),
        (
            GPT,
            ACTIVATION,
            f"if h.ndim:\n            print(h.shape)\n        diagnose('h', h)\n        {ACTIVATION}",
            False,
        ),
        ("nanochat/train/trainer.py", "state = self.state\n", "state = self.state\n        log.info('step')\n", False),
        (GPT, ".square()", ".abs()", True),
        ("nanochat/model/loss.py", "15.0", "30.0", True),
        ("nanochat/optim.py", "NORMUON_BETA = 0.9", "NORMUON_BETA = 0.8", True),
        ("nanochat/data/loader.py", "(step + 1) *", "(step + 2) *", True),
    ],
)
def test_only_code_that_can_change_the_weights_counts(name, old, new, counts):
    edited = own_source() | {name: own_source().get(name, b"").replace(old.encode(), new.encode(), 1)}
    assert edited != own_source()
    assert (training_source_sha256(edited) != provenance.training_sha256()) == counts


def test_a_comment_keeps_the_derived_name_and_the_group(cli, checkout):
    first = cli.train(run_name=None).json
    checkout.edit(GPT, ACTIVATION, f"{ACTIVATION}  # a comment")
    assert cli.train(run_name=None).json["name"] == first["name"]
    cli.train(seed=1)
    assert len(cli("compare", "--json").json["groups"]) == 1
    checkout.edit(GPT, "QK_SCALE = 1.2", "QK_SCALE = 1.3")
    cli.train(run_name="third", seed=2)
    assert [len(cli("compare", "--json", *more).json["groups"]) for more in ([], ["--ignore", "code"])] == [2, 1]


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (loss, "SOFT_CAP", 30.0),
        (gpt, "QK_SCALE", 1.0),
        (gpt.MLP, "forward", lambda mlp, h: mlp.down(F.gelu(mlp.up(h)))),
        (gpt.ModelConfig, "short_window", 20),
    ],
)
def test_a_change_in_the_models_results_is_noticed(cli, interrupted, monkeypatch, owner, name, value):
    monkeypatch.setattr(owner, name, value)
    assert cli("chat", "--model", "tiny", "--prompt", "a").refused("mathematics have changed", "--stored-code")
    assert cli("export", "out", "--model", "tiny").refused("not upstream's")


def test_another_precision_is_no_change_in_the_model(cli, monkeypatch):
    cli.settings |= {"matrix_lr": 0.5, "dtype": "bfloat16"}
    with sigterm_after(4):
        cli.train()
    scoring = ("eval", "--model", "tiny", "--what", "bpb", "--tracking", 0, "--json")
    with monkeypatch.context() as patch:
        patch.setattr(loss, "SOFT_CAP", 30.0)
        assert cli(*scoring).refused("mathematics have changed") and not cli.history().evaluations
        assert cli.train().code == 2
    assert cli(*scoring, "--dtype", "float32").json["code_matches"] and cli.train().code == 0


def test_a_model_that_was_trained_with_an_edit_is_not_exported_to_upstream(cli, monkeypatch):
    monkeypatch.setattr(gpt, "VALUE_GATE_CHANNELS", 8)
    cli.train()
    assert cli("export", "out", "--model", "tiny").refused("not upstream's") and not Path("out").exists()


def test_damaged_or_planted_source_is_not_written(cli, home, finished):
    (stored,) = (home / "runs/tiny/source").iterdir()
    with zipfile.ZipFile(stored, "a") as archive:
        archive.writestr("nanochat/../../outside.py", "")
    assert cli("code", "tiny", "--out", "in/side").code == 0 and not list(Path().rglob("outside.py"))
    with zipfile.ZipFile(stored, "a") as archive:
        archive.writestr("nanochat/planted.py", "")
    assert cli("code", "tiny", "--out", "other").refused("damaged")
    stored.write_bytes(stored.read_bytes()[:1000])
    assert cli("code", "tiny", "--out", "other").refused("damaged")
    stored.unlink()
    assert cli("code", "tiny").refused("has no source")
