"""A run's journal as metric series, with one value a step."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from operator import itemgetter
from typing import NamedTuple, cast

from costs.ledger import total
from nanochat.results.billing import billing_of, entry, kept_until, last_heard
from nanochat.store.history import AttemptLog, History
from nanochat.store.records import Event

METRICS_BY_EVENT = {
    "step": ("loss", "lr_multiplier", "tok_per_sec", "mfu", "peak_memory_gb"),
    "eval": ("val_bpb",),
    "projection": ("step_s", "projected_minutes", "projected_cost_usd"),
}
TOTALS = ("wall_s", "cost_usd", "cost_with_ancestors_usd")
# MLflow's chart thins each metric and then joins them on the step, so this has exactly the steps of val_bpb.
COST_AT_EVAL = "cost_usd_at_eval"


class Point(NamedTuple):
    name: str
    step: int
    value: float
    time: float


def new_points(history: History, logged: dict[str, int]) -> list[Point]:
    """The points past the last step logged for each name."""
    reached, points = dict(logged), []
    for name, step, value, time in _all_points(history, logged):
        if value is not None and step > reached.get(name, -1):
            reached[name] = step
            points.append(Point(name, step, value, time))
    return points


def system_points(history: History, logged: dict[str, int]) -> list[Point]:
    """The machine's samples that have not been logged. Their step is the second of the run's life."""

    def second(event: Event) -> int:
        return max(int(event["time"] - history.record["created"]), 0)

    points, done = [], max((step for name, step in logged.items() if name.startswith("system/")), default=-1)
    for beats in (attempt.of("heartbeat") for attempt in history.attempts):
        for event in beats[bisect_right(beats, done, key=second) :]:
            if "system" in event and second(event) > done:
                done, values = second(event), event["system"].items()
                points += [Point(f"system/{name}", done, x, event["time"]) for name, x in values if x is not None]
    return points


def totals_so_far(history: History) -> dict[str, float | None]:
    """The ledger's, up to the last that was heard of the run."""
    spent = [_spent_by(history, attempt, last_heard(attempt)) for attempt in history.attempts]
    return _totals(history, sum(seconds for seconds, _ in spent), total(cost for _, cost in spent))


def cost_from_scratch(history: History, step: int) -> float | None:
    """What the weights at that step have cost, with the run's ancestors."""
    whole = _with_ancestors(totals_so_far(history))
    spent = {point.name: point.value for point in new_points(history, {}) if point.step <= step}
    return _with_ancestors(spent) if whole is not None and "cost_usd" in spent else whole


def _with_ancestors(totals: Mapping[str, float | None]) -> float | None:
    return totals.get("cost_with_ancestors_usd", totals["cost_usd"])


def _totals(history: History, wall_s: float, cost: float | None) -> dict[str, float | None]:
    totals = {"wall_s": wall_s, "cost_usd": cost}
    if parent := history.record.get("parent"):
        totals["cost_with_ancestors_usd"] = total([cost, parent["cost_usd"]])
    return totals


def _spent_by(history: History, attempt: AttemptLog, time: float) -> tuple[float, float | None]:
    billing, transfers = billing_of(history, attempt), attempt.of("transfer")
    known = bisect_right(transfers, time, key=itemgetter("time"))
    own = entry(billing, {"training": max(time - billing["since"], 0.0)}, transfers[known - 1] if known else None)
    return own.wall_s, own.cost_usd


def _all_points(history: History, logged: dict[str, int]) -> Iterator[tuple[str, int, float | None, float]]:
    """Less the steps that were lost, and those that were logged whole, so that a live sync costs only what is new."""
    last_step, finished = history.record["plan"]["num_iterations"], history.finished
    earlier_s, earlier_usd = 0.0, cast(float | None, 0.0)
    priced = history.attempts and billing_of(history, history.attempts[0])["price_per_hour"] is not None
    done = min(logged.get(name, 0) for name in ("loss", "wall_s", "cost_usd" if priced else "loss")) - 1

    for attempt, kept_to in zip(history.attempts, kept_until(history), strict=True):
        steps = attempt.of("step")
        others = (event for kind in METRICS_BY_EVENT if kind != "step" for event in attempt.of(kind))
        new_steps = steps[bisect_right(steps, done, key=itemgetter("step")) :]
        for event in sorted([*new_steps, *others], key=lambda event: event.get("step", last_step)):
            step, time = event.get("step", last_step), event["time"]
            if step > kept_to:
                break
            for name in METRICS_BY_EVENT[event["type"]]:
                yield name, step, cast(float | None, event.get(name)), time
            for name, value in event.get("diagnostics", {}).items():
                yield name, step, value, time
            seconds, cost = _spent_by(history, attempt, time)
            totals = _totals(history, earlier_s + seconds, total([earlier_usd, cost]))
            if step < last_step:  # the last step's must include all that follows
                yield from ((name, step, value, time) for name, value in totals.items())
            elif finished or history.attempts[-1].last("end"):
                totals = totals_so_far(history)
            else:
                continue
            if event["type"] == "eval":
                yield COST_AT_EVAL, step, _with_ancestors(totals), time
        seconds, cost = _spent_by(history, attempt, last_heard(attempt))
        earlier_s, earlier_usd = earlier_s + seconds, total([earlier_usd, cost])

    own_rows = (history.latest("data") or history.record).get("val_rows_sha256")
    for event in (event for log in history.evaluations for event in log.of("eval")):
        if own_rows in (None, event["val_rows_sha256"]):  # a score on other text would not compare
            yield "later_val_bpb" if history.attempts else "val_bpb", event["step"], event["val_bpb"], event["time"]

    if finished:
        ended = last_heard(history.attempts[-1])
        yield from ((name, last_step, value, ended) for name, value in totals_so_far(history).items())
        if (evaluated := history.latest("eval")) and evaluated["step"] == last_step:
            yield "final_val_bpb", last_step, evaluated["val_bpb"], ended
