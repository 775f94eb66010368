"""Make runs save and end, wherever they train, so that nothing relaunches them."""

import argparse
from collections.abc import Mapping

from nanochat.cli.flags import add_store
from nanochat.spot.follow import stop_runs
from nanochat.store.locations import open_store
from nanochat.tracking.terminal import Terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="+", metavar="NAME", help="runs, or patterns such as 'lr-*'")
    add_store(parser)


def run(arguments: argparse.Namespace, terminal: Terminal) -> Mapping[str, object]:
    runs = stop_runs(open_store(arguments.store), arguments.names, terminal)
    return (runs[0] if len(runs) == 1 else {}) | {"runs": runs}
