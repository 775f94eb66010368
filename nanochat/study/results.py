"""What a sweep or a search has found and cost, and the exit code that goes with it."""

import shlex
from typing import Any

from costs.ledger import total
from nanochat.config import as_flags
from nanochat.errors import EXIT_FAILED, EXIT_RESUMABLE, EXIT_STOPPED, Exit
from nanochat.results.compare import compare, why_unusable
from nanochat.results.summary import Summary
from nanochat.results.tables import dollars, figure
from nanochat.stop import Stop
from nanochat.store import requests
from nanochat.store.run import Run
from nanochat.store.storage import Store
from nanochat.study import search
from nanochat.study.grid import Cell
from nanochat.study.plan import Item
from nanochat.study.progress import Progress
from nanochat.tracking.printouts import print_comparison
from nanochat.tracking.terminal import Terminal


def of_runs(progress: Progress, items: list[Item]) -> dict[str, Any]:
    """What every such command gives as JSON."""
    costs = [run["cost_usd"] for run in progress.runs.values() if run["attempts"]]
    mine = [claim.item.name for claim in progress.claims if claim.plan == progress.plan.id]
    return {
        "name": progress.plan.name,
        "started": list(dict.fromkeys(mine)),
        "runs": {item.name: progress.status(item.name) for item in items},
        "results": [_result(progress, item) for item in items],
        "cost_usd": total(costs) if progress.runs else 0.0,
    }


def _result(progress: Progress, item: Item) -> dict[str, Any]:
    run, claim = progress.runs.get(item.name), progress.latest.get(item.name)
    return {
        "name": item.name,
        "settings": item.settings,
        "status": progress.status(item.name),
        "val_bpb": search.score(progress, item),
        "steps": run["step"] if run else 0,
        "cost_usd": run["cost_usd"] if run else 0.0,
        "error": claim.reason if claim and claim.outcome == "failed" else None,
    }


def of_sweep(progress: Progress, cells: list[Cell], reused: dict[str, Summary], terminal: Terminal) -> dict[str, Any]:
    result = of_runs(progress, progress.plan.items)
    result.update(comparison=None, best=None)
    result["reused"] = {name: run["name"] for name, run in reused.items()}
    result["runs"] |= dict.fromkeys(reused, "finished")
    runs = [(cell, run) for cell in cells if (run := reused.get(cell.point.name) or progress.runs.get(cell.point.name))]
    if all(why_unusable(run) for _, run in runs):
        return result
    by_name = {run["name"]: cell for cell, run in runs}
    code_names = {name: cell.version.ref for name, cell in by_name.items() if "code" in cell.chosen}
    print_comparison(comparison := compare([run for _, run in runs], None, code_names=code_names), terminal)

    best = next(group for group in comparison["groups"] if group["label"] == comparison["best"])
    chosen = {axis: value for axis, value in by_name[best["runs"][0]].chosen.items() if axis != "seed"}
    on_edge = [axis for axis in chosen if _is_at_an_end(chosen[axis], [cell.chosen[axis] for cell in cells])]
    for axis in on_edge:
        terminal.say(f"The best {axis} is on the edge of the grid, so a better one may lie beyond it.")
    about = {"settings": chosen, "val_bpb": best["val_bpb"]["mean"], "verdict": best["verdict"], "on_edge": on_edge}
    return result | {"comparison": comparison, "best": about}


def _is_at_an_end(value: str, values: list[str]) -> bool:
    try:
        numbers = {float(each) for each in values}
    except ValueError:
        return False
    return len(numbers) > 1 and not numbers <= {0, 1} and float(value) in (min(numbers), max(numbers))


def of_search(progress: Progress, terminal: Terminal) -> dict[str, Any]:
    plan = progress.plan.search
    assert plan
    trials, confirming, winner = search.trials_of(progress), search.confirming(progress), search.best_trial(progress)
    result = of_runs(progress, trials + confirming)
    result.update(best=None, verdict=None, comparison=None)
    result["trials"] = result["results"][: len(trials)]
    rows = [
        [n, *(trial["settings"][name] for name in plan.space), figure(trial["val_bpb"], ".4f"), trial["status"]]
        for n, trial in enumerate(result["trials"])
    ]
    terminal.table(["trial", *plan.space, "val_bpb", "status"], sorted(rows, key=lambda row: (row[-2] == "-", row[-2])))
    if winner is None:
        return result
    settings = {name: trials[winner].settings[name] for name in plan.space}
    changed = {name: value for name, value in trials[winner].settings.items() if winner and name != "seed"}
    command = shlex.join(["nanochat", "train", *progress.plan.flags, *as_flags(changed)])
    val_bpb = search.score(progress, trials[winner])
    best = {"trial": winner, "settings": settings, "trial_val_bpb": val_bpb, "val_bpb": val_bpb, "command": command}
    verdict, comparison = "not confirmed" if winner else "baseline", None
    if confirmed := search.confirmed(progress):
        terminal.say("\nThe winner and the baseline, on fresh seeds:", "bold")
        print_comparison(comparison := compare([progress.runs[item.name] for item in confirmed], None), terminal)
        best["val_bpb"], verdict = comparison["groups"][-1]["val_bpb"]["mean"], comparison["groups"][-1]["verdict"]
    terminal.say(f"\nThe best is trial {winner} ({verdict}):\n{command}", "bold")
    return result | {"best": best, "verdict": verdict, "comparison": comparison}


def ended(result: dict[str, Any], progress: Progress, store: Store, stop: Stop, terminal: Terminal) -> dict[str, Any]:
    """The result; or an Exit with it, if work is left."""
    plan, statuses = progress.plan, result["runs"]
    terminal.say(f"The cost of {plan.name} so far: {dollars(result['cost_usd'])}. The store is {store.uri}.")
    left = [name for name, status in statuses.items() if status not in ("finished", "running", "failed", "pruned")]
    left = [name for name in left if not progress.is_taken(name)]
    if progress.others(-1):  # another command's workers are at it
        return result
    failed = [each for each in result["results"] if each["status"] == "failed" and "-trial=" not in each["name"]]
    if stop.reason and not stop.over_budget:
        code, error = EXIT_RESUMABLE, f"Interrupted ({stop.reason}). Run the same command to continue."
    elif requests.was_stopped(Run(store, plan.name), plan.id):
        code, error = EXIT_STOPPED, f"Stopped by {requests.STOP_COMMAND}. Run the same command to continue."
    elif left or (plan.search and search.is_cut_short(progress)):
        code = EXIT_STOPPED
        error = "Stopped at a limit, with work left. Raise it and run the command again to continue."
    elif failed or (plan.search and not result["best"]):
        first = (failed or result["results"])[0]
        code, error = EXIT_FAILED, f"{first['name']} has failed: {first['error']}"
    else:
        return result
    terminal.complain(error, "red" if code == EXIT_FAILED else "yellow")
    raise Exit(code, result | {"error": error})
