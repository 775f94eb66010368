"""Show or restore the source that made a run."""

import argparse
from collections.abc import Mapping

from nanochat.cli.flags import add_store, whole_number
from nanochat.config import user_path
from nanochat.errors import UserError
from nanochat.store.locations import open_store
from nanochat.store.records import CodeVersion
from nanochat.store.run import Run
from nanochat.store.source import Files, diff, own_source, stored_source, training_source_sha256
from nanochat.store.storage import LocalStore
from nanochat.tracking.terminal import Terminal, plain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="the run's name")
    parser.add_argument(
        "--diff", nargs="?", const="", metavar="OTHER", help="what changes from this run to another, or to your code"
    )
    parser.add_argument("--out", metavar="DIR", help="write the source to this empty folder")
    parser.add_argument("--attempt", type=whole_number, metavar="N", help="by default the last that saved weights")
    add_store(parser)


def run(arguments: argparse.Namespace, terminal: Terminal) -> Mapping[str, object]:
    store = open_store(arguments.store)
    version, files = _source_of(Run(store, arguments.name), arguments.attempt)
    other = _source_of(Run(store, arguments.diff), None)[1] if arguments.diff else own_source()
    changed = [name for name in sorted({*files, *other}) if files.get(name) != other.get(name)]
    trains_alike = training_source_sha256(files) == training_source_sha256(other)
    result = {"name": arguments.name, **version, "changed": changed, "trains_alike": trains_alike}
    if arguments.out:
        out = LocalStore(user_path(arguments.out))
        if out.root.exists() and (out.root.is_file() or any(out.root.iterdir())):
            raise UserError(f"{out.uri} is not empty. Give --out a new folder.")
        for name, data in files.items():
            out.write(name, data)
        result["out"] = out.uri
        terminal.say(f"Wrote {out.uri}. In that folder, `python -m nanochat` runs this code.")
    if arguments.diff is not None:
        result["diff"] = patch = diff(files, other)
        print("" if arguments.json else plain(patch, str).plain, end="")
    elif not arguments.out:
        terminal.fields({**version, "differs from yours in": ", ".join(changed) or "nothing"})
        terminal.say(f"That can{'not' * trains_alike} change the weights." if changed else "")
    return result


def _source_of(run: Run, number: int | None) -> tuple[CodeVersion, Files]:
    history = run.history()
    if not (attempt := next((each for each in history.attempts if each.number == number), None)):
        if number is not None or not history.attempts:
            raise UserError(f"{run.name} has no such attempt. `nanochat show {run.name}` lists them.")
        attempt = history.last_to_save()
    version = attempt.info["code"]
    if files := stored_source(run, version["sha256"]):
        return version, files
    commit = version.get("git_commit", "unknown") + ", with uncommitted edits" * version.get("git_dirty", False)
    raise UserError(
        f"{run.name} has no source: it was imported, or made by a release that stored none. Its commit is {commit}."
    )
