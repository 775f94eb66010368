"""A run's journal as entries of the ledger."""

import math
import statistics

from costs.ledger import PARTS, Entry
from nanochat.store.history import AttemptLog, History
from nanochat.store.records import Billing, Event

_PART_OF_PHASE = {"first step": "compile", "checkpoint": "checkpointing"}  # the others share their names


def last_heard(attempt: AttemptLog) -> float:
    return float(attempt.events[-1]["time"] if attempt.events else attempt.info["started"])


def billing_of(history: History, attempt: AttemptLog) -> Billing:
    billing = attempt.info["billing"].copy()
    if price := history.repriced.get(attempt.number):
        billing["price_per_hour"], billing["price_source"] = price["price_per_hour"], price["price_source"]
    return billing


def entry(billing: Billing, seconds: dict[str, float], transfer: Event | None) -> Entry:
    prices = (billing["price_per_hour"], billing["nodes"], billing["on_demand_per_hour"])
    moved, fetched = (transfer["bytes"], transfer.get("fetched", 0)) if transfer else (0, 0)
    rates = billing["price_per_gb"], billing.get("price_per_gb_fetched")
    overheads = (
        billing.get("disk_per_hour", 0),
        billing.get("controller_per_hour", 0),
        billing.get("controller_alone_s", 0),
    )
    return Entry(seconds, *prices, moved / 1e9, rates[0], fetched / 1e9, rates[1], *overheads)


def kept_until(history: History, last: float = math.inf) -> list[float]:
    """For each attempt, the last of its steps that the run went on from: where the next attempt that trained began."""
    limits = [last] if history.attempts else []
    for attempt in reversed(history.attempts[1:]):
        if resume := attempt.last("resume"):
            last = min(last, resume["step"])
        elif steps := attempt.of("step"):
            last = min(last, steps[0]["step"] - 1)
        limits.append(last)
    return limits[::-1]


def last_kept_eval(history: History) -> Event:
    """Never a score of weights that a later attempt went back from. Empty if there is none."""
    limits = zip(history.attempts, kept_until(history), strict=True)
    kept = [event for attempt, limit in limits for event in attempt.of("eval") if event["step"] <= limit]
    return kept[-1] if kept else Event()


def ledger(history: History, still_running: bool) -> list[Entry]:
    """An attempt that was killed counts to its last heartbeat. At rest, the steps past the last checkpoint are lost."""
    limits = kept_until(history, math.inf if still_running else history.saved().get("step", 0))
    return [
        entry(billing_of(history, attempt), _seconds_by_part(attempt, limit), attempt.last("transfer"))
        for attempt, limit in zip(history.attempts, limits, strict=True)
    ]


def _seconds_by_part(attempt: AttemptLog, kept_to: float) -> dict[str, float]:
    seconds, part, at = dict.fromkeys(PARTS, 0.0), "setup", attempt.info["billing"]["since"]
    steps = attempt.of("step")
    for event in [*attempt.of("phase"), Event(time=last_heard(attempt), name=part)]:
        seconds[part] += max(event["time"] - at, 0.0)
        part, at = _PART_OF_PHASE.get(event["name"], event["name"]), max(event["time"], at)

    def move(amount: float, source: str, target: str) -> None:
        amount = min(amount, seconds[source])
        seconds[source] -= amount
        seconds[target] += amount

    usual_s = statistics.median(step["seconds"] for step in steps[1:]) if steps[1:] else 0.0
    compiled = (attempt.last("runtime") or {}).get("compile")
    move(usual_s if compiled else seconds["compile"], "compile", "training")
    lost = [step for step in steps if step["step"] > kept_to]
    move(sum(usual_s if compiled and step is steps[0] else step["seconds"] for step in lost), "training", "lost")
    return seconds
