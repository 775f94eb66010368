"""The fit of val_bpb to size and tokens, and what a change is worth."""

import shlex
from pathlib import Path

import numpy as np
import pytest

from helpers import flags, shared
from nanochat.results.scaling import COVERAGE, Unsupported, fit
from nanochat.results.verdict import Outcome, multiplier
from nanochat.study.fit import _settings_of


def a_law(rng):
    floor, (a, b), (alpha, beta) = rng.uniform(0.4, 0.7), rng.uniform(0.1, 0.3, 2), rng.uniform(0.2, 0.7, 2)
    return lambda size, tokens: floor + a * (size / 1e7) ** -alpha + b * (tokens / 1e8) ** -beta


def ladder(law, sizes, rng, noise=0.002):
    return [(size, tokens, law(size, tokens) + rng.normal(0, noise)) for size in sizes for tokens in (1e8, 2e8, 4e8)]


@pytest.mark.parametrize("sizes", [(1e7, 3e7), (1e7, 2e7, 4e7)])
def test_the_range_covers_a_new_run_about_as_often_as_it_claims(sizes):
    rng, covered = np.random.default_rng(0), []
    for _ in range(100):
        law = a_law(rng)
        fitted = fit(ladder(law, sizes, rng))
        for point in ((sizes[-1], 8e8), (2 * sizes[-1], 4e8), (1.5e7, 3e8)):
            low, _, high = fitted.predict(*point)
            covered.append(low <= law(*point) + rng.normal(0, 0.002) <= high)
    print(f"covered {np.mean(covered):.1%}")
    assert np.mean(covered) == pytest.approx(COVERAGE, abs=0.06)


def test_the_range_widens_away_from_the_runs():
    fitted = fit(ladder(a_law(rng := np.random.default_rng(1)), (1e7, 3e7), rng))
    for far in (lambda k: (3e7, 2e8 * k), lambda k: (3e7 * k, 2e8)):
        widths = [np.ptp(fitted.predict(*far(times))) for times in (1, 4, 16)]
        assert widths == sorted(widths) and widths[2] > 1.5 * widths[0]


def test_runs_that_cannot_support_a_fit_are_declined():
    law = a_law(rng := np.random.default_rng(1))
    one_ratio = [(size, 10 * size, law(size, 10 * size)) for size in np.geomspace(1e7, 1e8, 6)]
    for points in (ladder(law, [1e7], rng) * 3, one_ratio, ladder(lambda size, tokens: 1.0, (1e7, 3e7), rng)):
        with pytest.raises(Unsupported):
            fit(points)


def test_the_multipliers_interval_covers_a_known_gain():
    rng, covered = np.random.default_rng(0), []

    def outcome(tokens, gain=1.0, slowdown=1.0):
        seconds = list(tokens * slowdown * rng.lognormal(0, 0.02, 3))
        val_bpb = 1 - 0.05 * np.log(tokens * gain) + rng.normal(0, 0.002, 3)
        return Outcome(list(val_bpb), {"compute": [tokens], "time": seconds, "money": []})

    for _ in range(200):
        found = multiplier([outcome(tokens) for tokens in (1, 2, 4)], outcome(1, gain=1.6, slowdown=1.25))
        covered += [found[key]["low"] < true < found[key]["high"] for key, true in (("compute", 1.6), ("time", 1.28))]
    assert np.mean(covered) == pytest.approx(0.95, abs=0.04) and found["money"] is None
    assert multiplier([outcome(1), outcome(2)], outcome(1, gain=50))["compute"] is None


def test_a_ladders_shards_do_not_limit_the_longer_runs_that_it_suggests():
    run = {"attempts": [], "experiment": {"data": "climbmix", "num_data_shards": 28}}
    assert [_settings_of(run, given)[0].num_data_shards for given in ({}, {"num_data_shards": 5})] == [-1, 5]
    assert _settings_of(run | {"experiment": {"data": "mine", "num_data_shards": 2}}, {})[0].num_data_shards == 2


def train_ladder(cli, depths, horizons):
    for depth in depths:
        for steps in horizons:
            assert cli.train(run_name=f"ladder-{depth}-{steps}", depth=depth, num_iterations=steps).code == 0


