"""Bring a store's runs into MLflow; as often as you like, with no duplicates."""

import argparse
from collections.abc import Mapping

from nanochat.cli.flags import add_store, add_switch
from nanochat.store.locations import awaited_store, open_store
from nanochat.tracking.mlflow.sync import sync
from nanochat.tracking.terminal import Terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="runs to bring; by default all")
    add_store(parser)
    add_switch(parser, "--watch", "keep going until Ctrl-C")


def run(arguments: argparse.Namespace, terminal: Terminal) -> Mapping[str, object]:
    store = (awaited_store if arguments.watch else open_store)(arguments.store)
    return sync(store, arguments.names, arguments.watch, arguments.stop, terminal)
