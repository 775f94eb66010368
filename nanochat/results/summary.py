"""A run in a few figures."""

import statistics
from typing import Literal, TypedDict, cast

from costs.ledger import Entry, Statement, dollars, statement, total
from nanochat.results.billing import billing_of, last_heard, last_kept_eval, ledger
from nanochat.results.core_results import chat_scores, leading_result
from nanochat.stop import clock
from nanochat.store.history import AttemptLog, History
from nanochat.store.provenance import is_known_dead
from nanochat.store.records import (
    Billing,
    Choices,
    CodeVersion,
    DataFigures,
    Event,
    Parent,
    Projection,
    Sample,
    Settings,
    TaskScore,
)

SILENT_FOR_S = 60  # with no heartbeat for this long, an attempt is taken to be gone


class AttemptSummary(TypedDict):
    attempt: int
    status: str
    reason: str | None
    traceback: str | None  # of a failure; after a stall, the stack of each thread
    started: float
    from_step: int
    to_step: int
    step_s: float | None
    eval_token_s: float | None
    wall_s: float
    parts_s: dict[str, float]
    cost_usd: float | None
    billing: Billing
    host: str
    code: CodeVersion
    execution: Settings
    runtime: Choices | None


class Summary(TypedDict):
    """What `show --json` prints."""

    name: str
    status: str
    step: int
    num_iterations: int
    loss: float | None
    val_bpb: float | None
    val_bpb_step: int | None
    scored_on: dict[str, str]  # the rows and split of an import's val_bpb, since it has no `data`
    core: float | None
    core_result: Event | None
    chat_tasks: dict[str, TaskScore]
    chat_step: int | None
    mixed_code: bool  # its weights are the work of more than one version of the code
    checkpoint: str | None
    checkpoint_step: int | None
    weights_sha256: str | None
    step_s: float | None
    tok_per_sec: float | None
    mfu: float | None
    peak_memory_gb: float | None
    wall_s: float
    cost_usd: float | None
    ledger: Statement
    source: str
    created: float
    parent: Parent | None
    cost_with_ancestors_usd: float | None
    kept_steps: list[int]
    experiment: Settings
    plan: Settings
    data: DataFigures | None
    projection: Projection | None
    samples: list[Sample]
    warnings: list[str]
    damage: list[str]
    attempts: list[AttemptSummary]


MIXTURE = "These weights are a mixture: more than one version of the code has trained them."


def attempt_status(attempt: AttemptLog, is_latest: bool) -> str:
    if end := attempt.last("end"):
        return str(end["status"])
    alive = abs(clock.now() - last_heard(attempt)) < SILENT_FOR_S and not is_known_dead(attempt.info["process"])
    return "running" if alive and is_latest else "interrupted"


def run_status(history: History) -> str:
    if history.finished:
        return "finished"
    logs = history.standing() or history.evaluations  # a model from elsewhere has only the latter
    if logs:
        return attempt_status(logs[-1], is_latest=logs[-1] is (history.attempts or logs)[-1])
    return "finished" if "model" in history.record["experiment"] else "interrupted"  # or it was only logged


