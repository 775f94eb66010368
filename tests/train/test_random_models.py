"""Dropout, stochastic depth and noise are ordinary edits: off in evaluation, and exact through a resume."""

import random

import pytest
import torch
import torch.nn.functional as F

import nanochat
from helpers import sigterm_after
from nanochat.model.gpt import Block

EDITS = {
    "dropout": lambda block, y, x: F.dropout(y, 0.3, block.training),
    "stochastic depth": lambda block, y, x: x + 0 * y if block.training and random.random() < 0.4 else y,
}


@pytest.fixture
def edit(monkeypatch):
    def apply(change, real=Block.forward):
        monkeypatch.setattr(Block, "forward", lambda self, x, *rest: change(self, real(self, x, *rest), x))

    return apply


@pytest.mark.parametrize(
    ("name", "compile"), [("dropout", 0), ("stochastic depth", 0), pytest.param("dropout", 1, marks=pytest.mark.slow)]
)
def test_it_trains_with_its_random_numbers_resumes_exactly_and_is_scored_without_them(cli, edit, name, compile):
    plain = cli.train(run_name="plain").json
    edit(EDITS[name])
    cli.settings |= {"compile": compile}
    whole = cli.train(run_name="whole").json
    first_scores = [next(cli.history(each).events("eval"))["val_bpb"] for each in ("plain", "whole")]
    assert whole["weights_sha256"] != plain["weights_sha256"] and first_scores[0] == pytest.approx(first_scores[1])
    with sigterm_after(2):
        assert cli.train().code == 75
    assert cli.train().json["weights_sha256"] == whole["weights_sha256"]
    score = cli("eval", "--model", "whole", "--what", "bpb", "--tracking", 0, "--dtype", "float32", "--json").json
    assert score["val_bpb"] == pytest.approx(whole["val_bpb"], abs=1e-5) and score["code_matches"]
    loaded = nanochat.load("whole")
    assert loaded.score("tea at noon") == loaded.score("tea at noon")


def test_no_two_passes_steps_or_seeds_draw_the_same_numbers(cli, edit):
    drawn = []
    edit(lambda block, y, x: (block.training and not y.is_meta and drawn.append(torch.rand(()).item())) or y)
    for seed in (0, 1):
        cli.train(seed=seed, run_name=f"seed{seed}", num_iterations=2)
    assert len(set(drawn)) == len(drawn) == 2 * 2 * 2 * 2  # seeds, steps, passes, layers


def test_a_model_that_draws_in_evaluation_too_is_refused(cli, edit):
    edit(lambda block, y, x: F.dropout(y, 0.1))
    assert cli.train().refused("self.training")
