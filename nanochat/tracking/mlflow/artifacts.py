"""Logs the files that a run's row lacks. They can fail where metrics do not."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

from nanochat.results.core_results import core_results
from nanochat.results.report import REPORT
from nanochat.store.history import History
from nanochat.store.journal import redact
from nanochat.store.run import Run
from nanochat.store.source import committed_source, diff, stored_source
from nanochat.store.storage import LocalStore, fingerprint
from nanochat.tracking.mlflow.row import Row

CORE_COLUMNS = ("accuracy", "centered", "stderr", "baseline", "examples")


def log_results(row: Row, history: History) -> None:
    """CORE's tables and the samples, which a run makes as it trains."""
    tables = {f"core/step{each['step']}-{each['key'][:8]}.json": each["tasks"] for each, _ in core_results(history)}
    logged = {each.path for each in row.client.list_artifacts(row.id, "core")} if tables else set()
    for path in sorted(tables.keys() - logged):
        columns = {name: [task.get(name) for task in tables[path].values()] for name in CORE_COLUMNS}
        row.client.log_table(row.id, {"task": list(tables[path])} | columns, path)
    pages = [
        f"=== step {event['step']} ===\n" + "".join(f"[{s['prompt']}]{s['text']}\n\n" for s in event["samples"])
        for event in history.results("samples")
    ]
    if pages and row.tags.get("nanochat.samples") != str(len(pages)):
        row.client.log_text(row.id, "".join(pages), "samples.txt")
        row.log(tags={"nanochat.samples": str(len(pages))})


def log_files(row: Row, run: Run, history: History) -> None:
    """The uncommitted edits, if this checkout has the run's commit, and a finished run's reports."""
    code = history.last_to_save().info["code"] if history.attempts else None
    if code and code.get("git_dirty") and row.tags.get("nanochat.edits") != code["sha256"]:
        before, after = committed_source(code["git_commit"]), stored_source(run, code["sha256"])
        if before and after:
            row.client.log_text(row.id, redact(diff(before, after)), "code/uncommitted.diff")
            row.log(tags={"nanochat.edits": code["sha256"]})
    for kind in (REPORT, "speedrun") if history.finished else ():
        files = run.store.versions(folder := f"{run.folder}/{kind}")
        version = fingerprint(files, "with pictures")  # so that one that was logged without them goes again
        if files and row.tags.get(f"nanochat.{kind}") != version:
            log_report(row, {name: run.store.read(f"{folder}/{name}") for name in files}, kind)
            row.log(tags={f"nanochat.{kind}": version})


def log_checkpoint(row: Row, run: Run, history: History) -> None:
    files = run.store.versions(folder := history.saved()["folder"])
    if files and row.tags.get("nanochat.checkpoint") != fingerprint(files):
        for name in files:
            with run.store.as_file(f"{folder}/{name}") as path:
                row.client.log_artifact(row.id, str(path), "checkpoint")
        row.log(tags={"nanochat.checkpoint": fingerprint(files)})


def log_report(row: Row, files: dict[str, bytes], folder: str) -> None:
    def link(found: re.Match[str]) -> str:
        return f"]({picture_url(row, f'{folder}/{found[1]}')})" if found[1] in files else found[0]

    with TemporaryDirectory() as local:
        for name, data in files.items():
            data = re.sub(r"(?<!\\)]\(([\w-]+\.png)\)", link, data.decode()).encode() if name.endswith(".md") else data
            LocalStore(Path(local)).write(name, data)
        row.client.log_artifacts(row.id, local, folder)


def picture_url(row: Row, path: str) -> str:
    """MLflow draws only a URL with a scheme. One with no host means the page's own server, wherever that is."""
    scheme = "https" if row.client.tracking_uri.startswith("https") else "http"
    return f"{scheme}:get-artifact?run_id={row.id}&path={path}"
