"""Deletes runs from a store, after showing what goes and asking."""

import fnmatch
import re
from dataclasses import replace
from typing import Any

from nanochat import checkpoint
from nanochat.billing.spending import change_book, known_cost, read_book
from nanochat.errors import UserError
from nanochat.results.figures import megabytes
from nanochat.results.index import all_summaries
from nanochat.results.summary import run_status
from nanochat.store.requests import forget_run, is_to_be_relaunched, waiting_jobs
from nanochat.store.run import REMOVED, DamagedRecord, Run, run_names
from nanochat.store.spare import spare_store
from nanochat.store.storage import Store, json_bytes
from nanochat.tracking.terminal import Terminal

# A store may share its folder or bucket with the user's own things, so only files with these names are deleted.
_OF_A_CHECKPOINT = "|".join(map(re.escape, checkpoint.FILES))
_ONLY_A_RUN_HAS = re.compile(
    r"(attempts|evaluations)/\d+/(attempt\.json|journal-\d+\.jsonl|rank\d+\.txt)"
    rf"|checkpoints/attempt\d+-step\d+/({_OF_A_CHECKPOINT})"
)
_OF_A_RUN = re.compile(
    rf"{_ONLY_A_RUN_HAS.pattern}|run\.json|{REMOVED}\w+\.json|prices/\d+\.json|source/[0-9a-f]+\.zip"
    r"|(report|speedrun)/(report\.md|(\d+-)?curves\.png)"
)


def remove_runs(store: Store, patterns: list[str], only: str | None, yes: bool, terminal: Terminal) -> dict[str, Any]:
    """`only` is checkpoints or optimizer."""
    names = [name for name in run_names(store) if any(fnmatch.fnmatchcase(name, each) for each in patterns)]
    runs = [Run(store, name) for name in names if _is_a_run(store, name)]
    if unmatched := [each for each in patterns if not any(fnmatch.fnmatchcase(run.name, each) for run in runs)]:
        raise UserError(f"No run in {store.uri} matches {unmatched[0]!r}. `nanochat runs` lists them.")
    part = {None: "*", "checkpoints": "checkpoints/*", "optimizer": f"checkpoints/*/{checkpoint.OPTIMIZER}"}[only]
    sizes, rows = {}, []
    for run in runs:
        files, status = _own_files(run), _status_at_rest(run)
        sizes[run.name] = sum(files[name] for name in fnmatch.filter(files, part))
        lost = "its results and its cost" if not only else "its model" if only == "checkpoints" else "training it on"
        rows.append([run.name, status, megabytes(sizes[run.name]), lost + ", and resuming it" * (status != "finished")])
    terminal.table(["run", "status", "frees", "you lose"], rows)
    terminal.confirm(f"Delete {f'the {only} files of ' if only else ''}{len(runs)} run(s)?", yes)

    for run in runs:
        _status_at_rest(run)  # the question may have waited for long
        if only:
            history = run.history()
            spare_store(history.record["id"]).delete("")
            if history.saved() and history.removed != "checkpoints":
                store.write(f"{run.folder}/{REMOVED}{only}.json", json_bytes({}))
        if only == "optimizer":
            for each, committed in checkpoint.list_checkpoints(store, run.folder).items():
                if committed:
                    each.drop(checkpoint.OPTIMIZER)
            continue
        if not only and read_book(store).limit_usd is not None:  # deleting a run does not bring its money back
            cost = known_cost(all_summaries(store, run.name.__eq__))
            change_book(store, lambda book: replace(book, removed_usd=book.removed_usd + cost))  # noqa: B023
        store.abandon_uploads(run.folder)  # first, since nothing leads to them once the files have gone
        # In this order, a removal that is cut short leaves a run that lists, and checkpoints that are known for ours.
        going = fnmatch.filter(_own_files(run), part)
        going.sort(key=lambda name: (name == "run.json", "checkpoints/" not in name, checkpoint.MANIFEST in name))
        for name in going:
            store.remove(f"{run.folder}/{name}")
        store.abandon_uploads(run.folder)  # the folders that are now empty
        if not only:
            forget_run(run)
            if others := sorted(store.sizes(run.folder)):
                terminal.say(f"{store.uri}/{run.folder} keeps what is not nanochat's: {', '.join(others[:5])}")
    terminal.say(f"Freed {megabytes(sum(sizes.values()))}. MLflow keeps its rows.")
    return {"removed": list(sizes), "only": only, "bytes": sum(sizes.values())}


def _own_files(run: Run, own: re.Pattern[str] = _OF_A_RUN) -> dict[str, int]:
    return {name: size for name, size in run.store.sizes(run.folder).items() if own.fullmatch(name)}


def _is_a_run(store: Store, name: str) -> bool:
    """Other tools keep folders under `runs` too, and some of them write a run.json."""
    try:
        run = Run(store, name)
        return bool(_own_files(run, _ONLY_A_RUN_HAS) or run.read())
    except UserError:
        return False


def _status_at_rest(run: Run) -> str:
    try:
        history = run.read()
    except DamagedRecord:
        return "damaged"
    status = run_status(history) if history else "empty"
    resumes = status == "interrupted" and is_to_be_relaunched(run, history)
    if status == "running" or resumes or (status != "finished" and waiting_jobs(run, history)):
        raise UserError(f"{run.name} is running or has been launched. End it first with `nanochat stop {run.name}`.")
    return status
