"""An experiment's saved view: the runs table with what matters, and val_bpb against dollars.

The form of a saved view is internal to MLflow's pages, so the browser tests hold it to the pinned version.
"""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING

from nanochat.config import AUTO, HOW_IT_COMPUTES, Experiment
from nanochat.results.series import COST_AT_EVAL
from nanochat.results.sweeps import axes_of
from nanochat.tracking.mlflow.fields import PATH_SETTINGS
from nanochat.tracking.mlflow.row import NOTE_TAG, Row

if TYPE_CHECKING:
    from mlflow import MlflowClient

BOARD_TAG = "mlflow.sharedViewState.board"
# For a server that is not `nanochat ui`'s, and so lacks landing.js.
ONE_CLICK = 'Press "Override saved view" there once, and the table stays after Back and a reload.'
MOST_SETTINGS = 12
_NAME_COLUMN = "attributes.`Run Name`"
_METRICS = ("wall_s", "core", "core_tasks")


def board_path(experiment_id: str) -> str:
    return f"#/experiments/{experiment_id}/runs?workflowType=machine_learning&viewStateShareKey=board"


def update_board(client: "MlflowClient", experiment_id: str) -> None:
    """The kind and the description are set only if there is none, since the user can change them."""
    experiment, runs = client.get_experiment(experiment_id), client.search_runs([experiment_id])
    state = _view([Row(client, run) for run in runs if "total_params" in run.data.params])
    # The Views menu lists only what has a name, and older servers read only the bare state.
    named = {"name": "val_bpb and cost", "createdAt": experiment.creation_time or 0, "state": json.dumps(state)}
    about = (
        f"[Compare the runs by val_bpb and cost]({board_path(experiment_id)}). The chart button beside "
        "the search box draws val_bpb against dollars, which for a branch include its ancestors'. "
        "`wall_s` is the seconds billed over all of a run's attempts, "
        "while Duration includes the pauses between them. A run with no price has no `cost_usd`, or NaN."
    )
    tags = {"mlflow.experimentKind": "custom_model_development", NOTE_TAG: about} | experiment.tags
    tags[NOTE_TAG] = tags[NOTE_TAG].replace(f" {ONE_CLICK}", "")  # as earlier releases wrote it
    for key, value in (tags | {BOARD_TAG: json.dumps(state | named)}).items():
        if experiment.tags.get(key) != value:
            client.set_experiment_tag(experiment_id, key, value)


def _view(rows: list[Row]) -> dict[str, object]:
    # What matters most comes first, and a long name is cut short, so that a laptop's screen shows what differs.
    columns = ["metrics.`val_bpb`", "metrics.`cost_usd`"]
    if any("parent.name" in row.tags for row in rows):  # or a branch would pass for a cheap run
        columns += ["metrics.`cost_with_ancestors_usd`", "tags.`parent.name`", "tags.`parent.step`"]
    columns += [*_differing(rows)[:MOST_SETTINGS], "tags.`status`", *(f"metrics.`{name}`" for name in _METRICS)]
    widths = {_NAME_COLUMN: min(80 + 7 * max((len(row.info.run_name or "") for row in rows), default=16), 340)}
    widths |= {column: _width(column, rows) for column in columns}
    chart = {"type": "LINE", "metricKey": "val_bpb", "useGlobalXaxisKey": False}
    chart |= {"lineSmoothness": 0, "scaleType": "linear", "xAxisScaleType": "linear", "displayPoints": True}
    by_dollars = {"uuid": "dollars", "metricSectionId": "cost", "xAxisKey": "metric"}
    by_dollars |= {"selectedXAxisMetricKey": COST_AT_EVAL}
    by_step = {"uuid": "steps", "metricSectionId": "by-step", "xAxisKey": "step"}  # also for runs with no price
    # The page shows a title only with the second key, which would leave the other chart without its dollars.
    own_title = {"displayName": "val_bpb by step", "nodeLevelSystemMetricConfiguration": {}}
    sections = {"cost": "val_bpb against dollars", "by-step": "val_bpb against steps"}
    return {
        "selectedColumns": list(widths)[1:],
        "columnOrder": list(widths),
        "columnWidths": widths,
        "orderByKey": "metrics.`val_bpb`",  # a sorted table is flat, so a sweep's runs are not folded away
        "orderByAsc": True,
        "runsHiddenMode": "SHOW_ALL",
        "compareRunCharts": [chart | by_dollars, chart | by_step | own_title],
        "compareRunSections": [
            {"uuid": uuid, "name": name, "display": True, "columns": 1, "cardHeight": 420}
            for uuid, name in sections.items()
        ],
        "isAccordionReordered": True,
    }


def _width(column: str, rows: list[Row]) -> int:
    """In pixels, for its title and its longest text."""
    kind, name = column.removesuffix("`").split(".`")
    texts = [] if kind == "metrics" else [getattr(row, kind).get(name, "") for row in rows]
    return max(100, 50 + 7 * len(name), *(min(30 + 7 * len(text), 320) for text in texts))


def _differing(rows: list[Row]) -> list[str]:
    """The columns of the settings that differ, with those that a sweep varied first."""
    usual = {name: None if value in (AUTO, None) else str(value) for name, value in asdict(Experiment()).items()}
    axes = [axis for row in rows for axis in axes_of(row.tags.get("execution.run_name", ""))]
    columns = []
    for name in dict.fromkeys([*axes, "code", *usual, *HOW_IT_COMPUTES]):
        if name in usual:  # a setting newer than the run had its default
            column, values = f"params.`{name}`", {row.params.get(name, usual[name]) for row in rows}
            if name in PATH_SETTINGS and len({row.tags.get(name) for row in rows}) == len(values):
                column = f"tags.`{name}`"  # the short form tells them apart as well
        else:
            tag = {"code": "code.training_sha256", "from": "parent.name"}.get(name, f"execution.{name}")
            column, values = f"tags.`{tag}`", {row.tags.get(tag) for row in rows}
        if len(values) > 1:
            columns.append(column)
    return columns
