"""Runs the stages of the pipeline, each as a command in a process of its own, and reports on them together."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from costs.ledger import dollars as cost_of
from costs.ledger import total
from nanochat.config import AUTO, NEVER, Execution, Finetuning, as_flags, flag, read_fields
from nanochat.data.chat.sets import set_files, set_records
from nanochat.data.chat.sources import find_conversations
from nanochat.data.sources import is_local
from nanochat.device.processes import run_child
from nanochat.errors import BudgetReached, Exit
from nanochat.evals.chat_tasks import CHAT_TASKS
from nanochat.results.billing import billing_of, last_heard
from nanochat.results.report import pipeline_report
from nanochat.results.summary import summarize
from nanochat.results.tables import dollars, duration
from nanochat.stop import Stop
from nanochat.store.locations import bucket_opener, writable_store
from nanochat.store.records import Settings
from nanochat.store.requests import count_start, forget_starts, this_job
from nanochat.store.run import PATIENCE_S, Run
from nanochat.store.storage import Store, retry
from nanochat.tracking.terminal import Terminal


def speedrun(
    train: Settings, sft: Settings, evaluation: Settings, to_stderr: bool, stop: Stop, terminal: Terminal
) -> dict[str, Any]:
    """Takes the flags of each stage."""
    execution, name = read_fields(Execution, train), train["run_name"]
    store = writable_store(execution)
    base, tuned = Run(store, name), Run(store, f"{name}-sft")
    with stop.on_signals(), stop.interruptible(), _few_relaunches(store, execution, "check"):
        tuning = read_fields(Finetuning, sft | {"num_iterations": AUTO})
        if not base.read():  # not on a resume, which the hub being away must not end
            find_conversations(tuning, bucket_opener(execution)).check()
            for task in CHAT_TASKS.values():
                next(set_records(set_files(task, "test", tuning.chat_sets)), None)
        elif is_local(tuning.data):
            find_conversations(tuning)

    def stage(command: str, settings: Settings) -> None:
        terminal.say(f"\nStage: {command}", "bold")
        if code := run_child([command, *as_flags(settings)], stop, to_stderr):
            raise Exit(code, {"error": f"The stage `{command}` ended with exit code {code}."})

    stage("train", train)
    spent = summarize(base.history())
    for limit, used in (("max_dollars", spent["cost_usd"]), ("max_hours", spent["wall_s"] / 3600)):
        if limit in sft and used is not None:
            if used >= sft[limit]:
                raise BudgetReached(f"pretraining used all of {flag(limit)} {sft[limit]:g}")
            sft[limit] -= used
    stage("sft", sft)
    if execution.node_rank:
        return {}
    with _few_relaunches(store, execution, "eval"):
        stage("eval", evaluation)
        if execution.core_metric_every != NEVER and spent["core"] is None:  # its bundle was out of reach then
            core = {"model": name, "what": "core", "max_per_task": execution.core_metric_max_per_task}
            stage("eval", evaluation | core)

    totals = _write_report(base, tuned)
    if execution.tracking:
        run_child(["sync", tuned.name, f"--store={store.uri}"], stop, to_stderr)
    took, cost = duration(totals["wall_s"] or 0), dollars(totals["cost_usd"])
    terminal.say(f"\nDone in {took}, for {cost}. Report: {totals['report']}", "bold")
    terminal.say(f"Talk to it: nanochat serve --model {tuned.name} --store {store.uri}")
    return {"base": name, "model": tuned.name, **totals}


@contextmanager
def _few_relaunches(store: Store, execution: Execution, part: str) -> Iterator[None]:
    """Outside training there is no attempt for a limit to count, and no budget."""
    name, counts = f"{execution.run_name}/{part}", this_job() and not execution.node_rank
    if counts:
        retry(lambda: count_start(store, name, execution.max_stalled_attempts), PATIENCE_S)
    yield
    if counts:
        retry(lambda: forget_starts(store, name), PATIENCE_S)


def _write_report(base: Run, tuned: Run) -> dict[str, Any]:
    histories = [base.history(), tuned.history()]
    eval_s = sum(last_heard(log) - log.info["started"] for history in histories for log in history.evaluations)
    billing = billing_of(histories[1], histories[1].attempts[-1])
    stages = {
        label: {key: summarize(history)[key] for key in ("wall_s", "cost_usd")}
        for label, history in zip(("pretraining", "fine-tuning"), histories, strict=True)
    }
    stages["evaluation"] = {"wall_s": eval_s, "cost_usd": cost_of(eval_s, billing["price_per_hour"])}
    totals = {key: total(each[key] for each in stages.values()) for key in ("wall_s", "cost_usd")}
    for file, data in pipeline_report(base.name, stages | {"total": totals}, histories).items():
        tuned.store.write(f"{tuned.folder}/speedrun/{file}", data)
    return {"stages": stages, **totals, "report": f"{tuned.store.uri}/{tuned.folder}/speedrun/report.md"}
