"""Show what a store holds, or clear its caches."""

import argparse
from collections.abc import Mapping

from nanochat.cli.flags import add_store, add_switch
from nanochat.store.locations import open_store
from nanochat.tracking.terminal import Terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_switch(parser, "--clear-caches", "delete what a run can make again: tokenizers, rows and compiled code")
    add_switch(parser, "--yes", "do not ask")
    add_store(parser)


def run(arguments: argparse.Namespace, terminal: Terminal) -> Mapping[str, object]:
    from nanochat.housekeeping import show_store

    return show_store(open_store(arguments.store), arguments.clear_caches, arguments.yes, terminal)
