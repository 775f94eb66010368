"""What is read from a store is checked against its type."""

import json
import tarfile

import pytest

from helpers import ROOT
from nanochat.store.journal import format_events, parse_events
from nanochat.store.records import EVENT_FIELDS, sealed, unsealed
from tasks import write_bundle

STEP = {
    "type": "step",
    "time": 1,
    "step": 1,
    "loss": 2,
    "seconds": 1.0,
    "tok_per_sec": 9,
    "mfu": None,
    "peak_memory_gb": 1,
}


@pytest.mark.parametrize(
    "damage", [{"time": "noon"}, {"step": 1.5}, {"loss": None}, {"type": 3}, {"type": "end"}, {"reasons": {"a": 1}}]
)
def test_a_line_of_the_wrong_shape_is_passed_over(damage):
    newer = [STEP | {"a new key": []}, {"type": "a new type", "time": 2}]
    assert parse_events(format_events([STEP | damage, *newer])) == [(None, None), (1, newer[0]), (2, newer[1])]


def test_no_line_that_is_written_or_was_released_is_passed_over(cli, home, tmp_path):
    cli.train(sample_every=6, core_metric_every=6, eval_bundle=write_bundle(tmp_path / "bundle"), dry_run=1)
    for archive in ROOT.glob("tests/stored/*.tar.xz"):
        with tarfile.open(archive) as file:
            file.extractall(archive.name, filter="data")
    journals = b"".join(path.read_bytes() for path in tmp_path.rglob("journal-*.jsonl"))
    events = [event for _, event in parse_events(journals) if event]
    assert len(events) == len(journals.splitlines())
    assert {"runtime", "core", "samples", "projection"} <= {each["type"] for each in events} & set(EVENT_FIELDS)


@pytest.mark.parametrize(("change", "words"), [({"plan": 7}, "$.plan"), ({"format": None}, "it has no format")])
def test_a_record_of_the_wrong_shape_is_named(cli, home, finished, change, words):
    path = home / "runs/tiny/run.json"
    path.write_text(json.dumps(sealed(unsealed(json.loads(path.read_text())) | change)))
    assert cli("show", "tiny").refused("run.json", words)
    assert cli("runs", "--json").json["runs"] == []
