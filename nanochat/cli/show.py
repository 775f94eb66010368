"""Show one run, also while it trains."""

import argparse
from collections.abc import Mapping
from contextlib import suppress

from nanochat.cli.flags import add_store, add_switch
from nanochat.errors import Interrupted
from nanochat.results.summary import MIXTURE, summarize
from nanochat.results.tables import attempts_table, cost_table
from nanochat.spot.follow import follow
from nanochat.store.locations import awaited_store, open_store
from nanochat.store.run import Run
from nanochat.tracking.printouts import print_summary
from nanochat.tracking.terminal import Terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="the run's name")
    add_switch(parser, "--follow", "first print its progress as it comes, until it ends")
    add_store(parser)


def run(arguments: argparse.Namespace, terminal: Terminal) -> Mapping[str, object]:
    store = (awaited_store if arguments.follow else open_store)(arguments.store)
    if arguments.follow:
        with suppress(Interrupted), arguments.stop.on_signals(), arguments.stop.interruptible():
            with terminal.showing_progress():
                follow(Run(store, arguments.name), terminal)
            terminal.say("")
    summary = summarize(Run(store, arguments.name).history())
    if not arguments.json:
        print_summary(summary, store.uri, terminal)
        if summary["mixed_code"]:
            terminal.say(MIXTURE, "bold")
        for header, *rows in (attempts_table(summary), cost_table(summary)):
            terminal.say("")
            terminal.table(header, rows)
        terminal.say(f"Left out: {summary['ledger']['left_out']}.\n")
        terminal.samples(summary["samples"])
        for warning in summary["warnings"]:
            terminal.say(f"warning: {warning}", "yellow")
        for attempt in [attempt for attempt in summary["attempts"] if attempt["traceback"]][-1:]:
            terminal.say(f"\nAttempt {attempt['attempt']} ended here:\n{attempt['traceback']}")
    return summary
