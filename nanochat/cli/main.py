"""Parses the command line, runs a command, and turns how it ended into an exit code."""

import contextlib
import importlib
import json
import logging
import os
import sys
import time
import traceback
from typing import NoReturn

from nanochat import __version__
from nanochat.cli.flags import Parser
from nanochat.errors import EXIT_FAILED, EXIT_RESUMABLE, EXIT_USAGE, Interrupted, RunFailed, StoreUnavailable, UserError
from nanochat.tracking.console import Terminal

# Each names a module here with `add_arguments` and `run`, which imports torch only once it runs.
COMMANDS = ("plan", "prepare", "train", "runs", "show", "sync", "eval")


def build_parser() -> Parser:
    parser = Parser(prog="nanochat", description="Train and compare nanochat models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"nanochat.cli.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print one JSON object, and all else on stderr")
        command.set_defaults(run=module.run)
    return parser


def main(argv: list[str] | None = None) -> int:
    """Run a command line and return its exit code."""
    started, terminal, log = time.time(), Terminal(), logging.getLogger("nanochat")
    try:
        arguments = build_parser().parse_args(argv)
        arguments.started, terminal = started, Terminal(to_stderr=arguments.json)
        log.addHandler(terminal)
        log.setLevel(logging.INFO)
        log.propagate = False
        with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
            result = arguments.run(arguments, terminal)
        if arguments.json:
            print(json.dumps(result))
        return 0
    except UserError as error:
        terminal.complain(f"error: {error}")
        return EXIT_USAGE
    except StoreUnavailable as error:
        terminal.complain(f"The store is unavailable ({error}). Once it is back, run the same command to continue.")
        return EXIT_RESUMABLE
    except (RunFailed, OSError) as error:
        terminal.complain(f"error: {error}")
        return EXIT_FAILED
    except (Interrupted, KeyboardInterrupt) as error:
        terminal.complain(f"Interrupted ({str(error) or 'SIGINT'}). Run the same command to continue.", "yellow")
        return EXIT_RESUMABLE
    except Exception:
        terminal.complain(traceback.format_exc(), "")
        return EXIT_FAILED
    finally:
        log.removeHandler(terminal)


def run(argv: list[str] | None = None) -> NoReturn:
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")  # before torch loads
    code = main(argv)
    if code == 0:
        sys.exit(0)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(code)  # an orderly exit would wait for threads that may be stuck on the network
