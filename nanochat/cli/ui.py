"""Serve MLflow's table of the runs, and keep it in sync with the store until Ctrl-C."""

import argparse
import sys
from collections.abc import Mapping

from nanochat.cli.flags import add_store, add_switch, whole_number
from nanochat.errors import UserError
from nanochat.store.locations import open_store
from nanochat.tracking.mlflow.ui import ui
from nanochat.tracking.terminal import Terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)
    parser.add_argument("--host", default="127.0.0.1", help="(default: 127.0.0.1, which only this machine can reach)")
    parser.add_argument("--port", type=whole_number, default=5000, metavar="N", help="(default: 5000)")
    add_switch(parser, "--open", "open the table in a browser; by default when run from a terminal", default=None)


def run(arguments: argparse.Namespace, terminal: Terminal) -> Mapping[str, object]:
    if not (0 < arguments.port < 2**16 and arguments.host):
        raise UserError("Give a --port from 1 to 65535, and a --host such as 127.0.0.1.")
    browse = sys.stdout.isatty() if arguments.open is None else arguments.open
    return ui(open_store(arguments.store), arguments.host, arguments.port, browse, arguments.stop, terminal)
