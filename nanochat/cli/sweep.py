"""Train a grid of settings and seeds, here or as SkyPilot jobs; run again, it does only what is unfinished."""

import argparse
import itertools
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict

from nanochat.cli.flags import (
    Parser,
    add_launch_arguments,
    add_settings,
    did_you_mean,
    given_flags,
    launch_switches,
    read_settings,
)
from nanochat.config import as_flags, comma_list
from nanochat.errors import NoBucketYet, UserError
from nanochat.results.sweeps import SETTINGS, name_in_sweep
from nanochat.spot.task import Task
from nanochat.store.locations import open_store
from nanochat.store.provenance import training_sha256
from nanochat.store.storage import fingerprint
from nanochat.tracking.terminal import Terminal
from nanochat.train.settings import Point

MAX_RUNS = 500


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--vary", action="append", default=[], metavar="SETTING=A,B", help="an axis of the grid; repeatable"
    )
    parser.add_argument("--seeds", metavar="A,B", help="(default: 0,1,2; a branch has its parent's)")
    parser.add_argument(
        "--name", help="the runs' names start with this; by default it is derived from settings and code"
    )
    add_launch_arguments(parser, "launch each run as a managed job of this task")
    add_settings(parser)


def run(arguments: argparse.Namespace, terminal: Terminal) -> Mapping[str, object]:
    if task := arguments.sky and Task(arguments.sky, arguments.sky_args):
        vars(arguments).update({"store": task.store} | vars(arguments), preset=arguments.preset or task.preset)
    name, points = _grid(arguments)
    if task:
        from nanochat.spot.launch import launch
        from nanochat.study.sweep import check_one_code

        with suppress(NoBucketYet):
            check_one_code(name, points, open_store(points[0].execution.store))
        result = {"name": name} | launch(points, task, arguments.stop, terminal, **launch_switches(arguments))
        terminal.say(f"Compare them with: nanochat compare '{name}-*' --store {result['store']}")
        return result
    from nanochat.study.sweep import sweep

    return sweep(name, points, arguments.yes, arguments.json, arguments.stop, terminal)


def _grid(arguments: argparse.Namespace) -> tuple[str, list[Point]]:
    if "run_name" in arguments or "seed" in arguments:
        raise UserError("A sweep names and seeds its own runs. Use --name and --seeds.")
    axes: dict[str, list[str]] = {}
    branches = "from_" in arguments or any(axis.lstrip("-").startswith("from=") for axis in arguments.vary)
    if branches and len(comma_list(arguments.seeds)) > 1:
        raise UserError("A branch has its parent's seed, so --seeds would repeat it. Use --vary from=A,B instead.")
    seeds = [] if branches else [f"seed={'0,1,2' if arguments.seeds is None else arguments.seeds}"]
    for axis in [*arguments.vary, *seeds]:
        setting, _, values = axis.lstrip("-").partition("=")
        setting = setting.replace("-", "_")
        if setting not in SETTINGS:
            raise UserError(f"--vary must name a setting, and {setting} is none{did_you_mean(setting, SETTINGS)}.")
        if setting in ("run_name", "store", *axes) or not comma_list(values):
            raise UserError(
                f"--vary {axis} must name a setting, once, and its values, as in --vary matrix_lr=0.01,0.02."
            )
        axes[setting] = comma_list(values)
    if len(grid := list(itertools.islice(itertools.product(*axes.values()), MAX_RUNS + 1))) > MAX_RUNS:
        raise UserError(f"The grid has more than {MAX_RUNS} runs. Make it smaller.")

    common = given_flags(arguments)
    experiment, execution = read_settings(arguments)
    name = (
        arguments.name
        or f"sweep-{fingerprint(asdict(experiment), execution.dtype, execution.fp8, training_sha256())[:6]}"
    )
    parser = Parser(prog="nanochat sweep")
    add_settings(parser)
    points = []
    for values in grid:
        chosen = dict(zip(axes, values, strict=True))
        flags = common + as_flags(chosen)
        points.append(Point(name_in_sweep(name, chosen), flags, *read_settings(parser.parse_args(flags))))
    if len({point.name for point in points}) < len(points):
        raise UserError("Two values of --vary give the same run name. Make their last 40 characters differ.")
    return name, points
