"""Make a run of a model in upstream nanochat's cache folder, without executing any of it."""

import argparse
from collections.abc import Mapping

from nanochat.cli.flags import add_store
from nanochat.config import user_path
from nanochat.tracking.terminal import Terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help="upstream's cache folder, such as ~/.cache/nanochat")
    parser.add_argument("--run-name", required=True, metavar="NAME")
    parser.add_argument(
        "--checkpoint", metavar="STAGE/TAG", help="such as base/d24 or sft/d24, if the folder has several"
    )
    add_store(parser)


def run(arguments: argparse.Namespace, terminal: Terminal) -> Mapping[str, object]:
    from nanochat.export.upstream_runs import import_model

    source = user_path(arguments.folder), arguments.checkpoint
    return import_model(*source, arguments.run_name, arguments.store, arguments.stop, terminal, arguments.started)
