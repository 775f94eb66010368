"""Trains what is unfinished of a grid of runs on this machine, after checking all of them and asking."""

from typing import Any

from costs.budget import Budget
from costs.ledger import total
from nanochat.billing.estimate import estimate_run
from nanochat.config import home
from nanochat.data.prepare import check_local_text
from nanochat.data.sources import find_source
from nanochat.device.processes import run_child
from nanochat.device.runtime import choose_runtime, hardware_name
from nanochat.errors import EXIT_FAILED, EXIT_RESUMABLE, EXIT_USAGE, Exit, UserError
from nanochat.footprint import check_disk, check_memory
from nanochat.plan import make_plan
from nanochat.results.compare import compare
from nanochat.results.figures import dollars, duration
from nanochat.results.index import all_summaries
from nanochat.results.summary import Summary, run_status
from nanochat.results.sweeps import note_plan
from nanochat.store.locations import bucket_opener, open_store
from nanochat.store.provenance import other_code
from nanochat.store.run import Run
from nanochat.store.stop import Stop
from nanochat.store.storage import Store, fingerprint, locked
from nanochat.tracking.printouts import print_comparison
from nanochat.tracking.terminal import Terminal
from nanochat.train.job import check_same_experiment
from nanochat.train.settings import Point


def sweep(name: str, points: list[Point], yes: bool, to_stderr: bool, stop: Stop, terminal: Terminal) -> dict[str, Any]:
    store = open_store(points[0].execution.store, for_writing=True)
    known = {each["name"]: each for each in all_summaries(store)}
    check_one_code(name, [point for point in points if point.name in known], store)
    _check(points, store, known)

    busy = {each["name"] for each in known.values() if each["status"] in ("finished", "running")}
    for point in (point for point in points if point.name in known and point.name not in busy):
        budget, spent = Budget(point.execution.max_dollars, point.execution.max_hours), known[point.name]
        if passed := budget.passed(spent["cost_usd"], spent["wall_s"]):
            terminal.say(f"{point.name} waits for a higher limit: {passed}.")
            busy.add(point.name)
    todo = [point for point in points if point.name not in busy]
    terminal.say(f"Sweep {name}: {len(points)} runs, {len(todo)} of them to do.", "bold")
    skipped = []
    if todo:
        _confirm(todo, known, yes, terminal)
        note_plan(store, name, [point.name for point in points])
        skipped = _run_in_turn(todo, store, stop, terminal, to_stderr)
        todo = [point for point in todo if point not in skipped]

    names = [point.name for point in points]
    summaries = sorted(
        (each for each in all_summaries(store) if each["name"] in names), key=lambda each: names.index(each["name"])
    )
    statuses = (
        dict.fromkeys(names, "not started")
        | {point.name: "running" for point in skipped}
        | {each["name"]: each["status"] for each in summaries}
    )
    result = {"name": name, "started": [point.name for point in todo], "runs": statuses}
    if any(
        each["status"] == "finished" and each["val_bpb"] is not None and not each["projection"] for each in summaries
    ):
        print_comparison(compare(summaries, None), terminal)
    terminal.say(f"Compare them with: nanochat compare '{name}-*' --store {store.uri}")
    if set(statuses.values()) - {"finished", "running"}:
        raise Exit(EXIT_FAILED, result)
    return result


def check_one_code(name: str, points: list[Point], store: Store) -> None:
    """The runs of a sweep stand in one table, so those that exist must be this code's."""
    for run in (Run(store, point.name) for point in points if not point.execution.mix_code):
        if (history := run.read()) and other_code(run, history):
            raise UserError(
                f"{run.name} was trained by other code. Give another --name to train new runs with yours. "
                f"`nanochat compare '{name}-*' --store {store.uri}` shows the old ones, and this command with "
                "--stored-code, without --sky, finishes them with their own code."
            )


def _check(points: list[Point], store: Store, known: dict[str, Summary]) -> None:
    """Every run's mistakes, before the first one spends anything."""
    checked = set()
    for point in points:
        run, plan = Run(store, point.name), make_plan(point.experiment)
        source = find_source(point.experiment, plan.tokens, bucket_opener(point.execution))
        if source.identity not in checked:
            check_local_text(source)
            checked.add(source.identity)
        runtime = choose_runtime(point.execution, 0)
        if point.execution.check_fit:
            check_memory(point.experiment, plan, runtime)
            check_disk(point.experiment, plan, source)
        if point.name in known:
            check_same_experiment(run.history().record, source.settle(point.experiment), plan, source.identity)


def _confirm(todo: list[Point], known: dict[str, Summary], yes: bool, terminal: Terminal) -> None:
    rows, seconds, costs = [], [], []
    for point in todo:
        estimates = estimate_run(point.experiment, point.execution, list(known.values()))["estimates"]
        here = hardware_name(choose_runtime(point.execution, 0).device)
        row = next((row for row in estimates if (row["cloud"], row["gpu"]) == ("yours", here)), None)
        saved = known.get(point.name)
        left = 1 - (saved["checkpoint_step"] or 0) / saved["num_iterations"] if saved else 1
        seconds.append(row and row["wall_s"] * left)
        costs.append(row["cost_usd"] * left if row and row["cost_usd"] is not None else None)
        rows.append([point.name, _time(seconds[-1]), dollars(costs[-1]), row["basis"] if row else ""])
    terminal.table(
        ["run", "time", "cost", "projected from"], [*rows, ["total", _time(total(seconds)), dollars(total(costs)), ""]]
    )
    if None in seconds:
        terminal.say("Nothing has been measured on this machine. `nanochat train --dry-run` gives an estimate.")
    terminal.confirm(f"Start {len(todo)} runs?", yes)


def _run_in_turn(points: list[Point], store: Store, stop: Stop, terminal: Terminal, to_stderr: bool) -> list[Point]:
    """One after another. A run that fails does not stop the rest; a mistake or an interruption does.

    Returns those that another sweep has taken meanwhile.
    """
    skipped = []
    for number, point in enumerate(points, 1):
        terminal.say(f"\n[{number}/{len(points)}] {point.name}", "bold")
        with locked(home() / "locks" / fingerprint(store.uri, point.name), wait=False) as is_free:
            history = Run(store, point.name).read()
            if not is_free or (history and run_status(history) in ("running", "finished")):
                terminal.say("Another process has taken this run, so it is skipped.")
                skipped.append(point)
                continue
            code = run_child(["train", *point.flags, f"--run-name={point.name}"], stop, to_stderr)
        if code in (EXIT_RESUMABLE, EXIT_USAGE):
            raise Exit(code)
    return skipped


def _time(seconds: float | None) -> str:
    return "unknown" if seconds is None else duration(seconds)
