"""A run's journal as metric series, with one value a step."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from costs.ledger import Usage, total_cost
from nanochat.run import History
from nanochat.tracking.summary import last_heard, usage

METRICS_BY_EVENT = {
    "step": ("loss", "lr_multiplier", "tok_per_sec", "mfu", "peak_memory_gb"),
    "eval": ("val_bpb",),
    "projection": ("step_s", "projected_minutes", "projected_cost_usd"),
}


class Point(NamedTuple):
    name: str
    step: int
    value: float
    time: float


def new_points(history: History, logged: dict[str, int]) -> list[Point]:
    """The points past the last step logged for each name. Where steps were replayed, the first value stands."""
    reached, points = dict(logged), []
    for name, step, value, time in _all_points(history):
        if value is not None and step > reached.get(name, -1):
            reached[name] = step
            points.append(Point(name, step, value, time))
    return points


def _all_points(history: History) -> Iterator[tuple[str, int, float | None, float]]:
    last_step = history.record["plan"]["num_iterations"]
    earlier: list[Usage] = []

    def totals(step: int, usages: list[Usage], time: float) -> Iterator[tuple[str, int, float | None, float]]:
        yield "wall_s", step, sum(each.seconds for each in usages), time
        cost = total_cost(usages)
        was_known = usages[0].price_per_hour is not None  # then its last value must not pass for the total
        yield "cost_usd", step, math.nan if cost is None and was_known else cost, time

    for attempt in history.attempts:
        for event in attempt.events:
            step, time = event.get("step", last_step), event["time"]
            for name in METRICS_BY_EVENT.get(event["type"], ()):
                yield name, step, event.get(name), time
            if event["type"] in ("step", "eval") and step < last_step:  # the last step's must include all that follows
                yield from totals(step, [*earlier, usage(attempt, until=time)], time)
        earlier.append(usage(attempt))

    own_rows = (history.latest("data") or history.record).get("val_rows_sha256")
    for event in (event for log in history.evaluations for event in log.events if event["type"] == "eval"):
        if own_rows in (None, event["val_rows_sha256"]):  # a score on other text would not compare
            yield "val_bpb", event["step"], event["val_bpb"], event["time"]

    if history.finished:
        ended = last_heard(history.attempts[-1])
        yield from totals(last_step, earlier, ended)
        if (evaluated := history.latest("eval")) and evaluated["step"] == last_step:
            yield "final_val_bpb", last_step, evaluated["val_bpb"], ended
