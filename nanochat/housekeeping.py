"""Shows what a store holds, and deletes runs or caches after showing what goes and asking."""

import fnmatch
import re
from dataclasses import replace
from typing import Any

from nanochat import checkpoint
from nanochat.billing.spending import change_book, known_cost, read_book
from nanochat.config import home
from nanochat.data.shards import NAMED_SETS
from nanochat.errors import UserError
from nanochat.results.index import all_summaries
from nanochat.results.summary import run_status
from nanochat.results.tables import megabytes
from nanochat.store.attempt import spare_store
from nanochat.store.locations import UPLOADED_TEXT
from nanochat.store.requests import forget_run, is_to_be_relaunched, waiting_jobs
from nanochat.store.run import MODELS, REMOVED, RUNS, DamagedRecord, Run, run_names
from nanochat.store.storage import LocalStore, Store, json_bytes, locked
from nanochat.tracking.terminal import Terminal

CACHES = ("tokenizers", "surveys", "corpora", "rows", "chat-rows", "compiled")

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
_KEY = "[0-9a-f]{24}"
_DOWNLOADED = re.compile(
    rf"({'|'.join(NAMED_SETS)}|builtin-{_KEY})/shard_\d+\.(parquet|partial/.+)|s3/{_KEY}(\.\d+)?"
    rf"|eval-bundle-{_KEY}\.zip|mlflow-[0-9a-f]{{32}}/checkpoint/.+"
)
# By --only: the files that go, and what the user loses with them.
_PARTS = {
    None: ("*", "its results and its cost"),
    "checkpoints": ("checkpoints/*", "its model"),
    "optimizer": (f"checkpoints/*/{checkpoint.OPTIMIZER}", "training it on"),
}


def show_store(store: Store, clear_caches: bool, yes: bool, terminal: Terminal) -> dict[str, Any]:
    kept = [*(f"{RUNS}/{name}" for name in run_names(store)), MODELS, UPLOADED_TEXT] * (not clear_caches)
    local = LocalStore(home())  # it has this machine's caches, whichever store is in use
    in_home = "" if store.uri == local.uri else f"{local.uri}/"
    caches = {
        prefix + kind: [(place, f"{kind}/{name}") for name in place.folders(kind) if re.fullmatch(_KEY, name)]
        for prefix, place in {"": store, in_home: local}.items()
        for kind in CACHES
    }
    downloads = {name: size for name, size in local.sizes("downloads").items() if _DOWNLOADED.fullmatch(name)}
    parts = {folder: [(store, folder)] for folder in kept} | caches
    sizes = {name: sum(sum(place.sizes(each).values()) for place, each in folders) for name, folders in parts.items()}
    sizes = {name: size for name, size in (sizes | {f"{in_home}downloads": sum(downloads.values())}).items() if size}
    rows = [[name, megabytes(size), "a cache" * (name not in kept)] for name, size in sizes.items()]
    terminal.table([store.uri, "size", ""], [*rows, ["total", megabytes(sum(sizes.values())), ""]])
    if clear_caches and sizes:
        terminal.confirm("Delete these caches?", yes)
        if running := [each["name"] for each in all_summaries(store) if each["status"] == "running"]:
            raise UserError(f"{running[0]} is running, and may be using the caches. Let it end, or stop it.")
        local.root.mkdir(parents=True, exist_ok=True)
        with locked(local.root, wait=False) as is_free:  # every command that works on this machine shares it
            if not is_free:
                raise UserError("Another nanochat command is using the caches. Let it end, or stop it.")
            for place, folder in (each for folders in caches.values() for each in folders):
                place.delete(folder)
            for name in downloads:
                local.remove(f"downloads/{name}")
        terminal.say("The caches are cleared.")
    return {"store": store.uri, "bytes": sizes, "total_bytes": sum(sizes.values()), "cleared": clear_caches}


def remove_runs(store: Store, patterns: list[str], only: str | None, yes: bool, terminal: Terminal) -> dict[str, Any]:
    names = [name for name in run_names(store) if any(fnmatch.fnmatchcase(name, each) for each in patterns)]
    runs = [Run(store, name) for name in names if _is_a_run(store, name)]
    if unmatched := [each for each in patterns if not any(fnmatch.fnmatchcase(run.name, each) for run in runs)]:
        raise UserError(f"No run in {store.uri} matches {unmatched[0]!r}. `nanochat runs` lists them.")
    (part, lost), sizes, rows = _PARTS[only], {}, []
    for run in runs:
        files, status = _own_files(run), _status_at_rest(run)
        sizes[run.name] = sum(files[name] for name in fnmatch.filter(files, part))
        rows.append([run.name, status, megabytes(sizes[run.name]), lost + ", and resuming it" * (status != "finished")])
    terminal.table(["run", "status", "frees", "you lose"], rows)
    terminal.confirm(f"Delete {f'the {only} files of ' if only else ''}{len(runs)} run(s)?", yes)
    for run in runs:
        _status_at_rest(run)  # the question may have waited for long
        if only:
            _remove_part(run, only)
        else:
            _remove_whole(run, terminal)
    terminal.say(f"Freed {megabytes(sum(sizes.values()))}. MLflow keeps its rows.")
    return {"removed": list(sizes), "only": only, "bytes": sum(sizes.values())}


def _remove_part(run: Run, only: str) -> None:
    history = run.history()
    spare_store(history.record["id"]).delete("")
    if history.saved() and history.removed != "checkpoints":
        run.store.write(f"{run.folder}/{REMOVED}{only}.json", json_bytes({}))
    if only == "checkpoints":
        _remove_files(run, "checkpoints/*")
    else:
        for each in checkpoint.committed_checkpoints(run.store, run.folder):
            each.drop(checkpoint.OPTIMIZER)


def _remove_whole(run: Run, terminal: Terminal) -> None:
    if read_book(run.store).limit_usd is not None:  # deleting a run does not bring its money back
        cost = known_cost(all_summaries(run.store, run.name.__eq__))
        change_book(run.store, lambda book: replace(book, removed_usd=book.removed_usd + cost))
    _remove_files(run, "*")
    forget_run(run)
    if others := sorted(run.store.sizes(run.folder)):
        terminal.say(f"{run.store.uri}/{run.folder} keeps what is not nanochat's: {', '.join(others[:5])}")


def _remove_files(run: Run, pattern: str) -> None:
    run.store.abandon_uploads(run.folder)  # first, since nothing leads to them once the files have gone
    # In this order, a removal that is cut short leaves a run that lists, and checkpoints that are known for ours.
    going = fnmatch.filter(_own_files(run), pattern)
    going.sort(key=lambda name: (name == "run.json", "checkpoints/" not in name, checkpoint.MANIFEST in name))
    for name in going:
        run.store.remove(f"{run.folder}/{name}")
    run.store.abandon_uploads(run.folder)  # the folders that are now empty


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
