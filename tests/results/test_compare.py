"""`compare`, `sweep` and `report`."""

import copy
import csv
import io
import random
from pathlib import Path

import pytest
from scipy import stats

from chats import conversations
from corpora import write
from helpers import flags
from journals import WrittenRun
from nanochat.results.compare import compare
from nanochat.results.report import report_files
from nanochat.results.summary import summarize
from nanochat.results.tables import as_csv
from nanochat.results.verdict import judge
from nanochat.store.run import Run
from tasks import jsonl, write_bundle


def written(name, **settings):
    return WrittenRun(name, settings=settings).attempt().train(20).end()


@pytest.fixture
def group():
    """Summaries that differ from one run's in val_bpb and in what is given."""
    real = summarize(written("real", depth=2, data="/own").run.history())
    real["data"]["split"] = "content"

    def runs(name, scores, cost=1.0, rows="same", code="abcdefg", **experiment):
        made = []
        for seed, val_bpb in enumerate(scores):
            run = copy.deepcopy(real) | {"name": f"{name}{seed}", "val_bpb": val_bpb, "cost_usd": cost}
            run["experiment"] |= experiment | {"seed": seed}
            run["data"]["val_rows_sha256"], run["attempts"][0]["code"]["training_sha256"] = rows, code
            made.append(run)
        return made

    return runs


def by_label(comparison, key):
    return {each["label"]: each[key] for each in comparison["groups"]}


def test_a_difference_is_real_only_when_the_seeds_support_it(group):
    base, better = [0.854, 0.856, 0.855], [0.840, 0.843, 0.841, 0.839]
    runs = group("a", base) + group("b", better, depth=3) + group("c", [0.850, 0.858, 0.853], depth=4)
    runs += (
        group("d", [0.5], depth=5)
        + group("e", [0.5, 0.501], depth=6, rows="other")
        + group("f", [0.9, 0.9021], depth=7)
    )
    result = compare(runs, None)
    verdicts = ["baseline", "needs more seeds", "better", "within noise", "worse", "not comparable"]
    assert list(by_label(result, "verdict").values()) == verdicts
    assert by_label(result, "p_value")["depth=3"] == pytest.approx(3 * stats.ttest_rel(base, better[:3]).pvalue)
    low, high = stats.t.interval(0.95, 2, 0.855, stats.sem(base))
    assert result["groups"][0]["val_bpb"]["interval"] == pytest.approx((high - low) / 2)
    assert set(by_label(compare(runs, "d0"), "verdict").values()) == {"baseline", "needs more seeds", "not comparable"}


@pytest.mark.parametrize(("data", "rule", "comparable"), [("/own", "content", False), ("climbmix", "published", True)])
def test_a_run_from_before_the_split_by_content_compares_only_on_a_named_set(group, data, rule, comparable):
    (old,), (new,) = group("old", [1.0], data=data), group("new", [0.9], data=data, code="edited0")
    del old["data"]["split"]
    new["data"]["split"], new["experiment"]["seed"] = rule, 1
    assert compare([old, new], None)["groups"][1]["comparable"] == comparable
    assert len(compare([old, new], None, ["code"])["groups"]) == 2 - comparable


def test_an_edit_to_the_code_is_a_group_and_a_repeated_seed_is_no_evidence(group):
    result = compare(
        group("a", [1.0, 1.1]) + group("b", [0.5], code="edited0") + group("c", [0.51], code="edited0"), None
    )
    assert by_label(result, "verdict") == {"code=abcdefg": "baseline", "code=edited0": "needs more seeds"}
    assert list(result["left_out"]) == ["c0"]


def test_one_seed_run_in_two_ways_gives_two_groups(cli):
    for rows in (1, 2):
        WrittenRun(f"rows{rows}").attempt(device_batch_size=rows).train(20).end()
    assert list(by_label(cli("compare", "--json").json, "runs")) == ["device_batch_size=1", "device_batch_size=2"]


def test_runs_with_and_without_the_fused_kernels_are_two_groups(group):
    runs = group("fused", [1.0]) + group("plain", [1.0])
    for run, kernels in zip(runs, (True, False), strict=True):
        run["attempts"][0]["execution"]["kernels"] = kernels
    assert len(compare(runs, None)["groups"]) == 2


def test_seeds_are_paired_and_the_verdict_gives_its_interval_its_compute_and_the_seeds_that_it_lacks(group):
    base, gains = [1.0, 1.03, 0.97, 1.05], [-0.010, -0.012, -0.009, -0.011]
    runs = group("a", base) + group("b", [a + b for a, b in zip(base, gains, strict=True)], depth=3)
    for run in runs[4:]:
        run["plan"]["num_iterations"] *= 2
    runs += group("c", [0.99, 1.031, 0.965, 1.046], depth=4)
    _, paired, unsettled = compare(runs, None)["groups"]
    low, high = stats.t.interval(1 - 0.05 / 2, 3, -0.0105, stats.sem(gains))
    assert (paired["verdict"], paired["paired"], paired["compute_ratio"]) == ("better", True, 2)
    assert paired["difference_interval"] == pytest.approx((high - low) / 2)
    assert unsettled["verdict"] == "within noise" and 2 < unsettled["more_seeds"] < 12
    for run in runs[4:8]:
        run["experiment"]["seed"] += 10
    unpaired = compare(runs[:8], None)["groups"][1]
    welch = stats.ttest_ind(base, [run["val_bpb"] for run in runs[4:8]], equal_var=False)
    assert (unpaired["verdict"], unpaired["p_value"]) == ("within noise", pytest.approx(welch.pvalue))