def summarize(history: History) -> Summary:
    status = run_status(history)
    # An attempt's first step compiles and warms up.
    steps = [event for each in history.attempts for event in each.of("step")[1:]] or list(history.events("step"))
    entries = ledger(history, still_running=status == "running")
    bill = statement(entries)
    last_step = history.record["plan"]["num_iterations"]
    saved, evaluated = history.saved(), last_kept_eval(history)
    if history.record.get("source") == "imported":  # only `eval` has scored it
        evaluated = [evaluated, *history.results("eval")][-1]
    core, parent = leading_result(history), history.record.get("parent")
    saves = {event["step"] for event in history.events("checkpoint") if history.removed != "checkpoints"}
    step = history.latest("step", "resume").get("step", history.first_step)
    chat_step = max((event["step"] for event in history.results("chat")), default=None)
    codes = [each.info["code"] for each in history.attempts if each.last("checkpoint")]
    versions = {code.get("training_sha256", code["sha256"]) for code in codes} - {"unknown"}
    return {
        "name": history.record["name"],
        "status": status,
        "step": step,
        "num_iterations": last_step,
        "loss": history.latest("step").get("loss"),
        "val_bpb": evaluated.get("val_bpb"),
        "val_bpb_step": evaluated.get("step"),
        "scored_on": {key: str(value) for key, value in evaluated.items() if key in ("val_rows_sha256", "split")},
        "core": core["core"] if core and (core["step"] == step or not history.finished) else None,
        "core_result": _values(core),
        "chat_tasks": chat_scores(history, chat_step),
        "chat_step": chat_step,
        "mixed_code": len(versions) > 1 or bool(parent and parent.get("other_code")),
        "checkpoint": None if history.removed == "checkpoints" else saved.get("folder"),
        "checkpoint_step": saved.get("step"),
        "weights_sha256": saved.get("weights_sha256"),
        "step_s": _median(steps, "seconds"),
        "tok_per_sec": _median(steps, "tok_per_sec"),
        "mfu": _median(steps, "mfu"),
        "peak_memory_gb": max((event["peak_memory_gb"] or 0 for event in steps), default=None),
        "wall_s": round(bill["wall_s"], 3),
        "cost_usd": bill["cost_usd"],
        "ledger": bill,
        "source": history.record.get("source", ""),
        "created": history.record["created"],
        "parent": parent,
        "cost_with_ancestors_usd": total([bill["cost_usd"], parent["cost_usd"] if parent else 0.0]),
        "kept_steps": sorted(step for step in saves if any(step % every == 0 for every in history.kept_every())),
        "experiment": history.record["experiment"],
        "plan": history.record["plan"],
        "data": _values(history.latest("data")),
        "projection": _values(history.latest("projection")),
        "samples": history.latest("samples").get("samples", []),
        "warnings": list(dict.fromkeys(event["message"] for event in history.events("warning"))),
        "damage": history.damage,
        "attempts": [_summarize_attempt(history, *pair) for pair in zip(history.attempts, entries, strict=True)],
    }


def _summarize_attempt(history: History, attempt: AttemptLog, entry: Entry) -> AttemptSummary:
    steps, evals, end = attempt.of("step"), attempt.of("eval"), attempt.last("end") or Event()
    first_step = (attempt.last("resume") or {}).get("step", history.first_step)
    return {
        "attempt": attempt.number,
        "status": attempt_status(attempt, is_latest=attempt is history.attempts[-1]),
        "reason": end.get("reason"),
        "traceback": "\n".join([*attempt.rank_errors, end.get("traceback", "")]).strip() or None,
        "started": attempt.info["started"],
        "from_step": first_step,
        "to_step": (attempt.last("step") or {}).get("step", first_step),
        "step_s": _median(steps[1:], "seconds"),
        "eval_token_s": min((event["seconds"] / event["tokens"] for event in evals), default=None),
        "wall_s": round(entry.wall_s, 3),
        "parts_s": dict(entry.seconds),
        "cost_usd": entry.cost_usd,
        "billing": billing_of(history, attempt),
        "host": attempt.info["process"]["host"],
        "code": attempt.info["code"],
        "execution": attempt.info["execution"],
        "runtime": _values(attempt.last("runtime")),
    }


def trained_attempts(summary: Summary) -> list[tuple[AttemptSummary, Choices]]:
    """Those that got as far as choosing how to compute, with their choices."""
    return [(attempt, choices) for attempt in summary["attempts"] if (choices := attempt["runtime"])]


def last_active(summary: Summary) -> float:
    return max((each["billing"]["since"] + each["wall_s"] for each in summary["attempts"]), default=summary["created"])


def project_full_run(history: History, full_steps: int) -> Projection:
    """What a dry run's steps say of the whole: training steps alone, on this machine at this price."""
    summary = summarize(history)
    billing = billing_of(history, history.attempts[-1])
    halved = history.attempts[-1].last("device_batch") or {}
    seconds = (summary["step_s"] or 0) * full_steps
    return {
        "device_batch_size": halved.get("rows") or history.latest("runtime")["micro_batch_rows"],
        "batch_fits": not halved,
        "peak_memory_gb": summary["peak_memory_gb"],
        "step_s": summary["step_s"],
        "mfu": summary["mfu"],
        "full_steps": full_steps,
        "projected_minutes": seconds / 60,
        "projected_cost_usd": dollars(seconds, billing["price_per_hour"], billing["nodes"]),
    }


def _values(event: Event | None) -> Event | None:
    if not event:
        return None
    return cast(Event, {name: value for name, value in event.items() if name not in ("type", "time")})


def _median(events: list[Event], name: Literal["seconds", "tok_per_sec", "mfu"]) -> float | None:
    values = [value for event in events if (value := event.get(name)) is not None]
    return statistics.median(values) if values else None
