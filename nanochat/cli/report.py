"""Write a run's report.md, with its plots."""

import argparse
from collections.abc import Mapping

from nanochat.cli.flags import add_store
from nanochat.config import user_path
from nanochat.results.report import report_files
from nanochat.store.locations import open_store
from nanochat.store.run import Run
from nanochat.store.storage import LocalStore
from nanochat.tracking.terminal import Terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="the run's name")
    parser.add_argument("--out", metavar="FOLDER", help="where to write; by default reports/NAME")
    add_store(parser)


def run(arguments: argparse.Namespace, terminal: Terminal) -> Mapping[str, object]:
    history = Run(open_store(arguments.store), arguments.name).history()
    out = LocalStore(user_path(arguments.out or f"reports/{arguments.name}"))
    for name, data in report_files(history).items():
        out.write(name, data)
    terminal.say(f"Wrote {out.uri}/report.md")
    return {"report": f"{out.uri}/report.md"}
