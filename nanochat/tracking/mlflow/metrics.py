"""Logs the metrics that a run's row lacks."""

import math
from typing import TYPE_CHECKING

from nanochat.results.billing import last_heard
from nanochat.results.core_results import core_metrics, core_results
from nanochat.results.series import COST_AT_EVAL, Point, new_points, system_points, totals_so_far
from nanochat.results.summary import run_status
from nanochat.store.history import History
from nanochat.tracking.mlflow.fields import CORE_TAG, TABLES_TAG

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Metric
    from mlflow.entities import Run as MlflowRun

MOST_LAG_S = 10  # of the totals, while a run takes no new step


def sync_series(client: "MlflowClient", row: "MlflowRun", history: History) -> None:
    from mlflow.entities import Metric

    latest = row.data.to_proto().metrics
    shown = {each.key: Point(each.key, each.step, each.value, each.timestamp / 1000) for each in latest}
    logged = {name: point.step for name, point in shown.items()}
    points = _up_to_the_ledger(history, shown, new_points(history, logged)) + system_points(history, logged)
    if metrics := [Metric(point.name, _rounded(point), int(point.time * 1000), point.step) for point in points]:
        client.log_batch(row.info.run_id, metrics=metrics, synchronous=True)


def _up_to_the_ledger(history: History, shown: dict[str, Point], points: list[Point]) -> list[Point]:
    """Money is spent without steps too. The table shows a metric's highest step, so that one takes the total."""
    if not history.attempts:
        return points
    totals, newest = totals_so_far(history), shown | {point.name: point for point in points}
    lag_s = (totals["wall_s"] or 0) - newest["wall_s"].value if "wall_s" in newest else math.inf
    if lag_s < MOST_LAG_S and run_status(history) == "running":
        return points
    for name, value in totals.items():
        last = newest.get(name)
        at = max(last_heard(history.attempts[-1]), last.time + 0.002 if last else 0)
        # Once a cost has been logged, its last value must not pass for a total that is unknown.
        now = Point(name, last.step if last else history.first_step, math.nan if value is None else value, at)
        if str(_rounded(now)) != str(_rounded(last) if last else math.nan):
            points = [*(point for point in points if point is not last), now]
    return points


def sync_models(client: "MlflowClient", row: "MlflowRun") -> None:
    """Gives each logged model the row's figures at its step. Repeating a point adds nothing to the row's history."""
    from mlflow.entities import Metric

    row_id, outputs = row.info.run_id, row.outputs.model_outputs if row.outputs else []
    models = client.search_logged_models([row.info.experiment_id]) if outputs else []
    steps = {output.model_id: output.step for output in outputs}
    names = [name for name in row.data.metrics if not name.startswith("system/") and name != COST_AT_EVAL]
    for model in (model for model in models if model.model_id in steps):
        step, metrics = steps[model.model_id], []
        linked = _newest_at(step, model.metrics or [])
        points = _newest_at(step, [each for name in names for each in client.get_metric_history(row_id, name)])
        for name, point in points.items():
            old = linked.get(name)
            if not math.isnan(point.value) and not (old and old.value == point.value):  # a model takes NaN for 0
                at = max(point.timestamp, old.timestamp + 1 if old else 0)
                metrics.append(Metric(name, point.value, at, step, model_id=model.model_id))
        client.log_batch(row_id, metrics=metrics, synchronous=True)


def _newest_at(step: int, metrics: list["Metric"]) -> dict[str, "Metric"]:
    return {each.key: each for each in sorted(metrics, key=lambda each: each.timestamp) if each.step == step}


def sync_chats(client: "MlflowClient", row: "MlflowRun", history: History) -> None:
    from mlflow.entities import Metric, RunTag

    done = int(row.data.tags.get("nanochat.chats", 0))
    for number, event in enumerate(list(history.results("chat"))[done:], done + 1):
        values = {
            f"chat.{label}.{key}": task[key]
            for label, task in event["chat_tasks"].items()
            for key in ("accuracy", "examples")
        }
        metrics = [Metric(name, value, int(event["time"] * 1000), event["step"]) for name, value in values.items()]
        tags = [RunTag("nanochat.chats", str(number))]
        client.log_batch(row.info.run_id, metrics, tags=tags, synchronous=True)


def sync_core(client: "MlflowClient", row: "MlflowRun", history: History) -> None:
    from mlflow.entities import Metric

    row_id, logged = row.info.run_id, row.data.tags.get(CORE_TAG, "").split()
    for event, leads in core_results(history):
        if (key := event["key"][:8]) not in logged:
            at, step = int(event["time"] * 1000), event["step"]
            present = client.get_run(row_id).data.metrics
            values = {name: value for name, value in core_metrics(event).items() if leads or name not in present}
            if metrics := [Metric(name, value, at, step) for name, value in values.items()]:
                client.log_batch(row_id, metrics=metrics, synchronous=True)
            if TABLES_TAG not in row.data.tags:  # the first release logged each table with its metrics
                client.set_tag(row_id, TABLES_TAG, f"- {row.data.tags.get(CORE_TAG, '')}")
            logged.append(key)
            client.set_tag(row_id, CORE_TAG, " ".join(logged))


def _rounded(point: Point) -> float:
    """MLflow's table shows every digit that it is given."""
    if point.name.startswith("cost_"):
        return round(point.value, 4) if point.value >= 0.1 else float(f"{point.value:.4g}")
    return round(point.value, 1) if point.name == "wall_s" else point.value
