"""MLflow shows what the ledger knows, at any length of run and in every state."""

import json
from pathlib import Path

import pytest

from helpers import flags, logged_steps
from journals import WrittenRun, val_bpb_at
from nanochat.store.storage import LocalStore
from nanochat.tracking.mlflow.board import BOARD_TAG
from nanochat.tracking.mlflow.row import NOTE_TAG, PARENT_TAG
from nanochat.tracking.mlflow.sync import Syncer
from nanochat.tracking.terminal import Terminal


def board(tracking):
    return json.loads(tracking.get_experiment("0").tags[BOARD_TAG])


def synced(cli, tracking):
    """The rows by name, once they are seen to equal `nanochat runs`."""
    assert (result := cli("sync")).code == 0, result.err
    found = tracking.search_runs(["0"])
    rows = {row.info.run_name: row for row in found}
    assert len(rows) == len(found)
    for run in cli("runs", "--json").json["runs"]:
        row, names = rows[run["name"]], ["val_bpb", "cost_usd", "wall_s"]
        names += ["cost_with_ancestors_usd"] * bool(run["parent"])
        shown = {name: row.data.metrics[name] for name in names if name in row.data.metrics}
        assert shown == pytest.approx({name: run[name] for name in names if run[name] is not None}, rel=1e-3)
        assert row.data.tags["status"] == run["status"]
    return rows


def chart(tracking, row):
    """The dollars and the val_bpb that the page draws: it thins each metric, and then joins them on the step."""
    names = board(tracking)["compareRunCharts"][0]["selectedXAxisMetricKey"], "val_bpb"
    thinned = tracking._tracking_client.store.get_metric_history_bulk_interval
    xs, ys = (thinned([row.info.run_id], name, 320, None, None) for name in names)
    both = {point.step for point in xs} & {point.step for point in ys}
    return [[point.value for point in points if point.step in both] for points in (xs, ys)]


@pytest.mark.parametrize(("every", "points"), [(100, 8), (2, 320)])
def test_the_chart_has_every_point_that_the_page_can_hold(cli, tracking, every, points):
    WrittenRun("long", 700, every).attempt().train(700).end()
    row = synced(cli, tracking)["long"]
    dollars, scores = chart(tracking, row)
    assert len(dollars) == len(scores) == points and dollars[-1] == row.data.metrics["cost_usd"]
    assert scores[:-1] == pytest.approx([val_bpb_at(100 * each - 16) for each in dollars[:-1]])


@pytest.mark.parametrize("watched", [False, True])
def test_the_table_equals_the_list_of_runs_in_every_state(cli, tracking, watched):
    def look():
        return watched and synced(cli, tracking)["run"].info.run_id

    WrittenRun("unprepared").attempt().end("stopped")
    run = WrittenRun("run").attempt().train(17)  # and is killed
    first = look()
    run.attempt().end("stopped")
    assert look() == first
    run.attempt().train(7, resume=6).end("stopped")
    row = synced(cli, tracking)["run"]
    assert row.data.metrics["val_bpb"] == val_bpb_at(5) and chart(tracking, row)[1] == [val_bpb_at(0), val_bpb_at(5)]
    run.attempt().train(20, resume=7).end()
    done = synced(cli, tracking)["run"]
    assert done.info.run_id == row.info.run_id and len(chart(tracking, done)[0]) == 5


def test_the_cost_grows_while_a_run_takes_no_step(cli, tracking):
    run = WrittenRun("live", ago_s=20).attempt()
    assert synced(cli, tracking)["live"].info.status == "RUNNING"
    run.add("heartbeat", 30)
    assert synced(cli, tracking)["live"].data.metrics["cost_usd"] == pytest.approx(0.46)


def test_a_later_score_does_not_pass_for_the_runs_own(cli, tracking):
    run = WrittenRun("run").attempt().train(8).end("stopped")
    info = run.run.history().attempts[0].info
    folder = run.run.attempt_folder(run.run.claim_attempt("evaluations", **info), "evaluations")
    score = {"type": "eval", "time": run.now, "step": 8, "val_bpb": 1.0, "tokens": 1, "val_rows_sha256": "b" * 64}
    run.run.store.write(f"{folder}/journal-00000.jsonl", json.dumps(score).encode())
    assert synced(cli, tracking)["run"].data.metrics["later_val_bpb"] == 1.0


