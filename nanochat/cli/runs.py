"""List the runs in a store."""

import argparse
from collections.abc import Mapping
from datetime import datetime

from nanochat.cli.flags import add_store
from nanochat.results.core_results import is_partial
from nanochat.results.index import all_summaries
from nanochat.results.summary import Summary, last_active
from nanochat.results.tables import dollars, duration, figure
from nanochat.store.locations import open_store
from nanochat.tracking.terminal import Terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--since", type=_date, default=0, metavar="DATE", help="runs that trained since YYYY-MM-DD")
    add_store(parser)


def run(arguments: argparse.Namespace, terminal: Terminal) -> Mapping[str, object]:
    store = open_store(arguments.store)
    summaries = [each for each in all_summaries(store) if last_active(each) >= arguments.since]
    costs = [each["cost_usd"] for each in summaries if each["attempts"]]
    known, unpriced = sum(filter(None, costs), 0.0), costs.count(None)
    if not summaries:
        when = "since then" if arguments.since else "yet. `nanochat train --preset main` makes one"
        terminal.say(f"No runs in {store.uri} {when}.")
    elif not arguments.json:
        header = ["name", "began", "status", "step", "val_bpb", "CORE", "tok/s", "time", "cost"]
        terminal.table(header, list(map(_row, summaries)))
        terminal.say(f"Total: {dollars(known)}" + f", and {unpriced} run(s) of unknown cost" * bool(unpriced) + ".")
    return {"runs": summaries, "total_cost_usd": None if unpriced else known, "known_cost_usd": known}


def _date(text: str) -> float:
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError) as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a date like 2026-01-31") from error


def _row(summary: Summary) -> list[str]:
    core = summary["core_result"]
    step = f" (step {core['step']})" if core and core["step"] != summary["step"] else ""
    return [
        summary["name"],
        f"{datetime.fromtimestamp(summary['created']):%Y-%m-%d %H:%M}",
        summary["status"],
        f"{summary['step']}/{summary['num_iterations']}",
        figure(summary["val_bpb"], ".4f"),
        figure(core and core["core"], ".4f") + step + " (partial)" * bool(core and is_partial(core)),
        figure(summary["tok_per_sec"], ",.0f"),
        duration(summary["wall_s"]),
        dollars(summary["cost_usd"]),
    ]
