"""Dropout, stochastic depth and noise are ordinary edits: off in evaluation, and exact through a resume."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import nanochat
from chats import tuning
from checkouts import in_checkout
from helpers import after_each_step, flags, sigterm_after
from models import lively_model
from nanochat.errors import UserError
from nanochat.model.gpt import Block
from nanochat.train.randomness import require_steady_evaluation

EDITS = {
    "dropout": lambda block, y, x: F.dropout(y, 0.3, block.training),
    "stochastic depth": lambda block, y, x: (
        x + 0 * y if block.training and random.random() < np.random.uniform(0.2, 0.6) else y
    ),
}
FIXED_PARTS = """
def with_parts(self, config, layer, real=Block.__init__):
    real(self, config, layer)
    self.register_buffer("noise", torch.randn(config.width), persistent=False)
    self.gain = random.random() + np.random.rand()

Block.__init__ = with_parts
Block.forward = lambda self, *given, real=Block.forward: real(self, *given) + self.gain * self.noise
"""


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


@pytest.mark.parametrize(
    "change",
    [
        lambda block, y, x: y + 0 * random.random(),  # as in a branch that is still silent
        lambda block, y, x: y + 0 * np.random.normal(),
        lambda block, y, x: y + np.random.default_rng().uniform(-1, 1),
    ],
)
def test_so_is_one_that_draws_from_any_other_generator(edit, change):
    edit(change)
    with pytest.raises(UserError, match="evaluation"):
        require_steady_evaluation(lively_model().eval())


@pytest.mark.slow
def test_a_model_with_fixed_random_parts_has_the_same_ones_wherever_it_is_built(cli, checkout, monkeypatch):
    checkout.edit("nanochat/model/gpt.py", "class GPT(", f"import random, numpy as np\n{FIXED_PARTS}\n\nclass GPT(")
    monkeypatch.setattr(Block, "__init__", Block.__init__)  # so that they are put back
    monkeypatch.setattr(Block, "forward", Block.forward)
    exec(FIXED_PARTS, {"Block": Block, "torch": torch, "random": random, "np": np})
    cli.settings |= {"seed": 2**40 + 5}
    whole = cli.train(run_name="whole").json
    with sigterm_after(2):
        cli.train()
    assert cli.train().json["weights_sha256"] == whole["weights_sha256"]
    score = cli("eval", "--model", "tiny", "--what", "bpb", "--tracking", 0, "--dtype", "float32", "--json").json
    assert score["val_bpb"] == pytest.approx(whole["val_bpb"], abs=1e-6)

    trained = [nanochat.load("tiny")._engine.model.blocks[0]]
    with after_each_step(lambda state: trained.append(state.model.blocks[0])):
        assert cli(*tuning(run_name="chat")).code == 0  # its own seed is another
        assert cli.train(run_name="branch", seed=None, num_iterations=1, **{"from": "chat"}).code == 0
    trained += [nanochat.load(name, stored_code=name == "chat")._engine.model.blocks[0] for name in ("chat", "branch")]
    assert len({(*block.noise.tolist(), block.gain) for block in trained}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["hf", "mlflow"])
def test_an_export_has_the_fixed_random_parts_that_were_trained(cli, checkout, layout):
    checkout.edit("nanochat/model/gpt.py", "class GPT(", f"import random, numpy as np\n{FIXED_PARTS}\n\nclass GPT(")
    in_checkout(checkout, "train", "--json", *flags(cli.settings | {"seed": 3}))
    export = "export", "--json", "--model", "tiny", "--format", layout
    assert in_checkout(checkout, *export, "own")[0]["logit_error"] < 1e-5
    assert cli(*export, "stored", "--stored-code").json["logit_error"] < 1e-5
