"""Logs the metrics that a run's row lacks."""

import math
from typing import TYPE_CHECKING

from nanochat.results.billing import last_heard
from nanochat.results.core_results import core_metrics, core_results
from nanochat.results.series import COST_AT_EVAL, Point, new_points, system_points, totals_so_far
from nanochat.results.summary import run_status
from nanochat.store.history import History
from nanochat.store.records import Event
from nanochat.tracking.mlflow.row import Row

if TYPE_CHECKING:
    from mlflow import MlflowClient, entities

MOST_LAG_S = 10  # of the totals, while a run takes no new step
CORE_TAG, CHATS_TAG = "nanochat.core", "nanochat.chats"  # which results have been logged


def sync_series(row: Row, history: History) -> None:
    logged = {name: point.step for name, point in row.latest.items()}
    points = _up_to_the_ledger(history, row.latest, new_points(history, logged)) + system_points(history, logged)
    row.log(point._replace(value=_rounded(point)) for point in points)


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


def _rounded(point: Point) -> float:
    """MLflow's table shows every digit that it is given."""
    if point.name.startswith("cost_"):
        return round(point.value, 4) if point.value >= 0.1 else float(f"{point.value:.4g}")
    return round(point.value, 1) if point.name == "wall_s" else point.value


def sync_scores(row: Row, history: History) -> None:
    """Of CORE and the chat tasks. A step may be scored many times, so tags say how far the row has come."""

    def log(event: Event, values: dict[str, float], mark: dict[str, str]) -> None:
        row.log([Point(name, event["step"], value, event["time"]) for name, value in values.items()], tags=mark)

    logged, present = row.tags.get(CORE_TAG, "").split(), set(row.latest)
    for event, leads in core_results(history):
        if (key := event["key"][:8]) not in logged:
            values = {name: value for name, value in core_metrics(event).items() if leads or name not in present}
            logged.append(key)
            present.update(values)
            log(event, values, {CORE_TAG: " ".join(logged)})
    done = int(row.tags.get(CHATS_TAG, 0))
    for number, event in enumerate(list(history.results("chat"))[done:], done + 1):
        tasks = event["chat_tasks"].items()
        values = {f"chat.{label}.{key}": task[key] for label, task in tasks for key in ("accuracy", "examples")}
        log(event, values, {CHATS_TAG: str(number)})


def sync_models(client: "MlflowClient", run: "entities.Run") -> None:
    """Gives each logged model the row's figures at its step. Repeating a point adds nothing to the row's history."""
    from mlflow.entities import Metric

    row = Row(client, run)
    steps = {output.model_id: output.step for output in row.models}
    names = [name for name in row.latest if not name.startswith("system/") and name != COST_AT_EVAL]
    for model in (each for each in client.search_logged_models([row.info.experiment_id]) if each.model_id in steps):
        step, metrics = steps[model.model_id], []
        linked = _newest_at(step, model.metrics or [])
        points = _newest_at(step, [each for name in names for each in client.get_metric_history(row.id, name)])
        for name, point in points.items():
            old = linked.get(name)
            if not math.isnan(point.value) and not (old and old.value == point.value):  # a model takes NaN for 0
                at = max(point.timestamp, old.timestamp + 1 if old else 0)
                metrics.append(Metric(name, point.value, at, step, model_id=model.model_id))
        client.log_batch(row.id, metrics=metrics, synchronous=True)


def _newest_at(step: int, metrics: list["entities.Metric"]) -> dict[str, "entities.Metric"]:
    return {each.key: each for each in sorted(metrics, key=lambda each: each.timestamp) if each.step == step}