def test_a_new_price_reaches_the_chart_and_the_branches_and_loses_nothing_of_the_users(cli, tracking):
    parent = WrittenRun("a").attempt().train(20).end()
    child = parent.branch("b", 10, 15).attempt().train(15).end()
    child.branch("c", 12, 14).attempt().train(14).end()
    before = synced(cli, tracking)["a"]
    tracking.update_run(row_id := before.info.run_id, name="a")
    tracking.set_tag(row_id, NOTE_TAG, "My own words.")
    tracking.set_tag(tracking.create_run("0", run_name="mine").info.run_id, PARENT_TAG, row_id)
    tracking.log_metric(row_id, "my_score", 7)
    tracking.log_param(row_id, "my_param", "x")
    tracking.log_text(row_id, "Mine.", "notes/mine.txt")
    old = chart(tracking, before)[0]

    assert cli("reprice", "a", "--price-per-hour", 72).code == 0
    rows = synced(cli, tracking)
    row = rows["a"]
    assert chart(tracking, row)[0] == pytest.approx([2 * each for each in old])
    assert logged_steps(tracking, row, "cost_usd") == list(range(21))
    assert rows["c"].data.metrics["cost_with_ancestors_usd"] == pytest.approx(2 * 0.26 + 0.18 + 0.20)
    assert chart(tracking, rows["c"])[0] == pytest.approx([0.9])
    assert (row.data.tags[NOTE_TAG], row.data.metrics["my_score"]) == ("My own words.", 7)
    assert row.data.params["my_param"] == "x" and rows["mine"].data.tags[PARENT_TAG] == row.info.run_id
    assert Path(tracking.download_artifacts(row.info.run_id, "notes/mine.txt")).read_text() == "Mine."
    assert synced(cli, tracking)["a"].info.run_id == row.info.run_id


def test_a_branch_shows_its_parent_and_the_cost_with_its_ancestors(cli, tracking):
    WrittenRun("a").attempt().train(20).end().branch("b", 10, 30).attempt().train(16).end("stopped")
    row = synced(cli, tracking)["b"]
    assert {"tags.`parent.name`", "metrics.`cost_with_ancestors_usd`"} <= set(board(tracking)["selectedColumns"])
    assert chart(tracking, row)[0] == pytest.approx([0.26 + 0.16, 0.26 + 0.21])


def test_a_run_that_starts_under_a_watch_has_its_true_status_and_duration(cli, tracking, home):
    run = WrittenRun("new", ago_s=30)
    assert cli("sync").code == 0
    assert [row.data.tags["status"] for row in tracking.search_runs(["0"])] in ([], ["running"])
    run.attempt().train(20).end()
    row = synced(cli, tracking)["new"]
    assert row.info.end_time - row.info.start_time == pytest.approx(38_000, abs=2)


def test_a_run_that_is_refused_under_a_watch_leaves_no_running_row(tracking, home):
    run, syncer = WrittenRun("mistake", ago_s=20).attempt().run, Syncer(LocalStore(home), [], Terminal())
    assert not syncer.once() and len(tracking.search_runs(["0"])) == 1
    run.store.delete(run.folder)
    assert not syncer.once() and not tracking.search_runs(["0"])


def test_a_row_of_an_earlier_release_comes_right(cli, tracking):
    record = WrittenRun("old").attempt().train(20).end().run.history().record
    tags = {"nanochat.id": record["id"], "status": "finished"}
    row_id = tracking.create_run("0", int(record["created"] * 1000), tags, "old").info.run_id  # as under `ui`
    tracking.log_metric(row_id, "cost_usd", 0.2, step=4)
    row = synced(cli, tracking)["old"]
    assert row.info.end_time - row.info.start_time == pytest.approx(38_000, abs=2)
    assert len(chart(tracking, row)[0]) == 5


def test_a_sweep_is_finished_only_when_all_of_its_runs_are(cli, tracking, monkeypatch):
    def two_of_four(*_, **__):
        for seed in (1, 0):
            WrittenRun(f"s-seed={seed}", ago_s=1000 + 100 * seed).attempt().train(20).end()
        raise KeyboardInterrupt

    monkeypatch.setattr("nanochat.study.worker.Worker.work", two_of_four)
    assert cli("sweep", "--yes", "--name", "s", "--seeds", "0,1,2,3", *flags(cli.settings | {"run_name": None})).code
    row = synced(cli, tracking)["s"]
    assert row.info.status == "KILLED" and "2 have not started" in row.data.tags[NOTE_TAG]
    assert row.info.end_time - row.info.start_time == pytest.approx(138_000, abs=2000)
    for seed in (2, 3):
        WrittenRun(f"s-seed={seed}", ago_s=500).attempt().train(20).end()
    assert synced(cli, tracking)["s"].info.status == "FINISHED"
