"""List the runs in a store."""

import argparse
import logging
from typing import Any

from nanochat.cli.stores import add_store, open_store
from nanochat.errors import UserError
from nanochat.run import Run, run_names
from nanochat.tracking.console import Terminal, dollars, duration, figure
from nanochat.tracking.summary import summarize

add_arguments = add_store
log = logging.getLogger(__name__)


def run(arguments: argparse.Namespace, terminal: Terminal) -> dict[str, Any]:
    store, summaries = open_store(arguments.store), []
    for name in run_names(store):
        try:
            if history := Run(store, name).read():
                summaries.append(summarize(history))
        except UserError as error:
            log.warning("%s", error)
    summaries.sort(key=lambda summary: summary["created"])
    if not summaries:
        terminal.say(f"No runs in {store.uri} yet. `nanochat train --preset main` makes one.")
    elif not arguments.json:
        terminal.table(["name", "status", "step", "val_bpb", "tok/s", "time", "cost"], list(map(_row, summaries)))
    return {"runs": summaries}


def _row(summary: dict[str, Any]) -> list[str]:
    return [
        summary["name"],
        summary["status"],
        f"{summary['step']}/{summary['num_iterations']}",
        figure(summary["val_bpb"], ".4f"),
        figure(summary["tok_per_sec"], ",.0f"),
        duration(summary["wall_s"]),
        dollars(summary["cost_usd"]),
    ]
