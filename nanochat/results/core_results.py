"""A run's CORE and chat results, for the terminal and for MLflow."""

from collections.abc import Iterator

from nanochat.store.history import History
from nanochat.store.records import Event, TaskScore

CORE_TASKS, USUAL_EXAMPLES = 22, 500
PUBLISHED = {"d12, published (500 examples a task)": 0.140, "GPT-2 XL, published": 0.256525}


def thoroughness(event: Event) -> tuple[bool, int, int]:
    tasks = event["tasks"].values()
    return len(tasks) == CORE_TASKS, len(tasks), sum(task["examples"] for task in tasks)


def core_results(history: History) -> Iterator[tuple[Event, bool]]:
    """Each distinct result, with whether it leads its step: a quick look never displaces a thorough score."""
    seen, best = set(), dict[int, tuple[bool, int, int]]()
    for event in sorted(history.results("core"), key=lambda event: event["time"]):
        if event["key"] not in seen:
            seen.add(event["key"])
            size = thoroughness(event)
            best[event["step"]] = max(best.get(event["step"], size), size)
            yield event, size == best[event["step"]]


def leading_result(history: History) -> Event | None:
    leading = [event for event, leads in core_results(history) if leads]
    return max(leading, key=lambda event: (event["step"], event["time"]), default=None)


def chat_scores(history: History, step: int | None) -> dict[str, TaskScore]:
    """Of each task, that step's score on the most examples."""
    scores: dict[str, TaskScore] = {}
    for event in (event for event in history.results("chat") if event["step"] == step):
        for label, task in event["chat_tasks"].items():
            scores[label] = max(task, scores.get(label, task), key=lambda each: each["examples"])
    return scores


def core_metrics(event: Event) -> dict[str, float]:
    metrics = {"core": event["core"], "core_stderr": event["core_stderr"]}
    metrics |= {"core_max_per_task": event["max_per_task"], "core_tasks": len(event["tasks"])}
    for label, task in event["tasks"].items():
        metrics |= {f"tasks.{label}.accuracy": task["accuracy"], f"tasks.{label}.centered": task["centered"]}
    return metrics


def core_basis(event: Event) -> str:
    limit = "all examples" if event["max_per_task"] == -1 else f"up to {event['max_per_task']} examples each"
    count = len(event["tasks"])
    caveat = "" if count == CORE_TASKS else f"; not the {CORE_TASKS}-task CORE"
    return f"{count} task{'s' * (count != 1)}, {limit}{caveat}"


def is_partial(event: Event) -> bool:
    return len(event["tasks"]) != CORE_TASKS or 0 < event["max_per_task"] < USUAL_EXAMPLES


def core_headline(event: Event) -> str:
    step = f", at step {event['step']}" if "step" in event else ""
    return f"{event['core']:.4f} ± {event['core_stderr']:.4f} ({core_basis(event)}){step}"
