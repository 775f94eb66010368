"""Delete runs, or only their checkpoints or optimizer state."""

import argparse
from collections.abc import Mapping

from nanochat.cli.flags import add_store, add_switch
from nanochat.store.locations import open_store
from nanochat.tracking.terminal import Terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="+", metavar="NAME", help="runs, or patterns such as 'lr-*'")
    parser.add_argument("--only", choices=("checkpoints", "optimizer"), help="keep the rest of each run")
    add_switch(parser, "--yes", "do not ask")
    add_store(parser)


def run(arguments: argparse.Namespace, terminal: Terminal) -> Mapping[str, object]:
    from nanochat.housekeeping import remove_runs

    return remove_runs(open_store(arguments.store), arguments.names, arguments.only, arguments.yes, terminal)
