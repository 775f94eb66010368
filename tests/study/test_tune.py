"""`tune`: the search, its pruning, and the confirmation of its winner."""

import json
import random
import shlex
from types import SimpleNamespace

import pytest

from helpers import flags
from nanochat.cli.flags import parse_settings
from nanochat.plan import make_plan
from nanochat.results.verdict import judge
from nanochat.store.run import Run
from nanochat.study import search
from nanochat.study.plan import Claim, Item, Plan, Search
from nanochat.study.progress import Progress


def tune(cli, *more):
    return cli("tune", "--name", "t", "--yes", "--json", *flags(cli.settings | {"run_name": None}), *more)


@pytest.mark.slow
def test_a_search_starts_from_the_present_settings_survives_a_bad_trial_confirms_and_resumes(cli, tracking):
    cli.settings |= {"tracking": 1, "price_per_hour": 1}
    space = "--search", "unembedding_lr=0.008,0.8;total_batch_size=128,100", "--confirm-seeds", 2
    result = tune(cli, *space).json
    assert result["trials"][0]["settings"] == {"unembedding_lr": 0.008, "total_batch_size": 128, "seed": 0}
    assert sorted(trial["status"] for trial in result["trials"]) == ["failed", "failed", "finished", "finished"]
    assert result["best"]["settings"]["unembedding_lr"] == 0.8 and result["verdict"] in ("better", "within noise")
    base, winner = result["comparison"]["groups"]
    assert base["seeds"] == winner["seeds"] == ["1001/1001", "1002/1002"] and winner["paired"]
    assert result["best"]["val_bpb"] == winner["val_bpb"]["mean"]
    assert tune(cli, *space).json | {"started": None, "quote": None} == result | {"started": None, "quote": None}

    (parent,) = tracking.search_runs(["0"], "run_name = 't'")
    assert len(tracking.search_runs(["0"], f"tags.mlflow.parentRunId = '{parent.info.run_id}'")) == 6
    assert "search/progress.png" in [each.path for each in tracking.list_artifacts(parent.info.run_id, "search")]
    again = cli(*shlex.split(result["best"]["command"])[1:], "--json", "--tracking", 0).json
    assert again["val_bpb"] == result["best"]["trial_val_bpb"]


@pytest.mark.parametrize(
    ("axis", "said"),
    [
        ("matrix_lr=0.1:0.01", "rising range"),
        ("matrix_lr=0:1:log", "starts above 0"),
        ("matrix_lr=0.1", "several choices"),
        ("lr=1:2", "matrix_lr"),
        ("vocab_size=300,400", "sweep"),
        ("ngram_lr=0.1:1", "does nothing"),
        ("target_param_data_ratio=5:20", "--num-iterations auto"),
    ],
)
def test_a_bad_space_is_refused(cli, axis, said):
    result = tune(cli, "--search", axis)
    assert result.refused(said) and json.loads(result.out)["exit_code"] == 2


def test_a_preset_that_makes_dry_runs_is_refused(cli):
    assert cli("tune", "--preset", "a100_dryrun", "--search", "matrix_lr=0.01:0.1").refused("in full", "h100_d12")


@pytest.mark.slow
def test_a_search_ends_once_only_equal_runs_are_left(cli):
    result = tune(cli, "--confirm-seeds", 2, "--search", "warmdown_ratio=0,0.65;final_lr_frac=0.05,0.2")
    assert result.code == 0 and len(result.json["trials"]) == 3


@pytest.mark.slow
def test_the_winners_command_drops_a_setting_that_the_winner_leaves_idle(cli):
    found = tune(cli, "--final-lr-frac", 0.2, "--confirm-seeds", 2, "--search", "warmdown_ratio=0.65,0").json["best"]
    again = cli(*shlex.split(found["command"])[1:], "--json").json
    assert found["settings"] == {"warmdown_ratio": 0} and again["val_bpb"] == found["trial_val_bpb"]


def test_a_search_is_never_answered_with_one_over_other_ranges_or_in_another_precision(cli, monkeypatch):
    def stopped_early(*more, name=("--name", "t")):
        return cli("tune", *name, "--yes", "--json", *flags(cli.settings | {"run_name": None}), *more)

    monkeypatch.setattr("nanochat.study.worker.Worker.work", lambda *_, **__: None)
    asked = [["matrix_lr=0.01:0.05"], ["matrix_lr=0.1:0.5"], ["matrix_lr=0.01:0.05", "--dtype", "bfloat16"]]
    assert len({json.loads(stopped_early("--search", *more, name=()).out)["name"] for more in asked}) == 3
    cli.train(run_name="t-trial=0-seed=0"), stopped_early("--search", *asked[0])
    assert stopped_early("--search", *asked[1]).refused("--name")
    assert stopped_early("--search", *asked[2]).refused("--dtype", "--name")


