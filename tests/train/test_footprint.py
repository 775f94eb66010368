"""What cannot fit is refused first, with figures."""

import gzip
import re
import resource
import sys

import pytest

from corpora import write
from helpers import flags
from nanochat import footprint
from nanochat.config import Experiment
from nanochat.plan import make_plan

CAP = f"import resource, psutil; resource.setrlimit({resource.RLIMIT_DATA}, (4 * 2**30,) * 2)"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"depth": 256, "aspect_ratio": 64}, "GB of memory"),
        ({"max_seq_len": 2**20, "total_batch_size": 2**20, "eval_tokens": 2**20}, "--max-seq-len 2048 would fit"),
        ({"vocab_size": 2**20, "aspect_ratio": 512}, "GB of memory"),
        ({"num_iterations": "1e12"}, "GB of disk"),
        ({"eval_tokens": "1e15"}, "GB of disk"),
        ({"num_iterations": "auto", "target_flops": 1e300}, "GB of disk"),
    ],
    ids=str,
)
def test_oversized_settings_are_refused_under_a_memory_cap(cli, home, settings, words):
    process = cli.spawn_train(prelude=CAP, **settings)
    assert process.exits_with(2) and words in process.output and "Traceback" not in process.output
    assert not (home / "tokenizers").exists() and not (home / "runs").exists()


@pytest.mark.parametrize(
    ("name", "start", "unit"), [("a.jsonl.gz", b'{"a": [', b"[],"), ("a.csv.gz", b"text,b\n", b",")]
)
def test_a_record_of_millions_of_values_is_refused_under_a_memory_cap(cli, tmp_path, name, start, unit):
    data = write(tmp_path / name, gzip.compress(start) + gzip.compress(unit * 10**6) * 42)
    process = cli.spawn(sys.executable, "-m", "nanochat", "prepare", *flags(cli.settings | {"data": data}), prelude=CAP)
    assert process.exits_with(2) and "8,388,608 values" in process.output


def test_the_suggested_depth_fits_and_the_estimate_can_be_overruled(cli, monkeypatch):
    monkeypatch.setattr(footprint, "_host_memory", lambda: 2e7)
    depth = re.search(r"--depth (\d+) with", cli.train(depth=12).err)[1]
    assert cli.train(depth=depth, num_iterations=1).code == 0
    assert cli.train(run_name="anyway", depth=12, num_iterations=1, check_fit=0).code == 0
    assert cli.prepare(num_iterations="1e12").refused("GB of disk", "--check-fit 0")


def test_d12s_checkpoint_is_estimated_at_its_real_size():
    assert footprint.checkpoint_bytes(make_plan(Experiment())) == pytest.approx(2.04e9, rel=0.05)