@pytest.mark.slow
def test_a_fit_names_the_runs_to_add_and_then_a_command_that_reaches_the_target(cli):
    cli.settings |= {"price_per_hour": 1, "eval_every": 1000, "device_batch_size": 4, "unembedding_lr": 0.1}
    cli.settings |= {"aspect_ratio": 32}  # for a depth of 1: three layers diverge after so short a warm-up
    train_ladder(cli, [2], [8, 16, 32])
    declined = cli("estimate", "--fit", "ladder-*")
    assert declined.refused("2 depths", "nanochat sweep --name ladder-more3 --vary depth=2,3")
    train_ladder(cli, [1], [8, 16, 32])
    cli.train(run_name="ladder-odd", matrix_lr=0.1), cli.train(run_name="ladder-again", num_iterations=8)
    known = cli.show("ladder-2-16")["val_bpb"]
    result = cli("estimate", "--fit", "ladder-*", "--depth", 2, "--num-iterations", 16, "--json").json
    assert result["predicted_range"][0] < known < result["predicted_range"][1]
    assert result["fit"]["left_out"] == {
        "ladder-odd": "it differs from the others in matrix_lr",
        "ladder-again": "it repeats ladder-2-8",
    }
    assert cli("estimate", "--fit", "ladder-*", "--data", "climbmix").refused("another --data")
    assert cli("estimate", "--fit", "ladder-*", "--matrix-lr", 0.5).refused("another --matrix-lr")
    aiming = ("estimate", "--fit", "ladder-*", "--target-bpb", known - 0.05)
    best = cli(*aiming, "--plot", "fit.png", "--json").json["recommended"]
    assert best["command"] in cli(*aiming).out and Path("fit.png").stat().st_size
    trained = cli(*shlex.split(best["command"])[1:], "--tracking", 0, "--report", 0, "--json").json
    assert best["predicted_range"][0] < trained["val_bpb"] < best["predicted_range"][1]
    assert cli("estimate", "--fit", "ladder-*", "--target-bpb", 0.01).refused("too far beyond")
    cli.train(run_name="faster", num_iterations=16, unembedding_lr=0.15)
    groups = cli("compare", "ladder-2-*", "faster", "--json").json["groups"]
    (faster,) = [group for group in groups if group["multiplier"]]
    assert (len(groups), faster["runs"], faster["tokens"]) == (4, ["faster"], 16 * 128)
    assert faster["multiplier"]["compute"]["value"] > 1
    cli.train(run_name="branch", num_iterations=16, **{"from": "ladder-2-8"})
    groups = cli("compare", "ladder-2-*", "branch", "--json").json["groups"]
    assert [group["multiplier"] for group in groups] == [None] * 4
    assert "the baseline needs" in cli("compare", "ladder-2-*", "faster").out


@pytest.mark.slow
def test_the_commands_from_a_ladder_of_equal_compute_can_be_run(cli):
    cli.settings |= {"price_per_hour": 1, "eval_every": 1000, "device_batch_size": 4, "unembedding_lr": 0.1}
    cli.settings |= {"aspect_ratio": 32, "num_iterations": None}
    for depth in (2, 1):
        for flops in (6e8, 12e8, 24e8):
            reached = cli.train(run_name=f"ladder-{depth}-{flops:.0f}", depth=depth, target_flops=flops).json["val_bpb"]
        if depth == 2:
            more = cli("estimate", "--fit", "ladder-*").err.partition("Add runs with: nanochat ")[2]
            assert cli(*shlex.split(more), "--check").code == 0
    best = cli("estimate", "--fit", "ladder-*", "--target-bpb", reached, "--json").json["recommended"]
    trained = cli(*shlex.split(best["command"])[1:], "--tracking", 0, "--report", 0, "--json").json
    assert trained["num_iterations"] == best["num_iterations"]


@pytest.mark.slow
def test_a_real_ladder_predicts_a_run_of_twice_the_compute_and_reaches_a_target(cli, capsys):
    cli.settings |= {"data": shared("wikipedia"), "vocab_size": 2048, "aspect_ratio": 32, "head_dim": 32}
    cli.settings |= {"max_seq_len": 128, "total_batch_size": 2048, "device_batch_size": 16, "warmup_steps": None}
    cli.settings |= {"eval_tokens": 2**17, "eval_every": 10000, "price_per_hour": 1, "compile": 0}
    train_ladder(cli, [2, 3], [200, 400, 800])
    larger = {"depth": 3, "num_iterations": 1600}
    predicted = cli("estimate", "--fit", "ladder-*", *flags(larger), "--json").json
    reached = cli.train(run_name="held-out", **larger).json["val_bpb"]
    target = cli.show("ladder-3-800")["val_bpb"] - 0.02
    best = cli("estimate", "--fit", "ladder-*", "--target-bpb", target, "--json").json["recommended"]
    trained = cli(*shlex.split(best["command"])[1:], "--tracking", 0, "--json").json["val_bpb"]
    with capsys.disabled():
        print(f"\nheld out: {reached}, for {predicted['predicted_val_bpb']} in {predicted['predicted_range']}")
        print(f"target {target}: {trained}, in {best['predicted_range']}, by {best['command']}")
    for value, of in ((reached, predicted), (trained, best)):
        assert of["predicted_range"][0] < value < of["predicted_range"][1]
    assert trained == pytest.approx(target, rel=0.02)
