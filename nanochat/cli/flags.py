"""Flags from the settings' dataclasses, in every spelling that people and MLflow use."""

import argparse
import difflib
import logging
import math
import re
from collections.abc import Callable, Collection
from configparser import ConfigParser
from dataclasses import fields
from decimal import Decimal, InvalidOperation
from functools import wraps
from types import NoneType
from typing import Any, NoReturn, get_args

from nanochat.config import AUTO, WHAT_IT_MEASURES, Execution, Experiment, Sampling, as_flags, flag
from nanochat.errors import UserError
from nanochat.presets import CAVEATS, PRESETS
from nanochat.spot.task import Task
from nanochat.store.records import Settings
from nanochat.train.settings import merge_settings

# Of the execution settings: those that `eval` takes, and those that `sft` does not.
EVAL_EXECUTION = (
    "store",
    "stored_code",
    "mix_code",
    "device",
    "dtype",
    "device_batch_size",
    "attention",
    "eval_bundle",
    "tracking",
    "cloud",
    "notice_wait_seconds",
    "stall_seconds",
)
PRETRAINING_ONLY = (*WHAT_IT_MEASURES[1:], "dry_run", "project_steps", "from_")
MAX_WORKERS = 64
_SWITCH_VALUES = ConfigParser.BOOLEAN_STATES  # 1, yes, true and on, and their opposites


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = [re.sub(r"^--[\w-]+", lambda name: name[0].replace("_", "-"), word) for word in args]
        takes_names = any(not action.option_strings and action.nargs != argparse.PARSER for action in self._actions)
        if takes_names:  # a name after a switch is not its value
            switches = {name for name, action in self._option_string_actions.items() if action.type is switch}
            pairs = zip(words, [*words[1:], ""], strict=False)
            words = [word + "=1" * (word in switches and then.lower() not in _SWITCH_VALUES) for word, then in pairs]
        parsed, unknown = super().parse_known_args(words, namespace)
        if unknown:
            self.error(f"unknown argument {unknown[0]}{did_you_mean(unknown[0], self._option_string_actions)}")
        return parsed, unknown

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def did_you_mean(word: str, names: Collection[str]) -> str:
    """Names that have the word as a part, or else that are spelt much like it."""
    bare = {name.strip("-").replace("_", "-"): name for name in names}
    word = word.partition("=")[0].strip("-").replace("_", "-").replace("learning-rate", "lr")
    close = [each for each in bare if f"-{word}-" in f"-{each}-"] or difflib.get_close_matches(word, bare, 1, 0.7)
    return f" (did you mean {' or '.join(bare[each] for each in close[:5])}?)" if close else ""


def switch(text: str) -> bool:
    if text.lower() not in _SWITCH_VALUES:
        raise argparse.ArgumentTypeError(f"{text!r} is neither on nor off; use 1 or 0")
    return _SWITCH_VALUES[text.lower()]


def _switch_or_auto(text: str) -> bool | None:
    return None if text.lower() == "auto" else switch(text)


def whole_number(text: str) -> int:
    """Also as `1e6` or `12.0`."""
    try:
        number = Decimal(text)
        if number.is_finite() and number.adjusted() < 19 and number == int(number):
            return int(number)
    except InvalidOperation:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at most 19 digits")


def _or_auto(convert: Any, auto: int | None) -> Callable[[str], Any]:
    return wraps(convert)(lambda text: auto if text.lower() == "auto" else convert(text))


def add_switch(parser: Any, name: str, help: str, convert: Callable[[str], Any] = switch, default: Any = False) -> None:
    parser.add_argument(name, nargs="?", const=True, default=default, type=convert, metavar="0|1", help=help)


def add_fields(parser: Any, settings: type, only: Collection[str] | None = None) -> None:
    """A flag that is not given stays out of the result, so that a preset's value can stand."""
    for spec in fields(settings):
        if only is not None and spec.name not in only:
            continue
        kinds = get_args(spec.type) or (spec.type,)
        help = spec.metadata["help"] + ("" if spec.default is None else f" (default: {spec.default})")
        if bool in kinds:
            add_switch(parser, flag(spec.name), help, _switch_or_auto if len(kinds) > 1 else switch, argparse.SUPPRESS)
        else:
            convert, name = {int: (whole_number, "N"), float: (float, "X"), str: (str, "TEXT")}[kinds[0]]
            if spec.metadata.get("takes_auto"):
                convert = _or_auto(convert, AUTO)
            elif kinds == (float, NoneType):
                convert = _or_auto(convert, None)
            name = "|".join(spec.metadata.get("choices", [name]))
            options = {"dest": spec.name, "type": convert, "default": argparse.SUPPRESS, "metavar": name, "help": help}
            parser.add_argument(flag(spec.name), **options)


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--preset", choices=PRESETS, help="start from these settings; any flag overrides them")
    add_fields(parser.add_argument_group("experiment (fixed for the run)"), Experiment)
    add_fields(parser.add_argument_group("execution (may change on resume)"), Execution)


