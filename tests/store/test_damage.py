"""Damage stays where it is, and saved work is never dropped or mislabelled in silence."""

import json
import re
import shutil
from random import Random

import pytest

from helpers import after_each_step, in_step, sigterm_after
from nanochat.store.journal import redact


@pytest.fixture
def stored(cli, home, made_once):
    """A run with two attempts and two checkpoints, stopped at step 4, beside a finished one."""
    cli.settings |= {"price_per_hour": 3600, "save_every": 2}

    def make():
        cli.train(run_name="unbroken")
        for step in (2, 4):
            with sigterm_after(step):
                assert cli.train().code == 75
        assert cli("reprice", "tiny", "--attempt", 1, "--price-per-hour", 1800).code == 0

    made_once("two-attempts", make)
    cli.expected = cli.show("unbroken")["weights_sha256"]
    return home / "runs/tiny"


def edit(path, old, new):
    text = path.read_text()
    assert re.search(old, text)
    path.write_text(re.sub(old, new, text, count=1))


def as_released(journal):
    journal.write_text(re.sub(r', "n": \d+, "crc": "\w+"', "", journal.read_text()))
    return journal


@pytest.mark.slow
def test_any_one_file_can_be_deleted_cut_or_changed(cli, stored, tmp_path):
    whole = shutil.copytree(stored, tmp_path / "whole")
    names = sorted(path.relative_to(whole) for path in whole.rglob("*") if path.is_file())

    random = Random(0)
    for how in ["delete", "cut", *["change"] * 4]:
        for name in names:
            shutil.rmtree(stored)
            path = shutil.copytree(whole, stored) / name
            data = bytearray(path.read_bytes())
            at = random.randrange(len(data))
            data[at] ^= random.choice([1, 2, 16, 128])
            path.unlink() if how == "delete" else path.write_bytes(data[:at] if how == "cut" else data)
            listed, shown, trained = cli("runs", "--json"), cli("show", "tiny"), cli.train()
            assert "unbroken" in [run["name"] for run in listed.json["runs"]], (name, how)
            assert shown.code == 0 or shown.refused(name.name), (name, how)
            assert trained.refused("Restore") if trained.code else trained.json["weights_sha256"] == cli.expected


def test_without_manifests_nothing_is_trained_and_nothing_deleted(cli, stored):
    for path in stored.glob("checkpoints/*/manifest.json"):
        path.unlink()
    before = sorted(stored.rglob("*"))
    assert cli.train().refused("step 4 was saved", "manifest.json") and sorted(stored.rglob("*")) == before


def test_what_is_not_understood_is_not_pruned(cli, stored):
    older, newer = sorted(stored.glob("checkpoints/*"))
    (newer / "manifest.json").unlink()
    (older / "notes.txt").write_text("mine")
    result = cli.train(save_every=1)
    assert "steps since 2 are trained again" in result.err and result.json["weights_sha256"] == cli.expected
    assert (newer / "model.safetensors").exists() and (older / "model.safetensors").exists()


def test_a_lost_record_is_refused_and_a_checkpoints_copy_mends_it(cli, stored):
    (stored / "run.json").unlink()
    assert cli.train(seed=7).refused("run.json is missing", "meta.json")
    meta = json.loads(next(stored.glob("checkpoints/*/meta.json")).read_text())
    (stored / "run.json").write_text(json.dumps(meta["record"]))
    assert cli.train().json["weights_sha256"] == cli.expected


def test_another_runs_checkpoint_is_not_taken_for_this_ones(cli, stored, home):
    with sigterm_after(5):
        cli.train(run_name="other", seed=1)
    shutil.copytree(home / cli.show("other")["checkpoint"], stored / "checkpoints/attempt0002-step0000005")
    result = cli.train()
    assert "other settings (seed)" in result.err and result.json["weights_sha256"] == cli.expected


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize(("old", "new"), [('"training"', '"traininh"'), (r'("step", "time": )1', r"\g<1>9")])
def test_a_changed_letter_or_digit_is_reported_and_passed_over(cli, stored, old, new, released):
    cost, journal = cli.show()["cost_usd"], stored / "attempts/0002/journal-00000.jsonl"
    edit(as_released(journal) if released else journal, old, new)
    listed = cli("runs", "--json")
    assert "1 line(s) of the journal in attempts/0002" in listed.err
    assert listed.json["runs"][1]["cost_usd"] == pytest.approx(cost)
    assert cli("compare").code == cli("estimate").code == 0


def test_a_changed_price_or_an_empty_attempt_is_an_unknown_cost_and_still_resumes(cli, stored):
    edit(stored / "attempts/0002/attempt.json", "3600", "9600")
    (stored / "attempts/0001/attempt.json").write_bytes(b"")
    assert cli.show()["cost_usd"] is None and len(cli.show()["damage"]) == 2
    assert cli.train().json["weights_sha256"] == cli.expected


def test_a_finished_runs_lost_checkpoint_is_said(cli, stored, home):
    (home / cli.show("unbroken")["checkpoint"] / "model.safetensors").unlink()
    assert "final checkpoint" in cli.train(run_name="unbroken").err


def test_a_password_that_is_a_common_word_changes_no_record(cli, tracking, monkeypatch):
    for name, word in {"POSTGRES_PASSWORD": "training", "A_SECRET": "finished", "B_SECRET": "my-first"}.items():
        monkeypatch.setenv(name, word)
    result = cli.train(run_name="my-first-run", tracking=1, upload_checkpoint=1).json
    assert cli.show("my-first-run") == result and not result["damage"]
    assert len(tracking.list_artifacts(tracking.search_runs(["0"])[0].info.run_id, "checkpoint")) == 5


def test_a_journal_that_the_first_release_masked_opens(cli, stored, home):
    before, journal = cli.show("unbroken"), home / "runs/unbroken/attempts/0001/journal-00000.jsonl"
    journal.write_text(re.sub("training|finished|unbroken", "***", as_released(journal).read_text()))
    assert cli.show("unbroken") == before


def test_a_key_with_a_slash_in_a_stores_address_is_masked(cli):
    result = cli("runs", "--store", "s3://AKIAKEY:SEC/RET@bucket")
    assert result.refused("***@bucket") and "SEC" not in result.err and "RET" not in result.err
    assert redact("see https://host/a@b") == "see https://host/a@b"


def test_a_bug_after_a_stop_request_is_a_failure_whose_traceback_is_stored(cli, home, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_a_long_secret")

    def buggy(state):
        raise KeyError("hf_a_long_secret")

    with sigterm_after(1), after_each_step(buggy):
        assert cli.train().code == 1
    shown = cli("show", "tiny").out
    assert cli.show()["status"] == "failed" and "in buggy" in shown and "KeyError: '***'" in shown
    assert "long_secret" not in json.dumps(cli.history().attempts[0].events)


def test_another_ranks_traceback_is_stored_too(cli):
    assert cli.spawn_train(nproc=2, prelude=in_step(2, "1 / (1 - state.ranks.rank)")).exits_with(1)
    assert "ZeroDivisionError" in cli("show", "tiny").out
