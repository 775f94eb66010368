"""From `--store` to a store."""

import argparse
import os
import uuid
from pathlib import Path

from nanochat.cli.flags import add_fields
from nanochat.config import Execution, home
from nanochat.errors import UserError
from nanochat.storage import LocalStore, Store


def add_store(parser: argparse.ArgumentParser) -> None:
    add_fields(parser, Execution, only=["store"])
    parser.set_defaults(store=None)


def check_writable(store: Store) -> None:
    """Before any long work, see that the store takes a write and gives it back."""
    folder, probe = f"probes/{uuid.uuid4().hex}", os.urandom(16)
    try:
        works = store.create(f"{folder}/probe", probe) and store.read(f"{folder}/probe") == probe
        store.delete(folder)
    except OSError as error:
        raise UserError(
            f"The store {store.uri} cannot be written: {error}. Mend it, or give another --store."
        ) from error
    if not works:
        raise UserError(f"The store {store.uri} does not give back what was written. Give another --store.")


def open_store(location: str | None) -> Store:
    if location and "://" in location:
        raise UserError(f"--store {location} is not a folder. Give a local path.")
    return LocalStore(Path(location) if location else home())