def add_launch_arguments(parser: argparse.ArgumentParser, about_the_task: str) -> None:
    add_switch(parser, "--check", "stop after the checks and the quote")
    parser.add_argument("--sky", metavar="YAML", help=about_the_task)
    parser.add_argument(
        "--sky-args", default="", metavar="TEXT", help="more for sky jobs launch, as --sky-args='--infra aws'"
    )
    add_switch(parser, "--upload-text", "copy local text to the store for the VM, without asking")
    add_switch(parser, "--prepare", "first prepare the text here, if that costs less (default: 1)", default=True)
    add_switch(parser, "--yes", "do not ask before spending")


def launch_switches(arguments: argparse.Namespace) -> dict[str, Any]:
    switches = {name: getattr(arguments, name) for name in ("upload_text", "prepare", "yes")}
    return switches | {"only_check": arguments.check}


def add_worker_arguments(parser: argparse.ArgumentParser) -> None:
    """For `sweep` and `tune`, whose --max-dollars limits all of their runs together."""
    parser.add_argument(
        "--name", help="the runs' names start with this; by default it is derived from settings and code"
    )
    about = "share the runs among N processes here, a GPU each, or N machines with --sky (default: 1)"
    parser.add_argument("--workers", type=whole_number, default=1, metavar="N", help=about)
    parser.add_argument("--max-dollars-per-run", type=float, metavar="X", help="--max-dollars is for all runs together")
    add_launch_arguments(parser, "make the workers managed jobs of this task")


def worker_options(arguments: argparse.Namespace) -> dict[str, Any]:
    per_run, task = arguments.max_dollars_per_run, arguments.sky and Task(arguments.sky, arguments.sky_args)
    if not 1 <= arguments.workers <= MAX_WORKERS or not (per_run is None or 0 < per_run < math.inf):
        raise UserError(f"--workers must be from 1 to {MAX_WORKERS}, and --max-dollars-per-run above 0.")
    if task:
        vars(arguments).update({"store": task.store} | vars(arguments), preset=arguments.preset or task.preset)
    return {
        "max_dollars": Execution(max_dollars=vars(arguments).pop("max_dollars", None)).max_dollars,  # not a run's
        "max_dollars_per_run": per_run,
        "flags": given_flags(arguments),
        "workers": arguments.workers,
        "task": task,
        "switches": launch_switches(arguments),
    }


def given_settings(arguments: argparse.Namespace) -> Settings:
    names = [spec.name for kind in (Experiment, Execution) for spec in fields(kind)]
    return {name: value for name, value in vars(arguments).items() if name in names}


def given_flags(arguments: argparse.Namespace) -> list[str]:
    """For a `train` in another process."""
    return as_flags(({"preset": arguments.preset} if arguments.preset else {}) | given_settings(arguments))


def without(argv: list[str], *switches: str) -> list[str]:
    """For code that may be older than these switches."""
    kept, follows = [], False
    for word in argv:
        is_it = word.partition("=")[0].replace("_", "-") in switches
        if not (is_it or (follows and word.lower() in _SWITCH_VALUES)):
            kept.append(word)
        follows = is_it and "=" not in word
    return kept


def add_store(parser: argparse.ArgumentParser) -> None:
    add_fields(parser, Execution, only=["store"])
    parser.set_defaults(store=None)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="M", help="a run's name, an MLflow run id, or a checkpoint")
    add_fields(parser, Sampling)
    add_fields(parser, Execution, only=("store", "stored_code", "mix_code", "device", "dtype"))


def read_settings(arguments: argparse.Namespace) -> tuple[Experiment, Execution]:
    if arguments.preset in CAVEATS:
        logging.getLogger(__name__).warning(CAVEATS[arguments.preset])
    return merge_settings(arguments.preset, given_settings(arguments))


def parse_settings(words: list[str]) -> tuple[Experiment, Execution]:
    """For a script that takes `train`'s flags."""
    add_settings(parser := Parser())
    return read_settings(parser.parse_args(words))