@pytest.mark.parametrize(
    "given", ["--preset main --search depth=2,4", "--preset h100_d12 --num-iterations 5000 --search depth=12,14"]
)
def test_a_search_plans_with_the_runs_that_its_flags_give(cli, monkeypatch, given):
    works = []
    monkeypatch.setattr("nanochat.study.sweep._carry_out", lambda work, *_: works.append(work) or {})
    assert cli("tune", *given.split()).code == 0
    plan = works[0].plan
    (first,), progress = plan.items, Progress(plan, [], {})
    second = search._new_trial(progress, plan.search, plan.items)
    assert second.flops == make_plan(parse_settings(plan.flags + second.flags)[0]).flops > first.flops

    monkeypatch.setattr(search, "trials_of", lambda _: [first, second])
    monkeypatch.setattr(search, "best_trial", lambda _: 1)
    baseline = parse_settings(plan.flags + search.confirming(progress)[0].flags)
    assert baseline == parse_settings([*plan.flags, "--seed=1001"])


def test_two_whole_pairs_give_a_verdict_unless_another_has_failed():
    progress = simulated(lambda settings: 2 - settings["matrix_lr"] / 100, 3)
    *paired, _, winner = search.confirming(progress)
    progress.runs[winner.name] |= {"status": "stopped"}
    assert search.confirmed(progress) == paired
    progress.runs[winner.name] |= {"status": "failed"}
    assert search.confirmed(progress) == []


@pytest.fixture(autouse=True)
def equal_flops(request, monkeypatch):
    if "cli" not in request.fixturenames:
        monkeypatch.setattr(search, "_as_trained", lambda plan, settings: (settings, 1))


def simulated(score, trials, max_dollars=None):
    """The search's own decisions, over runs that cost a dollar and finish at once."""
    space = {"matrix_lr": {"choices": list(range(100))}}
    first = Item("t-trial=0-seed=0", {"matrix_lr": 0, "seed": 0}, [], "", "", 1)
    plan = Plan("t", "id", [], [first], "", 1, max_dollars, None, Search(space, None, {}, trials, 0, [1, 2, 3]))
    claims, runs = [], {}
    while chosen := search.next_run(Progress(plan, claims, runs), 0):
        item = chosen[0]
        claims.append(Claim(item, "id", 0, {}, 0, 0, 0, None, "finished"))
        parts = {name: {"seconds": 0} for name in ("setup", "data", "compile")}
        ended = {
            "ledger": {"parts": parts},
            "wall_s": 1,
            "source": "",
            "status": "finished",
            "projection": None,
            "val_bpb_step": 8,
            "num_iterations": 8,
            "checkpoint_step": 8,
        }
        runs[item.name] = ended | {"name": item.name, "val_bpb": score(item.settings), "attempts": [{"cost_usd": 1}]}
    return Progress(plan, claims, runs)


def test_with_no_true_effect_the_winner_is_called_better_or_worse_in_at_most_six_searches_of_a_hundred(monkeypatch):
    def any_trial(progress, _, trials):
        return search._item(progress.plan, trials[0], "trial", len(trials), {"matrix_lr": len(trials), "seed": 0})

    monkeypatch.setattr(search, "_new_trial", any_trial)
    rng, wrong = random.Random(0), 0
    for _ in range(600):
        of_seed = [rng.gauss(1, 0.026) for _ in range(4)]
        progress = simulated(lambda settings: of_seed[settings["seed"]] + rng.gauss(0, 0.004), 8)  # noqa: B023
        scores = [(item.settings["seed"], search.score(progress, item)) for item in search.confirming(progress)]
        wrong += bool(scores) and judge(dict(scores[1::2]), dict(scores[::2]), 1).verdict in ("better", "worse")
    assert 0 < wrong / 600 <= 0.06


def test_money_is_kept_back_for_the_confirmation():
    progress = simulated(lambda settings: 2 - settings["matrix_lr"] / 100, 50, max_dollars=10)
    assert len(search.trials_of(progress)) == 3 and search.is_cut_short(progress) and progress.spent == 9


@pytest.mark.parametrize(("step", "val_bpb", "is_bad"), [(4, 1.3, True), (4, 1.24, False), (1, 9, False)])
def test_only_a_trial_that_is_clearly_bad_is_pruned(monkeypatch, step, val_bpb, is_bad):
    progress = simulated(lambda settings: 1.0, 4)
    last = search.trials_of(progress)[-1]
    progress.runs[last.name] |= {"status": "running", "val_bpb_step": step, "val_bpb": val_bpb}
    halfway = SimpleNamespace(events=lambda kind: [{"step": 1, "val_bpb": 2}, {"step": 4, "val_bpb": 1.2}])
    monkeypatch.setattr(Run, "history", lambda run: halfway)
    assert search.is_clearly_bad(last, None, progress) == is_bad
