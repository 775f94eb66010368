"""Parses the command line, runs a command, and turns how it ended into an exit code."""

import atexit
import contextlib
import importlib
import io
import json
import logging
import os
import subprocess
import sys
import traceback
from argparse import Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable
from functools import cache
from typing import NoReturn

from nanochat import __version__, stored_code
from nanochat.cli.flags import Parser, without
from nanochat.cloud import known_cloud
from nanochat.config import Execution, comma_list, read_fields
from nanochat.errors import (
    EXIT_FAILED,
    EXIT_RESUMABLE,
    EXIT_STOPPED,
    EXIT_USAGE,
    BudgetReached,
    Diverged,
    Exit,
    HubUnavailable,
    Interrupted,
    RankLost,
    RunFailed,
    Stopped,
    StoreUnavailable,
    UserError,
    not_installed,
)
from nanochat.stop import Stop, clock
from nanochat.store.journal import redact
from nanochat.store.locations import caches_in_use
from nanochat.store.provenance import own_commit
from nanochat.store.source import own_source
from nanochat.tracking.terminal import Terminal
from nanochat.train.callbacks.watchdog import Watchdog

NEED_NO_CACHES = ("store", "show", "sync", "ui", "chat", "serve")  # and may run for days

# Each names a module here with `add_arguments` and `run`, which imports torch only once it runs.
GROUPS = {
    "train": "train launch sweep tune speedrun plan prepare work",
    "watch and keep house": "runs show stop sync report rm store",
    "compare and cost": "ui compare code estimate budget prices reprice",
    "use a model": "eval sft chat serve import_ export",
    "check a machine": "doctor bench",
}
COMMANDS = [name for names in GROUPS.values() for name in names.split()]


@cache
def build_parser(only: str | None = None) -> Parser:
    """For one command, so that it loads no other's code; or else for all."""
    wanted = [name for name in COMMANDS if name.rstrip("_") == only] or COMMANDS
    modules = {name: importlib.import_module(f"nanochat.cli.{name}") for name in wanted}
    listing = "\n\n".join(
        f"{group}:" + "".join(f"\n  {name.rstrip('_'):<10}{modules[name].__doc__}" for name in names.split())
        for group, names in GROUPS.items()
        if wanted is COMMANDS
    )
    about = "Train and compare nanochat models."
    parser = Parser(prog="nanochat", description=about, epilog=listing, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND", help="one of those below")
    for name, module in modules.items():
        command = commands.add_parser(name.rstrip("_"), description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print one JSON object, and all else on stderr")
        command.set_defaults(run=module.run)
    return parser


def main(argv: list[str] | None = None, start: Callable[..., int] = subprocess.call) -> int:
    """Run a command line and return its exit code. `start` runs it instead, if it is for a run's stored code."""
    argv = sys.argv[1:] if argv is None else argv
    # Of a run's processes, the first speaks, and the first on each machine reports errors that all share.
    leads, speaks_for_machine = (os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK"))
    started, terminal, log = clock.start(), Terminal(), logging.getLogger("nanochat")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a sample in Greek, on a terminal that has none
    try:
        arguments = build_parser(*argv[:1]).parse_args(argv)
        arguments.started, arguments.argv, terminal = started, argv, Terminal(to_stderr=arguments.json, quiet=not leads)
        arguments.stop = Stop()  # signals, notices, the launcher's death and the budget all ask through this one
        own_source(), own_commit()  # before the user has time to edit anything
        log.addHandler(terminal)
        log.setLevel(logging.INFO if leads else logging.ERROR)
        log.propagate = False
        if maker := _whose_code(arguments, terminal):
            command, environment = stored_code.command_for(maker, without(argv, "--stored-code", "--mix-code"))
            return start(command, env=environment)
        try:
            caches = contextlib.nullcontext() if arguments.command in NEED_NO_CACHES else caches_in_use()
            with caches, contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
                code, result = 0, arguments.run(arguments, terminal)
        except Exit as ending:
            code, result = ending.code, ending.result and ending.result | {"exit_code": ending.code}
        if arguments.json and leads and result is not None:
            print(json.dumps(result))
        return code
    except (Exception, Interrupted, KeyboardInterrupt) as error:
        code, message = _explain(error)
        if speaks_for_machine or not isinstance(error, UserError | Interrupted | Diverged | RankLost):
            terminal.complain(message, "yellow" if code == EXIT_RESUMABLE else "red")
        if leads and "--json" in argv:
            print(json.dumps({"error": redact(message.removeprefix("error: ")), "exit_code": code}))
        return code
    finally:
        log.removeHandler(terminal)


def _whose_code(arguments: Namespace, terminal: Terminal) -> stored_code.Maker | None:
    """The run whose stored code takes this command over, or None to go on with this code.

    `export` keeps its own wrappers, and a job's VM chooses for itself.
    """
    given, command = vars(arguments), arguments.command
    trains = command in ("train", "sft", "speedrun") and not (given.get("mix_code") or given.get("preview"))
    if command in ("export", "launch") or given.get("sky") or not (trains or given.get("stored_code")):
        return None
    execution, stop = read_fields(Execution, given), arguments.stop
    watchdog = Watchdog(execution, stop, terminal, arguments.started)  # since the store may hang
    with stop.on_signals(), watchdog.running(), stop.interruptible():
        if not execution.stored_code:
            return stored_code.of_resume(execution.run_name, execution.store, known_cloud(execution.cloud))
        model = execution.from_ or given.get("model")
        axes = dict(axis.lstrip("-").partition("=")[::2] for axis in given.get("vary", []))
        models = comma_list(axes.get("from")) or ([model] if model else [])
        return stored_code.of_named(execution.run_name, given.get("name"), models, execution.store)


def _become(command: list[str], env: dict[str, str]) -> NoReturn:
    """In this very process, so that signals, the terminal and the exit code are the other code's."""
    sys.stdout.flush()
    os.execve(command[0], command, env)


def _explain(error: BaseException) -> tuple[int, str]:
    match error:
        case UserError():
            return EXIT_USAGE, f"error: {error}"
        case ModuleNotFoundError(name=str(name)) if not name.startswith("nanochat"):
            return _explain(not_installed(name))
        case BudgetReached():
            remedy = "Raise the limit and run the command again to continue"
            return EXIT_STOPPED, f"Stopped at the budget: {error}. {remedy}."
        case Stopped():
            return EXIT_STOPPED, f"Stopped by {error}. Run or launch it again to continue."
        case HubUnavailable():
            return EXIT_RESUMABLE, f"The hub is busy or away ({error}). Run the same command later to continue."
        case Interrupted() | KeyboardInterrupt():
            return EXIT_RESUMABLE, f"Interrupted ({str(error) or 'SIGINT'}). Run the same command to continue."
        case StoreUnavailable():
            remedy = "Once it is back, run the same command to continue"
            return EXIT_RESUMABLE, f"The store is unavailable ({error}). {remedy}."
        case RunFailed() | OSError():
            return EXIT_FAILED, f"error: {error}"
    return EXIT_FAILED, "".join(traceback.format_exception(error))


def run() -> NoReturn:
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")  # before torch loads
    code = main(start=_become)
    if code == 0:
        atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    # An orderly exit would wait for threads that are stuck on the network, and Arrow's can abort it.
    os._exit(code)
