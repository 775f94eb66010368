"""Train a grid of settings, seeds and code on warm workers, and compare; run again, it does what is left."""

import argparse
import itertools
import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict

from nanochat.cli import flags
from nanochat.config import as_flags, comma_list
from nanochat.errors import UserError
from nanochat.results.sweeps import SETTINGS, name_in_sweep
from nanochat.store.storage import fingerprint
from nanochat.tracking.terminal import Terminal
from nanochat.tracking.tracker import Tracker
from nanochat.train.settings import Point

MAX_RUNS = 500


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "an axis of the grid; repeatable. code=main,. compares a git reference with the working tree"
    parser.add_argument("--vary", action="append", default=[], metavar="SETTING=A,B", help=about)
    parser.add_argument("--seeds", metavar="A,B", help="(default: 0,1,2; a branch has its parent's)")
    flags.add_worker_arguments(parser)
    flags.add_settings(parser)


def run(arguments: argparse.Namespace, terminal: Terminal) -> Mapping[str, object]:
    axes, options = _axes(arguments), flags.worker_options(arguments)
    if len(grid := list(itertools.islice(itertools.product(*axes.values()), MAX_RUNS + 1))) > MAX_RUNS:
        raise UserError(f"The grid has more than {MAX_RUNS} runs. Make it smaller.")
    from nanochat.study.grid import OWN_CODE, Cell, Version
    from nanochat.study.sweep import Options, sweep

    versions = {ref: Version.of(ref) for ref in axes.get("code", [OWN_CODE])}
    chosen_in = [dict(zip(axes, values, strict=True)) for values in grid]
    words_of = [options["flags"] + as_flags({k: v for k, v in chosen.items() if k != "code"}) for chosen in chosen_in]
    try:
        experiment, execution = flags.read_settings(arguments)
    except UserError:  # an axis may be what makes them whole, as more steps do for a branch
        experiment, execution = flags.parse_settings(words_of[0])
    codes = [each.training_sha256 for each in versions.values()]
    derived = fingerprint(asdict(experiment), execution.dtype, execution.fp8, sorted(axes), codes)
    name = arguments.name or f"sweep-{derived[:6]}"
    cells = []
    for chosen, words in zip(chosen_in, words_of, strict=True):
        point = Point(name_in_sweep(name, chosen), words, *flags.parse_settings(words))
        cells.append(Cell(point, chosen, versions[chosen.get("code", OWN_CODE)], asdict(point.experiment)))
    if len({cell.point.name for cell in cells}) < len(cells):
        raise UserError("Two values of --vary give the same run name. Make their last 40 characters differ.")
    with closing(Tracker("MLFLOW_RUN_ID" in os.environ, terminal)):  # the runs have rows of their own
        return sweep(cells, Options(name, **options), arguments.stop, terminal)


def _axes(arguments: argparse.Namespace) -> dict[str, list[str]]:
    if "run_name" in arguments or "seed" in arguments:
        raise UserError("A sweep names and seeds its own runs. Use --name and --seeds.")
    axes: dict[str, list[str]] = {}
    given = [axis for text in arguments.vary for axis in text.split(";")]  # `mlflow run` passes a flag only once
    branches = "from_" in arguments or any(axis.lstrip("-").startswith("from=") for axis in given)
    if branches and len(comma_list(arguments.seeds)) > 1:
        raise UserError("A branch has its parent's seed, so --seeds would repeat it. Use --vary from=A,B instead.")
    seeds = [] if branches else [f"seed={'0,1,2' if arguments.seeds is None else arguments.seeds}"]
    for axis in [*given, *seeds]:
        setting, _, values = axis.strip().lstrip("-").partition("=")
        setting = setting.replace("-", "_")
        if setting not in (*SETTINGS, "code"):
            hint = flags.did_you_mean(setting, SETTINGS)
            raise UserError(f"--vary must name a setting, and {setting} is none{hint}.")
        if setting in ("run_name", "store", "max_dollars", *axes) or not comma_list(values):
            raise UserError(f"--vary {axis} must name a setting, once, and its values, as in matrix_lr=0.01,0.02.")
        axes[setting] = comma_list(values)
    return axes
