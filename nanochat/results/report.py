"""report.md and its plots: one run on one page."""

import importlib.util
import logging
import math
import re
from typing import Any

from nanochat.results.compare import Comparison, priced, why_unusable
from nanochat.results.core_results import core_headline
from nanochat.results.series import new_points
from nanochat.results.summary import MIXTURE, Summary, summarize, trained_attempts
from nanochat.results.sweeps import importances
from nanochat.results.tables import (
    COMPARISON_KEY,
    Table,
    as_csv,
    attempts_table,
    chat_table,
    comparison_table,
    core_table,
    cost_table,
    dollars,
    duration,
    figure,
)
from nanochat.store.history import History
from nanochat.store.journal import redact_value
from nanochat.store.records import Settings
from nanochat.store.run import Run

REPORT = "report"  # a folder in the run's

log = logging.getLogger(__name__)


def store_report(run: Run, history: History) -> None:
    for name, data in report_files(history).items():
        run.store.write(f"{run.folder}/{REPORT}/{name}", data)


def refresh_report(run: Run, history: History) -> None:
    """After a change to a run that has one."""
    if history.finished and history.attempts[-1].info["execution"]["report"]:
        try:
            store_report(run, history)
        except Exception as error:
            log.warning("The report was not rewritten: %s", error)


def report_files(history: History) -> dict[str, bytes]:
    summary, files = summarize(history), {}
    result = {
        "status": f"{summary['status']}, step {summary['step']} of {summary['num_iterations']}",
        "val_bpb": figure(summary["val_bpb"], ".4f"),
        "time": duration(summary["wall_s"]),
        "cost": dollars(summary["cost_usd"]),
        "tokens/s": figure(summary["tok_per_sec"], ",.0f"),
        "MFU": figure(summary["mfu"], ".1%"),
        "peak memory": f"{figure(summary['peak_memory_gb'], '.1f')} GB",
    }
    page = [f"# {markdown_text(summary['name'])}", markdown_table([list(result), list(result.values())])]
    page += [MIXTURE] * summary["mixed_code"]
    if importlib.util.find_spec("matplotlib"):
        from nanochat.results.plots import curves

        files["curves.png"] = curves(new_points(history, {}))
        page.append("![Training loss, and val_bpb by step and by what was spent](curves.png)")
    else:
        page.append("The plots need matplotlib; `nanochat report` draws them where it is installed.")
    page += ["## Cost", markdown_table(cost_table(summary)), f"Left out: {summary['ledger']['left_out']}."]
    page += ["## Attempts", markdown_table(attempts_table(summary))]

    if core := summary["core_result"]:
        page += ["## CORE", core_headline(core), markdown_table(core_table(core["tasks"]))]
    if summary["chat_tasks"]:
        page += ["## Chat", f"At step {summary['chat_step']}", markdown_table(chat_table(summary["chat_tasks"]))]
    if samples := [[each["prompt"], each["text"]] for each in summary["samples"]]:
        page += ["## Samples", markdown_table([["prompt", "greedy continuation"], *samples])]
    settings = summary["experiment"] | {f"plan: {key}": value for key, value in summary["plan"].items()}
    page += ["## Settings", markdown_table([["setting", "value"], *map(list, settings.items())])]
    if trained := trained_attempts(summary):
        attempt, choices = trained[-1]
        machine = {key: value for key, value in choices.items() if not isinstance(value, dict | list)}
        machine |= {f"code: {key}": value for key, value in sorted(attempt["code"].items())}
        machine["weights_sha256"] = summary["weights_sha256"]
        page += ["## Hardware and code of the last attempt", markdown_table([["", ""], *map(list, machine.items())])]
    return files | {"report.md": ("\n\n".join(page) + "\n").encode()}


def pipeline_report(name: str, stages: dict[str, dict[str, Any]], histories: list[History]) -> dict[str, bytes]:
    """The stages' totals, then each run's own report."""
    rows = [[stage, duration(spent["wall_s"]), dollars(spent["cost_usd"])] for stage, spent in stages.items()]
    page = [f"# Speedrun {markdown_text(name)}", markdown_table([["stage", "time", "cost"], *rows])]
    files: dict[str, bytes] = {}
    for number, history in enumerate(histories, 1):
        own = report_files(history)
        text = own.pop("report.md").decode().replace("(curves.png)", f"({number}-curves.png)")
        page.append(re.sub("(?m)^#", "##", text))
        files |= {f"{number}-{file}": data for file, data in own.items()}
    return files | {"report.md": "\n\n".join(page).encode()}


def comparison_files(name: str, comparison: Comparison) -> dict[str, bytes]:
    from nanochat.results.plots import frontier

    table = markdown_table(comparison_table(comparison["groups"]))
    page = [f"# Sweep {markdown_text(name)}", table, markdown_text(COMPARISON_KEY)]
    files = {"comparison.csv": as_csv(comparison).encode()}
    if points := priced(comparison["groups"]):
        files["frontier.png"] = frontier(points)
        page.append("![Final val_bpb against dollars](frontier.png)")
    else:
        page.append("There is no plot against dollars until `nanochat reprice` gives the runs a price.")
    page += [markdown_text(f"Left out {run}: {reason}.") for run, reason in comparison["left_out"].items()]
    return files | {"report.md": ("\n\n".join(page) + "\n").encode()}


def search_plots(space: dict[str, Settings], trials: list[Summary]) -> dict[str, bytes]:
    from nanochat.results import plots

    ended = [run for run in trials if run["status"] != "running"]
    scored = [(run["experiment"], math.inf if why_unusable(run) else run["val_bpb"]) for run in ended]
    files = {"progress.png": plots.search_progress(ended)} if not all(map(why_unusable, ended)) else {}
    return files | ({"importance.png": plots.importance(shares)} if (shares := importances(space, scored)) else {})


def markdown_table(rows: Table) -> str:
    lines = ["| " + " | ".join(map(markdown_text, row)) + " |" for row in rows]
    return "\n".join([lines[0], "|" + "---|" * len(rows[0]), *lines[1:]])


def markdown_text(value: object) -> str:
    """Stays text in Markdown: no tags, links, formulas or new cells."""
    escaped = re.sub(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", redact_value(str(value)))
    return re.sub(r"[\x00-\x1f]", " ", escaped.replace("\n", "↵"))
