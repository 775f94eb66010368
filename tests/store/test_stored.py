"""What an earlier version stored opens, resumes and gives the same numbers. The archives are never changed."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch

from helpers import ROOT, flags, logged_steps
from nanochat import checkpoint
from nanochat.data import corpus, rows, sources
from nanochat.store import run
from nanochat.store.storage import LocalStore
from nanochat.text import tokenizer
from nanochat.train.finetune import FinetuneJob

ARCHIVES = sorted(ROOT.glob("tests/stored/*.tar.xz"))
FORMATS = {"runs/*/run.json": run, "runs/*/checkpoints/*/manifest.json": checkpoint, "rows/*/*/manifest.json": rows}
FORMATS |= {"tokenizers/*/tokenizer.json": tokenizer, "surveys/*/manifest.json": corpus}
CACHES = ("tokenizers", "rows", "chat-rows", "surveys", "corpora")


def unpack(archive):
    """Its `home` becomes the test's."""
    with tarfile.open(archive) as file:
        file.extractall(filter="data")
    return json.loads(Path("expected.json").read_text())


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def expected(request):
    return unpack(request.param)


def cached_files(home):
    return {path: path.stat().st_mtime_ns for name in CACHES for path in (home / name).rglob("[!.]*") if path.is_file()}


def test_it_opens_in_every_view(cli, expected, tracking):
    shown = cli.show("stored")
    for key in ("status", "step", "val_bpb", "weights_sha256", "tok_per_sec", "wall_s", "cost_usd", "data"):
        assert shown[key] == expected["show"][key]
    assert [each["name"] for each in cli("runs", "--json").json["runs"]] == ["stored"]
    assert cli("code", "stored").refused("has no source") and shown["parent"] is None
    assert cli("report", "stored").code == cli("sync").code == 0
    (row,) = tracking.search_runs(["0"])
    assert logged_steps(tracking, row, "loss") == [1, 2, 3]
    assert row.data.metrics["cost_usd"] == pytest.approx(shown["cost_usd"], rel=1e-3)


def test_it_gives_its_recorded_logits_and_score(cli, expected, home):
    model = checkpoint.Checkpoint(LocalStore(home), expected["show"]["checkpoint"]).model()
    with torch.no_grad():
        logits = model.logits(model(torch.tensor([expected["tokens"]])))[0, -1]
    assert logits.tolist() == pytest.approx(expected["last_logits"], abs=1e-5)
    score = cli(*expected["score"], "--data", "text.jsonl", "--json").json
    assert score["val_bpb"] == pytest.approx(expected["val_bpb"], rel=1e-5) and score["code_matches"]


def test_it_can_be_branched_to_its_recorded_result(cli, expected):
    settings = expected["settings"] | {"run_name": "branch", "from": "stored@3"}
    branch = cli("train", "--json", *flags(settings)).json
    assert branch["val_bpb"] == pytest.approx(expected["final_val_bpb"], rel=1e-5)


@pytest.mark.parametrize("caches", ["kept", "lost"])
def test_it_resumes_and_fine_tunes_to_its_recorded_results(cli, expected, home, caches, monkeypatch):
    for name in CACHES if caches == "lost" else ():
        shutil.rmtree(home / name)
    with monkeypatch.context() as patch:  # as if that version had begun it
        patch.setattr(FinetuneJob, "as_stored", lambda job, *_: job.split_by_position())
        tuned = cli(*expected["sft"], "--json").json
    assert tuned["data"].items() >= expected["tuned"]["data"].items()
    assert tuned["val_bpb"] == pytest.approx(expected["tuned"]["val_bpb"], rel=1e-5)
    before = cached_files(home)
    resumed = cli("train", "--json", *flags(expected["settings"]))
    assert "Resuming from step 3" in resumed.err
    assert resumed.json["val_bpb"] == pytest.approx(expected["final_val_bpb"], rel=1e-5)
    assert (cached_files(home) == before) == (caches == "kept")


@pytest.mark.parametrize("packing", ["keep", "crop"])
def test_its_text_packs_to_the_same_rows_over_several_epochs(cli, expected, home, packing, monkeypatch):
    shutil.rmtree(home)
    monkeypatch.setattr(sources, "find_source", lambda *given, real=sources.find_source: real(*given).by_position())
    result = cli("prepare", "--json", *flags(expected["settings"] | {"packing": packing, "num_iterations": 2000}))
    assert result.json.items() >= expected[packing].items() and result.json["epochs"] > 1


@pytest.mark.parametrize("pattern", FORMATS)
def test_todays_formats_are_stored_and_a_newer_one_is_refused_untouched(cli, home, pattern):
    expected = unpack(ARCHIVES[-1])
    paths = list(home.glob(pattern))
    for path in paths:
        stored = json.loads(path.read_text())
        assert stored["format"] == FORMATS[pattern].FORMAT, "add an archive with tests/stored/make.py"
        path.write_text(json.dumps(stored | {"format": stored["format"] + 1}))
    assert cli("train", *flags(expected["settings"])).refused("Upgrade nanochat")
    assert paths and all(path.exists() for path in paths)