@pytest.mark.parametrize("variants", [1, 4])
def test_with_no_true_effect_at_most_six_verdicts_in_a_hundred_claim_one(variants):
    rng, wrong = random.Random(0), 0
    for _ in range(2000):
        of_seed = [rng.gauss(1, 0.026) for _ in range(3)]
        base, *others = ({n: at + rng.gauss(0, 0.004) for n, at in enumerate(of_seed)} for _ in range(1 + variants))
        wrong += any(judge(each, base, variants).verdict in ("better", "worse") for each in others)
    assert 0.03 < wrong / 2000 <= 0.06


def test_a_repeat_can_name_the_baseline(group):
    runs = group("deeper", [0.9], depth=3) + group("first", [1.0]) + group("again", [1.0])
    assert compare(runs, "again0")["groups"][0]["runs"] == ["first0"]


def test_tokenizers_compare_on_the_same_text(cli):
    cli.settings |= {"eval_tokens": 4096, "num_iterations": 1}
    cli.train(run_name="first"), cli.train(run_name="larger", vocab_size=400)
    base, larger = cli("compare", "--json").json["groups"]
    assert base["runs"] == ["first"] and larger["comparable"] and larger["difference"] is not None


def test_the_seeds_of_a_fine_tune_are_one_group(cli):
    cli.train()
    chats = write(Path("chats.jsonl"), jsonl(conversations(200)))
    for seed in (0, 1):
        tuning = {"model": "tiny", "data": chats, "seed": seed, "run_name": f"sft{seed}", "epochs": 0.1}
        assert cli("sft", *flags(tuning), "--tracking", 0, "--report", 0).code == 0
    assert [each["runs"] for each in cli("compare", "sft*", "--json").json["groups"]] == [["sft0", "sft1"]]


def test_the_frontier_and_unknown_costs(group):
    points = {2: (1.0, 1), 3: (0.9, 2), 4: (0.95, 3), 5: (0.1, None)}
    result = compare(
        [run for depth, (bpb, cost) in points.items() for run in group(f"d{depth}", [bpb], cost, depth=depth)], None
    )
    assert by_label(result, "on_frontier") == {"depth=2": True, "depth=3": True, "depth=4": False, "depth=5": False}
    assert by_label(result, "cost_usd")["depth=5"]["mean"] is None


def test_a_run_that_happened_to_prepare_the_data_keeps_its_place_on_the_frontier(group):
    first, later = group("a", [0.9], cost=3.0), group("b", [1.0], cost=2.0, depth=3)
    first[0]["ledger"]["parts"]["data"]["usd"], first[0]["ledger"]["parts"]["compile"]["usd"] = 1.25, 0.25
    result = compare(first + later, None)
    assert list(by_label(result, "on_frontier").values()) == [True, False]
    assert (result["groups"][0]["cost_usd"]["mean"], result["groups"][0]["one_off_usd"]["mean"]) == (3, 1.5)


def test_a_baseline_brings_its_whole_group(cli):
    for name, seed, depth in (("a0", 0, 2), ("a1", 1, 2), ("b0", 0, 3), ("c0", 0, 4)):
        written(name, seed=seed, depth=depth)
    groups = cli("compare", "b*", "--baseline", "a0", "--json").json["groups"]
    assert [each["runs"] for each in groups] == [["a0", "a1"], ["b0"]]


def test_a_partial_core_is_marked_and_compared_with_no_other(cli, tmp_path):
    core = {"core_metric_every": 9, "eval_bundle": write_bundle(tmp_path / "bundle")}
    cli.train(core_metric_max_per_task=1, **core), cli.train(run_name="fuller", depth=3, **core)
    assert [each["mean"] is None for each in by_label(cli("compare", "--json").json, "core").values()] == [True, False]
    assert "(partial)" in cli("runs").out and "not the 22-task CORE" in cli("compare").out


def test_text_stays_text_in_a_spreadsheet(group):
    (row,) = csv.DictReader(io.StringIO(as_csv(compare(group("=cmd()", [1.0]), None))))
    assert (row["runs"], row["val_bpb_mean"]) == ("'=cmd()0", "1.0")


def test_unfinished_runs_are_left_out(cli):
    WrittenRun("cut").attempt().train(2).end("interrupted")
    assert cli("compare").refused("no finished run") and cli("compare", "nothing*").refused("No run matches")
    WrittenRun("unpriced").attempt(price=None).train(20).end()
    assert cli("compare", "--json").json["left_out"] == {"cut": "interrupted"}
    assert cli("compare", "--plot", "plot.png").refused("nanochat reprice")


def test_the_report_has_every_section_and_keeps_text_as_text(cli, home, tmp_path):
    cli.train(
        report=1, price_per_hour=2, sample_every=9, core_metric_every=9, eval_bundle=write_bundle(tmp_path / "bundle")
    )
    stored = (home / "runs/tiny/report/report.md").read_text()
    assert all(f"## {name}" in stored for name in ("Cost", "Attempts", "CORE", "Samples", "Settings", "Hardware"))
    assert Path(cli("report", "tiny", "--json").json["report"]).read_text() == stored
    assert Path("reports/tiny/curves.png").read_bytes().startswith(b"\x89PNG")
    history = cli.history()
    history.latest("samples")["samples"][0]["text"] = "<script>|[x](y)\n# _a_"
    assert r"\<script\>\|\[x\](y)↵# \_a\_" in report_files(history)["report.md"].decode()


def test_listing_and_syncing_again_read_no_run_that_has_not_changed(cli, tracking, monkeypatch):
    written("first")
    before = cli("runs", "--json").json, cli("sync", "--json").json
    with monkeypatch.context() as patch:
        patch.setattr(Run, "read", None)
        assert (cli("runs", "--json").json, cli("sync", "--json").json) == before
    written("second")
    assert len(cli("runs", "--json").json["runs"]) == len(cli("sync", "--json").json["runs"]) == 2
