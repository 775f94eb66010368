"""From `--store` to a store."""

import argparse
from pathlib import Path

from nanochat.cli.flags import add_fields
from nanochat.config import Execution, home
from nanochat.errors import UserError
from nanochat.storage import LocalStore, Store


def add_store(parser: argparse.ArgumentParser) -> None:
    add_fields(parser, Execution, only=["store"])
    parser.set_defaults(store=None)


def open_store(location: str | None) -> Store:
    if location and "://" in location:
        raise UserError(f"--store {location} is not a folder. Give a local path.")
    return LocalStore(Path(location) if location else home())
