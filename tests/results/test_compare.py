"""`compare`, `sweep` and `report`."""

import copy
import csv
import io
from pathlib import Path

import pytest
from scipy import stats

from helpers import flags, sigterm_after
from nanochat.results.compare import as_csv, compare
from nanochat.results.report import report_files
from nanochat.store.run import Run
from tasks import write_bundle


@pytest.fixture
def group(cli):
    """Summaries like a real run's, one for each val_bpb."""
    real = cli.train().json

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
        group("d", [0.5], depth=5) + group("e", [0.5, 0.501], depth=6, rows="other") + group("f", [0.9, 0.901], depth=7)
    )
    result = compare(runs, None)
    verdicts = ["baseline", "better", "within noise", "needs more seeds", "not comparable", "worse"]
    assert list(by_label(result, "verdict").values()) == verdicts
    assert by_label(result, "p_value")["depth=3"] == pytest.approx(
        3 * stats.ttest_ind(base, better, equal_var=False).pvalue
    )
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
        cli.train(run_name=f"rows{rows}", device_batch_size=rows)
    assert list(by_label(cli("compare", "--json").json, "runs")) == ["device_batch_size=1", "device_batch_size=2"]


def test_the_frontier_and_unknown_costs(group):
    points = {2: (1.0, 1), 3: (0.9, 2), 4: (0.95, 3), 5: (0.1, None)}
    result = compare(
        [run for depth, (bpb, cost) in points.items() for run in group(f"d{depth}", [bpb], cost, depth=depth)], None
    )
    assert list(by_label(result, "on_frontier").values()) == [True, True, False, False]
    assert result["groups"][3]["cost_usd"]["mean"] is None


def test_a_run_that_happened_to_prepare_the_data_keeps_its_place_on_the_frontier(group):
    first, later = group("a", [0.9], cost=3.0), group("b", [1.0], cost=2.0, depth=3)
    first[0]["ledger"]["parts"]["data"]["usd"], first[0]["ledger"]["parts"]["compile"]["usd"] = 1.25, 0.25
    result = compare(first + later, None)
    assert list(by_label(result, "on_frontier").values()) == [True, False]
    assert (result["groups"][0]["cost_usd"]["mean"], result["groups"][0]["one_off_usd"]["mean"]) == (3, 1.5)


def test_a_baseline_brings_its_whole_group(cli):
    for name, seed, depth in (("a0", 0, 2), ("a1", 1, 2), ("b0", 0, 3), ("c0", 0, 4)):
        cli.train(run_name=name, seed=seed, depth=depth)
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
    with sigterm_after(2):
        cli.train(run_name="cut")
    assert cli("compare").refused("no finished run") and cli("compare", "nothing*").refused("No run matches")
    cli.train()
    assert cli("compare", "--json").json["left_out"] == {"cut": "interrupted"}
    assert cli("compare", "--plot", "plot.png").refused("nanochat reprice")


@pytest.mark.slow
def test_a_sweep_asks_does_only_what_is_unfinished_and_compares(cli):
    cli.settings |= {"run_name": None, "price_per_hour": 1}
    sweep = ("sweep", "--name", "s", "--vary", "unembedding-lr=0.008,0.8", "--seeds", "0,1", *flags(cli.settings))
    for seed in (0, 1):
        cli.train(run_name=f"s-unembedding_lr=0.008-seed={seed}", seed=seed)
    with sigterm_after(2):
        cli.train(run_name="s-unembedding_lr=0.8-seed=0", unembedding_lr=0.8)
    asked = cli(*sweep)
    assert (
        asked.refused("--yes")
        and "2 of them to do" in asked.out
        and "total" in asked.out
        and "unknown" not in asked.out
    )
    result = cli(*sweep, "--yes", "--json").json
    assert result["started"] == [f"s-unembedding_lr=0.8-seed={seed}" for seed in (0, 1)]
    assert set(result["runs"].values()) == {"finished"} and cli(*sweep, "--json").json["started"] == []
    assert cli.show("s-unembedding_lr=0.8-seed=0")["attempts"][1]["from_step"] == 2
    compared = cli("compare", "s-*", "--json", "--csv", "out/t.csv", "--plot", "out/p.png").json
    assert by_label(compared, "verdict") == {"unembedding_lr=0.008": "baseline", "unembedding_lr=0.8": "better"}
    assert (
        Path("out/p.png").read_bytes().startswith(b"\x89PNG") and len(Path("out/t.csv").read_text().splitlines()) == 3
    )
    assert cli(*sweep, "--yes", "--matrix-lr", "0.1").refused("matrix_lr (was 0.02")


@pytest.mark.parametrize(
    ("axis", "message"),
    [
        ("dept=1,2", "dept is none (did you mean depth?)"),
        ("lr=1,2", "matrix_lr"),
        ("depth=2,x", "not a whole number"),
        ("total_batch_size=128,100", "whole number of rows"),
    ],
)
def test_a_sweep_with_one_bad_point_starts_nothing(cli, home, axis, message):
    assert cli("sweep", "--yes", "--vary", axis, *flags(cli.settings | {"run_name": None})).refused(message)
    assert not (home / "runs").exists()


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
    cli.train()
    before = cli("runs", "--json").json, cli("sync", "--json").json
    with monkeypatch.context() as patch:
        patch.setattr(Run, "read", None)
        assert (cli("runs", "--json").json, cli("sync", "--json").json) == before
    cli.train(run_name="second")
    assert len(cli("runs", "--json").json["runs"]) == len(cli("sync", "--json").json["runs"]) == 2
