"""Makes a run's text and bundle reachable from a VM, which has the checkout and the store, and nothing else of ours."""

import os
import subprocess
from collections.abc import Callable
from pathlib import Path

from nanochat.config import flag, user_path
from nanochat.data import streamed
from nanochat.data.files import File, files_under, list_files
from nanochat.data.readers import Reading
from nanochat.data.readers.columns import TextColumn
from nanochat.data.sources import BUILTIN, is_local
from nanochat.errors import UserError
from nanochat.evals.core.bundle import load_tasks
from nanochat.results.tables import megabytes
from nanochat.spot.skypilot import checkout
from nanochat.store.locations import UPLOADED_TEXT
from nanochat.store.storage import Store, fingerprint
from nanochat.train.settings import Point


def text_for_vm(point: Point, name: str, store: Store | None, may_upload: Callable[[str], bool]) -> str | None:
    """What the VM should be given for `data` or `val_data`, if that is not what the user gave."""
    location, experiment = getattr(point.experiment, name), point.experiment
    if location and location.startswith(streamed.PREFIX):
        path = user_path(location.split(":")[1])
        if path.is_dir() and not _travels(list(files_under(path).values())):
            raise UserError(f"{flag(name)} {location} is a folder on this machine. Name its files, without hf:.")
    if not location or location == BUILTIN or not is_local(location):
        return None
    listing = list_files(location, flag(name), Reading(TextColumn(experiment.text_column), experiment.encoding), None)
    if _travels(listing.files):
        return os.path.relpath(listing.location, checkout())

    top = Path(os.path.commonpath([file.path.parent for file in listing.files]))
    files = {file.path.relative_to(top).as_posix(): file for file in listing.files}
    folder = f"{UPLOADED_TEXT}/{fingerprint({key: file.identity() for key, file in files.items()})}"
    there = store.sizes(folder) if store else {}
    if missing := {key: file for key, file in files.items() if there.get(key) != file.size}:
        size = megabytes(sum(file.size for file in missing.values()))
        if not (store and may_upload(f"{flag(name)} {location} is only on this machine. Upload its {size}?")):
            raise UserError(
                f"{flag(name)} {location} is only on this machine, where a VM cannot reach it. "
                f"Pass --upload-text to copy its {size} to the store, or give an s3:// address."
            )
        for key, file in missing.items():
            store.upload(f"{folder}/{key}", file.path)
    assert store
    return f"{store.uri}/{folder}/**/*"


def bundle_for_vm(location: str | None) -> str | None:
    if not location:
        return None
    load_tasks(location, [], 1)
    if "://" in location:
        return None
    path = user_path(location)
    if not _travels(list(files_under(path).values()) if path.is_dir() else [File(location, 0, path)]):
        raise UserError(f"--eval-bundle {location} is only on this machine. Give a URL, or move it into the checkout.")
    return os.path.relpath(path, checkout())


def _travels(files: list[File]) -> bool:
    """SkyPilot copies the checkout, less what git ignores."""
    if not all(file.path.resolve().is_relative_to(checkout()) for file in files):
        return False
    if not (checkout() / ".git").exists():
        return True
    names = "\0".join(str(file.path.resolve()) for file in files).encode()
    ignored = subprocess.run(["git", "check-ignore", "-z", "--stdin"], cwd=checkout(), input=names, capture_output=True)
    return not ignored.stdout
