"""Which code and which process made a result."""

import os
import platform
import re
from functools import cache
from pathlib import Path

from nanochat import __version__
from nanochat.errors import StoreUnavailable, UserError
from nanochat.store.history import AttemptLog, History
from nanochat.store.imports import reached_in
from nanochat.store.records import CodeVersion, Process
from nanochat.store.requests import this_job
from nanochat.store.run import Run
from nanochat.store.source import (
    essence_sha256,
    git,
    own_source,
    require_whole_source,
    source_sha256,
    stored_source,
    training_source_sha256,
)

COMMIT_VARIABLE = "NANOCHAT_COMMIT"  # for a copy that has no .git; a + at its end marks uncommitted edits


def code_sha256() -> str:
    """Of the whole source, uncommitted edits included."""
    return source_sha256(own_source())


@cache
def training_sha256() -> str:
    require_whole_source()
    return training_source_sha256(own_source())


def other_code(run: Run, history: History) -> AttemptLog | None:
    """The attempt that made the run's newest weights, unless its code trains as this does."""
    if all(each.info["code"].get("training_sha256") == training_sha256() for each in history.attempts):
        return None
    # A kill can come between a save and its line in the journal.
    listed = re.findall(r"attempt(\d+)-step\d+/manifest", " ".join(run.store.sizes(f"{run.folder}/checkpoints")))
    saved = [each for each in history.attempts if each.last("checkpoint") or each.number in map(int, listed)]
    if not saved or (code := saved[-1].info["code"])["sha256"] == "unknown":
        return None
    if code.get("training_sha256") == training_sha256():
        return None
    files = stored_source(run, code["sha256"])  # hashed afresh, since another Python spells the same code otherwise
    return None if files and training_source_sha256(files) == training_sha256() else saved[-1]


def check_same_code(run: Run, history: History) -> None:
    """Before this code adds to a run, or gives its results as its own."""
    if not (attempt := other_code(run, history)):
        return
    if history.finished:
        raise UserError(
            f"{run.name} was trained by other code, so its results are not yours. Give another --run-name to train "
            f"with your code. `nanochat show {run.name}` shows the old results."
        )
    if this_job() and stored_source(run, attempt.info["code"]["sha256"]):  # so that the job is launched again
        raise StoreUnavailable(f"the stored source of {run.name} could not be read at first")
    if "training_sha256" in attempt.info["code"]:  # the first release kept no source, and has only the model's probe
        raise UserError(
            f"{run.name} was begun by other code. Add --run-name {run.name} --stored-code to go on with that, or "
            "--mix-code to go on with yours; or give another --run-name."
        )


@cache
def model_code_sha256() -> str:
    """Of gpt.py and all that it imports."""
    return essence_sha256(reached_in(own_source(), ["nanochat/model/gpt.py"]))


@cache
def own_commit() -> str:
    commit = git("rev-parse", "HEAD").decode().strip()
    return commit + "+" * bool(git("status", "--porcelain", "--", *{name.partition("/")[0] for name in own_source()}))


def code_version() -> CodeVersion:
    version: CodeVersion = {"version": __version__, "sha256": code_sha256(), "training_sha256": training_sha256()}
    if commit := own_commit() or os.environ.get(COMMIT_VARIABLE, ""):
        version |= {"git_commit": commit.removesuffix("+"), "git_dirty": commit.endswith("+")}
    return version


def this_process() -> Process:
    return {"host": platform.node(), "pid": os.getpid(), "pid_space": _pid_space()}


def is_known_dead(process: Process) -> bool:
    """True only for a process of this machine that no longer exists."""
    if not process.get("pid_space") or process["pid_space"] != _pid_space():
        return False
    try:
        os.kill(process["pid"], 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _pid_space() -> str | None:
    """Names the boot and container within which a process id has meaning."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + str(Path("/proc/self/ns/pid").readlink())
    except OSError:
        return None
