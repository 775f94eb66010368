"""A sweep in MLflow: one parent row, which holds the comparison of the runs under it."""

import re
from typing import TYPE_CHECKING, NamedTuple

from nanochat.results.compare import compare, why_unusable
from nanochat.results.index import all_summaries
from nanochat.results.report import comparison_files, search_plots
from nanochat.results.summary import Summary, last_active
from nanochat.results.sweeps import planned_runs, planned_space, sweep_of
from nanochat.results.tables import comparison_table
from nanochat.store.history import History
from nanochat.store.journal import redact_value
from nanochat.store.storage import Store, fingerprint
from nanochat.tracking.mlflow.artifacts import log_report, picture_url
from nanochat.tracking.mlflow.fields import mlflow_status
from nanochat.tracking.mlflow.row import PARENT_TAG, Row, rows_tagged

if TYPE_CHECKING:
    from mlflow import MlflowClient

SWEEP_TAG, COMPARED_TAG = "nanochat.sweep", "nanochat.compared"
MOST_GROUPS = 20  # in a description, whose length is limited


class SweepKey(NamedTuple):
    name: str
    store: str  # where its runs were trained, since another store may have a sweep of this name
    experiment: str


def find_sweep(history: History, experiment: str) -> SweepKey | None:
    if history.attempts and (name := sweep_of(history.record["name"], "parent" in history.record)):
        return SweepKey(name, str(history.attempts[0].info["execution"].get("store")), experiment)
    return None


def nesting_tags(row: Row, sweep: SweepKey) -> dict[str, str]:
    """Makes the parent, for the sweep's first run."""
    if "sweep" in row.tags:
        return {}
    client, tags = row.client, {SWEEP_TAG: fingerprint(*sweep), "status": "sweep"}
    parent = _parent(client, sweep) or client.create_run(sweep.experiment, row.info.start_time, tags, sweep.name)
    return {PARENT_TAG: parent.info.run_id, "sweep": sweep.name}


def log_sweep(client: "MlflowClient", store: Store, sweep: SweepKey) -> None:
    if not (parent := _parent(client, sweep)):  # the user has deleted it
        return
    planned, space = planned_runs(store, sweep.name), planned_space(store, sweep.name)
    found = all_summaries(store, lambda run_name: run_name.startswith(f"{sweep.name}-") or run_name in planned)
    runs = [run for run in found if sweep_of(run["name"], bool(run["parent"])) == sweep.name and run["attempts"]]
    compared = [run for run in found if run in runs or run["name"] in planned]  # with those that it has used again
    waiting = len(planned - {run["name"] for run in found})
    version = fingerprint([run["name"] if run["status"] == "running" else run for run in runs], waiting)
    if not runs or parent.tags.get(COMPARED_TAG) == version:
        return
    started = int(min(run["attempts"][0]["billing"]["since"] for run in runs) * 1000)
    if parent.info.start_time > started + 1000:  # it was made for a later run
        parent = parent.replace(SWEEP_TAG, started)
    statuses = [run["status"] for run in runs] + ["stopped"] * waiting
    if space:  # a search expects some trials to fail or be pruned
        statuses = ["finished" if each in ("failed", "stopped") else each for each in statuses]
    status = next(each for each in ("running", "failed", "interrupted", "stopped", "finished") if each in statuses)
    client.set_terminated(parent.id, mlflow_status(status), int(max(map(last_active, runs)) * 1000))
    about = f"A sweep of {len(runs)} run(s), which are nested under this one. "
    about += f"Another {waiting} have not started. " * bool(waiting)
    if space:
        plots = search_plots(space, [run for run in runs if "-trial=" in run["name"]])
        log_report(parent, plots, "search")
        about += "".join(f"\n\n![{name}]({picture_url(parent, f'search/{name}')})" for name in plots) + "\n\n"
        compared = [run for run in runs if "-confirm=" in run["name"]]
    if not all(map(why_unusable, compared)):
        about += _log_comparison(parent, sweep.name, compared)
    elif space:
        about += "The winner is yet to be confirmed on fresh seeds."
    else:
        about += "None has a final val_bpb to compare yet."
    parent.log(tags=parent.note_tags(about) | {COMPARED_TAG: version})


def _log_comparison(parent: Row, name: str, runs: list[Summary]) -> str:
    """Returns its outline. That is a list, since a description's table is drawn without spaces."""
    comparison = compare(runs, None)
    log_report(parent, files := comparison_files(name, comparison), "comparison")
    outline = "The whole comparison is in Artifacts, under `comparison`.\n\n"
    header, *groups = comparison_table(comparison["groups"][:MOST_GROUPS])
    for group in (dict(zip(header, cells, strict=True)) for cells in groups):
        label = re.sub(r"[`\s]", " ", redact_value(group["group"].removesuffix(" *")))[:200]
        outline += "- `{}`, {seeds} seed(s): val_bpb {val_bpb}, cost {cost}, {verdict}\n".format(label, **group)
    if "frontier.png" in files:
        outline += f"\n![val_bpb against dollars]({picture_url(parent, 'comparison/frontier.png')})"
    return outline


def _parent(client: "MlflowClient", sweep: SweepKey) -> Row | None:
    """Runs that start at the same moment may each have made one. All but one are merged into that."""
    parents = sorted(rows_tagged(client, [sweep.experiment], SWEEP_TAG, fingerprint(*sweep)), key=lambda row: row.id)
    for spare in parents[1:]:
        spare.give_way(parents[0])
    return parents[0] if parents else None
